"""A runtime's flags as part of its identity. Files are hashed; addresses, names and secrets are left out."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from slmgate.files.digests import MODEL_FILES, TOKENIZER_FILES, file_sha256, matching
from slmgate.records import digest

_CHANGES_NO_OUTPUT = re.compile(
    r"-(m|mu|a|hf\w*|dr)|--(model(-url|s)?|alias|served-model-name|(.*-)?(host|port|key|token|secret|password)(-file)?"
    r"|hf-.*|docker-repo|ssl-.*|log-.*|.*-dir|path|slot-save-path|origins|no-cloud|keep-alive)"
)


class Flags:
    """`words` can go into a manifest. `files` are those that the flags name."""

    def __init__(self, words: Iterable[str], folder: Path) -> None:
        self.words: list[str] = []
        self.files: list[Path] = []
        self._folder = folder
        skipping = False
        for word in words:
            if re.match(r"--?[a-zA-Z]", word):
                skipping = bool(_CHANGES_NO_OUTPUT.fullmatch(word.partition("=")[0].replace("_", "-")))
            if not skipping:
                self.words.append(re.sub(r"[^,:=]+", lambda part: self._by_content(part[0]), word))

    def _by_content(self, part: str) -> str:
        with suppress(OSError, ValueError):
            path = self._folder / part
            files = [path] if path.is_file() else matching(path, (*MODEL_FILES, *TOKENIZER_FILES, "*.jinja"))
            if files:
                self.files += files
                return f"sha256-{digest([file_sha256(file) for file in files])[:16]}"
        return part


def as_flags(environment: Mapping[str, str], prefix: str) -> list[str]:
    """The environment variables that a runtime reads, in the same form as its flags."""
    return sorted(
        f"--{name.removeprefix(prefix).lower()}={value}"
        for name, value in environment.items()
        if name.startswith(prefix)
    )
