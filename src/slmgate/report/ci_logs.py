"""Keeps printed text from being read as a command by the CI server that logs it."""

import re

# GitHub Actions obeys `::name` after any leading white space. `##[name]` works anywhere in a line, as do the
# forms of Azure Pipelines and TeamCity.
_AT_LINE_START = re.compile(r"^[^\S\n]*(?=::)", re.MULTILINE)
_ANYWHERE = r"##(?=(?:vso|teamcity)?\[)"


def defused(text: str) -> str:
    """Finished lines of output, with a backslash in each would-be command."""
    return re.sub(_ANYWHERE, r"##\\", _AT_LINE_START.sub(r"\g<0>\\", text), flags=re.IGNORECASE)


def defused_json(encoded: bytes) -> bytes:
    """The same JSON value, spelled so that it holds no command. No line of JSON can start with a colon."""
    return re.sub(_ANYWHERE.encode(), rb"#\\u0023", encoded, flags=re.IGNORECASE)
