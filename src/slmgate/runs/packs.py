"""Runs in one file, to be merged into another store.

A pack is gzipped JSON Lines: a cover, then for each run a heading and one line per outcome, then one line
per image.
"""

import gzip
import hashlib
import zlib
from collections.abc import Generator, Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from slmgate.data.hashing import content
from slmgate.errors import DataError
from slmgate.files.images import known, read_image
from slmgate.files.rows import check_file
from slmgate.files.text import bounded_reader
from slmgate.files.writing import replacing
from slmgate.limits import MAX_IMAGE_BYTES, MAX_LINE_BYTES, MAX_OUTPUT_BYTES, MAX_UNPACKED_BYTES
from slmgate.progress import log
from slmgate.records import Generation, Outcome, Run, digest
from slmgate.store.store import Store, images_of

FORMAT = 2  # Only a pack with images needs it. The others are written as format 1.

_LONGEST_LINE = MAX_LINE_BYTES + MAX_OUTPUT_BYTES
_LONGEST_IMAGE_LINE = 2 * MAX_IMAGE_BYTES
_SUPERSEDED = "the store already had another output for it, which `slmgate run` or `gate` will score"


class _Cover(Struct):
    kind: Literal["slmpack"]
    format: int
    runs: int = 0


class _Heading(Struct):
    """`sha256` covers the lines of the run's outcomes."""

    run: Run
    sha256: str


def write_pack(runs: Sequence[Run], path: Path) -> None:
    images = _images(runs)
    lines = [_line(_Cover("slmpack", FORMAT if images else 1, len(runs)))]
    for run in runs:
        outcomes = [_line(outcome) for outcome in run.outcomes]
        lines += [_line(_Heading(replace(run, outcomes=[]), _sha256(outcomes))), *outcomes]
    image_bytes = sum(len(_line(read_image(name))) for name in images)
    if sum(map(len, lines)) + image_bytes > MAX_UNPACKED_BYTES or max(map(len, lines)) > _LONGEST_LINE:
        raise DataError(f"{path}: these runs are too large to be unpacked again. Pack fewer, or smaller ones.")
    # With no name and no time in it, the same runs give the same bytes.
    with replacing(path) as draft, draft.open("wb") as file, gzip.GzipFile("", "wb", 6, file, mtime=0) as packed:
        packed.write(b"".join(lines))
        packed.writelines(_line(read_image(name)) for name in images)


def unpack(store: Store, path: Path) -> list[Run]:
    """Merges all of a pack or none of it, and returns its runs as the store now has them."""
    runs = _read(path)
    with store.transaction():
        return [_merge(store, run, path) for run in runs]


def _images(runs: Sequence[Run]) -> list[str]:
    return sorted({name for run in runs for name in images_of(run)})


def _line(value: Struct | bytes) -> bytes:
    return msgspec.json.encode(value) + b"\n"


def _sha256(lines: list[bytes]) -> str:
    return hashlib.sha256(b"".join(lines)).hexdigest()


def _read(path: Path) -> list[Run]:
    check_file(path)
    lines = _lines(path)
    try:
        cover = msgspec.json.decode(next(lines), type=_Cover)
        if cover.format not in (1, FORMAT):
            raise DataError(f"{path} has format {cover.format}, and this slmgate reads {FORMAT}. Upgrade slmgate.")
        runs = [_read_run(lines) for _ in range(cover.runs)]
        for name in _images(runs):
            if known(msgspec.json.decode(lines.send(_LONGEST_IMAGE_LINE), type=bytes)) != name:
                raise ValueError(f"the image {name} does not match its hash")
        if not runs or next(lines, None) is not None:
            raise ValueError(f"it does not hold the {cover.runs} runs that its header lists")
        return runs
    except (ValueError, OSError, EOFError, zlib.error, StopIteration, RecursionError) as error:
        cause = "it ends too early" if isinstance(error, StopIteration | EOFError) else error
        raise DataError(f"{path} is damaged, or not a pack: {cause}. Nothing was merged.") from None
    finally:
        lines.close()


def _lines(path: Path) -> Generator[bytes, int | None, None]:
    """A caller can send another limit for the next line."""
    longest = _LONGEST_LINE
    with gzip.open(path) as packed:
        file = bounded_reader(packed, path, gzip.open)
        while line := file.readline(longest + 1):
            if len(line) > longest:
                raise ValueError(f"a line is longer than {longest:,} bytes")
            longest = (yield line) or _LONGEST_LINE


def _read_run(lines: Iterator[bytes]) -> Run:
    heading = msgspec.json.decode(next(lines), type=_Heading)
    run, manifest = heading.run, heading.run.manifest
    if manifest is None or manifest.run_id != run.id:
        raise ValueError(f"the id {run.id[:40]!r} is not the hash of its manifest")
    datetime.fromisoformat(run.time)  # History is ordered by it.
    decode, checksum, outcomes = msgspec.json.Decoder(Outcome).decode, hashlib.sha256(), []
    for _ in range(manifest.selection.n):
        checksum.update(line := next(lines))
        outcomes.append(decode(line))
    if checksum.hexdigest() != heading.sha256:
        raise ValueError(f"the outcomes of run {run.id} do not match their checksum")
    if digest([outcome.example.id for outcome in outcomes]) != manifest.selection.ids_sha256:
        raise ValueError(f"run {run.id} does not hold the examples that its manifest names")
    if any(g.failed and (g.key or outcome.scores) for outcome in outcomes for g in outcome.generations):
        raise ValueError(f"run {run.id} counts a failed request as an answer")
    return replace(run, outcomes=outcomes)


def _merge(store: Store, run: Run, path: Path) -> Run:
    """Existing data in the store is kept: its outputs, its examples, and its scores for this run."""
    earlier = store.load_run(run.id).outcomes if store.find_run(run.id) else [None] * len(run.outcomes)
    packed = [_with_standing_outputs(store, outcome) for outcome in run.outcomes]
    outcomes = [own if own and own.scores else new for own, new in zip(earlier, packed, strict=True)]
    store.save_run(replace(run, outcomes=outcomes))
    for ours, theirs in zip(store.load_run(run.id).outcomes, run.outcomes, strict=True):
        if content(ours.example) != content(theirs.example):
            cause = f"its example {ours.example.id!r} differs from the store's, under the same dataset hash"
            raise DataError(f"{path}, run {run.id}: {cause}. Nothing was merged.")
    if superseded := sum(outcome.error == _SUPERSEDED for outcome in packed):
        log.warning(
            "%s, run %s: the store already has other outputs for %d of its examples, and keeps them.",
            path,
            run.id,
            superseded,
        )
    return replace(run, outcomes=outcomes)


def _with_standing_outputs(store: Store, outcome: Outcome) -> Outcome:
    kept = [store.add_generation(g.key, g) if g.key else g for g in outcome.generations]
    if list(map(_said, kept)) == list(map(_said, outcome.generations)):
        return replace(outcome, generations=kept)
    return Outcome(outcome.example, kept, error=_SUPERSEDED)


def _said(generation: Generation) -> object:
    """All that a score can depend on."""
    return generation.text, generation.finish_reason, generation.tool_calls, generation.thinking, generation.likelihoods
