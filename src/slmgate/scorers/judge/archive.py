"""Calibrations as files beside the config, for a team to commit. Each is named after the exact judge."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from slmgate.errors import DataError
from slmgate.files.text import read_text
from slmgate.files.writing import replacing
from slmgate.hashing import hashed
from slmgate.records import Identity, digest
from slmgate.results.judging import Calibration
from slmgate.scorers.judge.scorer import Judge

FOLDER = "calibrations"
FORMAT = 1


def pin(judge: Judge, identity: Identity) -> dict[str, Any]:
    """The exact judge. `attempt` is left out because it changes on every run, so no calibration would ever match."""
    pinned = {**judge.instrument(), "model": hashed(replace(identity, attempt=None))}
    return msgspec.json.decode(msgspec.json.encode(pinned), type=dict[str, Any])


def key_of(pinned: dict[str, Any]) -> str:
    return digest(pinned)[:16]


def save(root: Path, calibration: Calibration) -> Path:
    path = root / FOLDER / f"{calibration.key}.json"
    with replacing(path) as temporary:
        temporary.write_bytes(msgspec.json.format(msgspec.json.encode(calibration)) + b"\n")
    return path


def find(root: Path, pinned: dict[str, Any]) -> Calibration | None:
    path = root / FOLDER / f"{key_of(pinned)}.json"
    calibration = _read(path) if path.exists() else None
    return calibration if calibration and calibration.pinned == pinned else None


def changes_since_calibration(root: Path, pinned: dict[str, Any]) -> list[str]:
    """What differs from the nearest judge that was calibrated."""
    stored = (_read(path).pinned for path in sorted((root / FOLDER).glob("?" * 16 + ".json")))
    return min((list(_changes(other, pinned)) for other in stored), key=len, default=[])


def _changes(old: Any, new: Any, path: str = "") -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _changes(old.get(key), new.get(key), f"{path}.{key}".lstrip("."))
    elif old != new:
        yield path


def _read(path: Path) -> Calibration:
    try:
        values = msgspec.json.decode(read_text(path), type=dict[str, Any])
        if values.get("format") != FORMAT:
            raise DataError(f"{path}: this slmgate reads calibrations of format {FORMAT}, not {values.get('format')}.")
        return msgspec.convert(values, Calibration)
    except msgspec.DecodeError as error:
        raise DataError(f"{path}: not a calibration: {error}. Restore it, or calibrate the judge again.") from None
