"""Reads Inspect's logs, as `.eval` or as JSON."""

import json
import re
import sys
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

from msgspec.structs import replace

from slmgate.errors import DataError
from slmgate.files.text import read_text
from slmgate.interop.logs import Keys, Log, LogBuilder, as_score, keyed_cluster, keyed_slices
from slmgate.limits import MAX_UNPACKED_BYTES
from slmgate.records import Example, Generation, Outcome
from slmgate.results.decision import Reason

# Inspect packs its members with Zstandard.
if sys.version_info >= (3, 14):
    import zipfile

    from compression.zstd import ZstdError
else:
    from backports.zstd import ZstdError, zipfile

Json = dict[str, Any]

_LETTERS = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0}
_OPENING = re.compile(rb'\s*\{\s*"version"\s*:\s*\d+\s*,\s*"status"\s*:')
_HEADERS = ("header.json", "_journal/start.json")  # A run that was killed has only the second.


def is_inspect_log(path: Path) -> bool:
    if path.suffix.lower() != ".json":
        return path.suffix.lower() == ".eval"
    with path.open("rb") as file:
        return bool(_OPENING.match(file.read(200)))


def read_inspect(path: Path, keys: Keys) -> Log:
    """Epochs are averaged. A sample that errored or never ran, in any epoch, has no score."""
    try:
        if path.suffix.lower() == ".json":
            header = json.loads(read_text(path))
            return _log(path, header, header.get("samples") or [], keys)
        with zipfile.ZipFile(path) as archive:
            return _read_archive(path, archive, keys)
    except (zipfile.BadZipFile, ZstdError, zlib.error, EOFError, ValueError, KeyError, TypeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise DataError(f"{path} cannot be read as an Inspect log: {cause}.") from None


def _read_archive(path: Path, archive: zipfile.ZipFile, keys: Keys) -> Log:
    # A member that was written twice appears twice, and the later one is used.
    members = {member.filename: member for member in archive.infolist()}
    if any(member.file_size > MAX_UNPACKED_BYTES for member in members.values()):
        raise ValueError(f"a member unpacks to more than {MAX_UNPACKED_BYTES:,} bytes")

    def read(name: str) -> Json:
        return dict(json.loads(archive.read(members[name])))

    header = read(next((name for name in _HEADERS if name in members), _HEADERS[0]))
    samples = (read(name) for name in members if name.startswith("samples/") and name.endswith(".json"))
    return _log(path, header, samples, keys)


def _log(path: Path, header: Json, samples: Iterable[Json], keys: Keys) -> Log:
    spec = header["eval"]
    epochs = defaultdict[str, dict[int, Outcome]](dict)
    for sample in samples:
        epochs[str(sample["id"])][sample.get("epoch", 1)] = _outcome(sample, keys)
    if not epochs:
        raise DataError(f"{path} holds no samples.")
    builder = LogBuilder(path, keys)
    planned = map(str, spec.get("dataset", {}).get("sample_ids") or [])
    for id in dict.fromkeys([*planned, *epochs]):
        builder.add(_reduced(id, epochs[id], spec.get("config", {}).get("epochs") or 1), 0)
    log = builder.finish(str(spec["task"]), str(spec["model"]))
    if (status := header.get("status", "started")) == "success":
        return log
    message = f"{path} is the log of a run that did not succeed: its status is {status!r}."
    return replace(log, reasons=[Reason(level="inconclusive", rule="missing-scores", message=message)])


def _outcome(sample: Json, keys: Keys) -> Outcome:
    asked = sample.get("input") or ""
    if isinstance(asked, list):
        # Each message has a random id, which would make one input look like two.
        asked = [{"role": message.get("role"), "content": message.get("content")} for message in asked]
    extra = keyed_cluster(sample, keys)
    example = Example(str(sample["id"]), asked, sample.get("target"), tuple(keyed_slices(sample, keys)), extra=extra)
    if error := sample.get("error"):
        # Only the kind of error: Inspect's message can quote the whole request.
        kind = re.match(r"\w+Error\b", str(error.get("message", "")))
        return Outcome(example, error=f"the sample failed with {kind[0] if kind else 'an error'}")
    output = sample.get("output") or {}
    cut = any(choice.get("stop_reason") == "max_tokens" for choice in output.get("choices") or [])
    generation = Generation(output.get("completion") or "", "length" if cut else "stop")
    return Outcome(example, [generation], dict(_scores(sample.get("scores") or {})))


def _scores(by_scorer: Json) -> Iterator[tuple[str, float]]:
    for scorer, score in by_scorer.items():
        value = score["value"]
        parts = {f"{scorer}.{key}": part for key, part in value.items()} if isinstance(value, dict) else {scorer: value}
        for name, part in parts.items():
            try:
                number = as_score(_LETTERS.get(part, part) if isinstance(part, str) else part, name)
            except ValueError:
                continue  # A label or a list is not a metric.
            if number is not None:
                yield name, number


def _reduced(id: str, by_epoch: dict[int, Outcome], planned: int) -> Outcome:
    outcomes = [by_epoch[epoch] for epoch in sorted(by_epoch)]
    example = outcomes[0].example if outcomes else Example(id)
    error = next((outcome.error for outcome in outcomes if outcome.error), None)
    if error or len(outcomes) < planned:
        return Outcome(example, error=error or f"the log holds {len(outcomes)} of its {planned} epochs")
    names = [name for name in outcomes[0].scores if all(name in outcome.scores for outcome in outcomes)]
    return Outcome(
        example,
        [generation for outcome in outcomes for generation in outcome.generations],
        {name: fmean(outcome.scores[name] for outcome in outcomes) for name in names},
    )
