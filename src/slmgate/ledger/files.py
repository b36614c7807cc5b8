"""What travels with the repository: failures and waivers.

Each is a file of its own that is never rewritten, so those of two clones merge without a conflict.
"""

from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from slmgate.errors import ConfigError
from slmgate.files.text import read_text
from slmgate.files.writing import replacing
from slmgate.progress import log
from slmgate.records import digest
from slmgate.results.ledger import LEDGER_FOLDER, Failures
from slmgate.results.waiver import Waiver
from slmgate.store.store import Store

T = TypeVar("T")


class _Format(Struct):
    format: int = 1


def read_json(path: Path, kind: type[T], newest: int = 1) -> T:
    """A committed file at `path`, as a value of this `kind`. Its format may be `newest` at most."""
    text = read_text(path)
    try:
        if (found := msgspec.json.decode(text, type=_Format).format) > newest:
            raise ConfigError(f"{path} has format {found}, and this slmgate reads up to {newest}. Upgrade slmgate.")
        return msgspec.json.decode(text, type=kind)
    except msgspec.DecodeError as error:
        if "\n=======" in text:
            remedy = (
                f"Keep one side with `git checkout --ours {path.name}` or `--theirs`, and gate the other model again"
            )
            raise ConfigError(f"{path} holds a merge conflict. {remedy}.") from None
        raise ConfigError(f"{path} cannot be read: {error}. Restore it from version control.") from None


def write_json(path: Path, value: Struct) -> None:
    """Writes a `value` to a `path` that people commit and review."""
    with replacing(path) as draft:
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def file_name(time: str, value: Struct) -> str:
    """A name for a `value` that was made at this `time`. It is the same in every clone."""
    return f"{time[:10]}-{digest(value)[:12]}"


def read_waivers(root: Path) -> list[Waiver]:
    """Every waiver of the project in the folder `root`, oldest first."""
    found = (read_json(path, Waiver) for path in (root / LEDGER_FOLDER / "waivers").glob("[!.]*.json"))
    return sorted(found, key=lambda waiver: waiver.time)


def add_waiver(root: Path, waiver: Waiver) -> None:
    """Keeps a `waiver` in the project in the folder `root`."""
    write_json(root / LEDGER_FOLDER / "waivers" / f"{file_name(waiver.time, waiver)}.json", waiver)


def read_failures(root: Path, store: Store, weights: str) -> list[Failures]:
    """All that the folder `root` or the `store` has on some `weights`. Each gets what it lacks from the other.

    So neither a fresh clone, which has no store, nor a deleted file forgets a failure.
    """
    folder, stored = _folder(root, weights), store.failures(weights)
    filed = {path.stem: read_json(path, Failures) for path in folder.glob("[!.]*.json")}
    for name in filed.keys() - stored.keys():
        store.add_failures(weights, name, filed[name])
    for name in stored.keys() - filed.keys():
        _file(folder / f"{name}.json", stored[name])
    return [found for _, found in sorted((filed | stored).items())]


def add_failures(root: Path, store: Store, weights: str, name: str, failures: Failures) -> None:
    """Keeps the `failures` of some `weights` under a `name`, in the `store` and in the folder `root`."""
    store.add_failures(weights, name, failures)
    _file(_folder(root, weights) / f"{name}.json", failures)


def _folder(root: Path, weights: str) -> Path:
    return root / LEDGER_FOLDER / "failures" / weights


def _file(path: Path, failures: Failures) -> None:
    try:
        write_json(path, failures)
    except OSError as error:  # A checkout that cannot be written must not hide the decision.
        log.warning("%s cannot be written (%s), so only the store knows of this failure.", path, error.strerror)
