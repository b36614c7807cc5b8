"""The file of waivers, which a team commits."""

from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from slmgate.errors import ConfigError
from slmgate.files.text import read_text
from slmgate.ledger.lock import write_json
from slmgate.results.ledger import Entry
from slmgate.results.waiver import Waiver

WAIVERS_NAME = "slmgate.waivers.json"


class _WaiverFile(Struct, frozen=True, kw_only=True):
    format: int = 1
    waivers: list[Waiver]


def read_waivers(root: Path) -> list[Waiver]:
    """Every waiver of the project in this folder, oldest first."""
    path = root / WAIVERS_NAME
    try:
        return msgspec.json.decode(read_text(path), type=_WaiverFile).waivers if path.exists() else []
    except msgspec.DecodeError as error:
        raise ConfigError(f"{path} cannot be read: {error}. Restore it from version control.") from None


def add_waiver(root: Path, waiver: Waiver) -> None:
    write_json(root / WAIVERS_NAME, _WaiverFile(waivers=[*read_waivers(root), waiver]))


def waivers_for(entry: Entry, waivers: Sequence[Waiver]) -> list[Waiver]:
    """The waivers that were given for this entry's candidate, with its prompt, against its baseline."""
    return [
        waiver
        for waiver in waivers
        if waiver.fingerprint == entry.candidate_fingerprint
        and waiver.baseline_fingerprint in (None, entry.baseline_fingerprint)
        and waiver.prompting == prompting_in(entry, waiver.task)
    ]


def prompting_in(entry: Entry, task: str | None) -> str | None:
    return entry.tasks[task].prompting if task in entry.tasks else None
