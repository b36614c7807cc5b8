"""The manual's pages, and the commands and code in them."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
_ON_MODELS = {"build", "canary", "demo", "device", "doctor", "judge", "measure", "sweep", "trace", "view"}


def blocks(page, language):
    text = (ROOT / page).read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def command_lines(block):
    """The arguments of each slmgate command in a block, with the exit status that its comment states."""
    for line in block.replace("\\\n", " ").splitlines():
        if found := re.match(r"(?:\$ )?slmgate (.*?)(?: > \S+)?$", line):
            status = re.search(r"# exits (\d)", line)
            yield shlex.split(found[1], comments=True), status and int(status[1])


def shell_blocks(on_models):
    """The blocks that need real models or other programs, or else all the others. The tutorial is tested whole."""
    found = {}
    for page in (page for page in PAGES if page.name != "tutorial.md"):
        for number, block in enumerate(blocks(page, "sh")):
            needs = [
                arguments[0] in _ON_MODELS or bool({"--cluster", "--target", "fetch"} & set(arguments))
                for arguments, _ in command_lines(block)
            ]
            if needs and any(needs) == on_models:
                found.setdefault(block, f"{page.stem}-{number}")
    return {"argvalues": list(found), "ids": list(found.values())}
