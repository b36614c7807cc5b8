"""Outputs that were generated elsewhere: in a file, in a list or a mapping, or in a log."""

import hashlib
import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from msgspec.structs import replace

from slmgate.backends.base import Answers, BackendSettings, Traits
from slmgate.backends.served.settings import is_url
from slmgate.config.spec import LOCK_NAME
from slmgate.data.chat import generation_of, reply_in, text_of
from slmgate.data.images import IMAGE_KEYS, hashes_in
from slmgate.data.outputs import BY_INPUT, UNWRAPPED, output_rows, rival_column, with_ids
from slmgate.data.versions import is_labelled
from slmgate.errors import DataError
from slmgate.files.digests import file_sha256
from slmgate.files.images import images_in
from slmgate.files.rows import FORMATS, check_file, from_json, read_rows, row_error, too_deep
from slmgate.files.text import format_of, is_packed, open_bytes
from slmgate.limits import MAX_NESTING, MAX_OUTPUT_BYTES
from slmgate.records import Example, Generation, Identity, Request, digest
from slmgate.settings import Place

_OUTPUT_FILE = re.compile(r"\.(jsonl?|ndjson|csv|tsv|xlsx|parquet)(\.\w+)?$", re.IGNORECASE)
_INPUT_KEYS = ("input", "messages", "question")


def _is_output_file(source: str, path: Path) -> bool:
    return bool(_OUTPUT_FILE.search(source)) and not (is_url(source) or path.is_dir())


class _Row(NamedTuple):
    line: int
    generation: Generation
    input: Any
    unwrapped: bool
    by_input: str | None
    images: Any


class Replay:
    """A backend that runs no model.

    Args:
        generations: The output for each example's id.
        sha256: What stands for the model's weights. The default is the hash of the outputs.
    """

    Settings: ClassVar[type[BackendSettings]] = BackendSettings
    traits = Traits(claims=_is_output_file, served=False, replays=True)

    def __init__(self, generations: Mapping[str, Generation], sha256: str | None = None) -> None:
        self._generations, self._sha256 = generations, sha256 or digest(generations)
        self.name = f"outputs {self._sha256[:6]}"

    def identity(self) -> Identity:
        return Identity(backend="recorded", pinned="verified", weights_sha256=self._sha256, answers_by=["example"])

    def generate(self, requests: Sequence[Request]) -> Answers:
        yield from enumerate(map(self._answer, requests))

    def _answer(self, request: Request) -> Generation:
        return self._generations.get(request.example) or Generation.failure("the outputs have none for this id")

    def close(self) -> None:
        pass


class Recorded(Replay):
    """A file of rows of `{id, output}`, or another tool's file. It is read when it is first needed."""

    def __init__(self, settings: BackendSettings, place: Place) -> None:
        self._path = place.path(settings.source)
        self._lock = place.folder / LOCK_NAME
        self._reviewed: set[str] = set()

    def identity(self) -> Identity:
        """The hash is the same in a clone with CRLF line ends, unless the lock holds the hash of the exact bytes."""
        if self._lock.is_file() and file_sha256(self._path).encode() in self._lock.read_bytes():
            return self.earlier_identity()
        return self._identity(_lf_sha256(self._path))

    def earlier_identity(self) -> Identity:
        """What the identity was while the hash told line ends apart. Stores and locks may still hold it."""
        return self._identity(file_sha256(self._path))

    def _identity(self, sha256: str) -> Identity:
        answers_by = ["task", "example"] if any(task for task, _ in self._rows) else ["example"]
        # A store may hold such outputs with their wrapping on, under the hash alone.
        settings = {"unwrapped": True} if any(row.unwrapped for row in self._rows.values()) else {}
        return Identity(
            backend="recorded", pinned="verified", weights_sha256=sha256, settings=settings, answers_by=answers_by
        )

    def _answer(self, request: Request) -> Generation:
        row = self._row(request.task, request.example) or self._by_variable.get(_last_text(request))
        return row.generation if row else Generation.failure(f"{self._path.name} has no row with this id")

    def other_questions(self, task: str, examples: Sequence[Example], dataset: Sequence[Example]) -> dict[str, str]:
        if task not in self._reviewed:
            self._refuse_second_runs(task, dataset)
            texts = {e.id: row.generation.text for e in dataset if (row := self._row(task, e.id) or self._asking(e))}
            rows = (row.values for row in output_rows(self._path, read_rows(self._path)))
            _refuse_golds(str(self._path), texts, dataset, rows)
            self._reviewed.add(task)
        found = [(example, row) for example in examples if (row := self._row(task, example.id))]
        doubtful = [(example, row) for example, row in found if row.input and row.input != example.input]
        questions = Questions(dataset if doubtful else ())
        others = [(example, row) for example, row in doubtful if not questions.matches(example, row.input)]
        others += [(e, row) for e, row in found if _shows_others(e, row.input, row.images, self._path.parent)]
        cause = "its output in {}, line {}, is for another input than the dataset's"
        return {example.id: cause.format(self._path.name, row.line) for example, row in others}

    def _asking(self, example: Example) -> _Row | None:
        return self._by_variable.get(example.input if isinstance(example.input, str) else text_of(example.input[-1]))

    def _refuse_second_runs(self, task: str, dataset: Sequence[Example]) -> None:
        """A script that appends leaves the old run first. Only a log of traffic may repeat some inputs by itself."""
        ids = {example.id for example in dataset}
        spare = [
            (row, first)
            for (own_task, name), row in self._rows.items()
            if own_task in (task, "") and name not in ids and row.by_input in ids
            if (first := self._rows.get((own_task, row.by_input)))
        ]
        is_log = not any(map(is_labelled, dataset)) and len({row.by_input for row, _ in spare}) < 0.9 * len(ids)
        for row, first in () if is_log else spare:
            if row.generation != first.generation:
                cause = f"the input of line {first.line} is repeated with another output. Keep one run in a file."
                raise row_error(self._path, row.line, cause)

    def close(self) -> None:
        self.__dict__.pop("_rows", None)
        self.__dict__.pop("_by_variable", None)

    def _row(self, task: str, example: str) -> _Row | None:
        return self._rows.get((task, example)) or self._rows.get(("", example))

    @cached_property
    def _rows(self) -> dict[tuple[str, str], _Row]:
        rows: dict[tuple[str, str], _Row] = {}
        for source in with_ids(self._path, output_rows(self._path, read_rows(self._path))):
            values = {key.strip().lower(): value for key, value in source.values.items()}
            asked = next((values[key] for key in _INPUT_KEYS if values.get(key)), None)
            images = next(filter(None, map(values.get, IMAGE_KEYS)), None)
            row = _Row(source.line, _generation(values), asked, UNWRAPPED in values, values.get(BY_INPUT), images)
            if rows.setdefault((str(values.get("task") or ""), str(values["id"])), row).generation != row.generation:
                hint = " Save one prompt and one provider to a file." if "promptidx" in values else ""
                raise row_error(self._path, source.line, f"id {values['id']!r} is repeated with another output.{hint}")
        if all(row.generation.failed for row in rows.values()):
            raise DataError(f"{self._path}: no row has an `output`.")
        return rows

    @cached_property
    def _by_variable(self) -> dict[str, _Row]:
        """A row without an id is found by its question, or one of promptfoo's by a variable, if no other row has it."""
        found = defaultdict(list)
        for row in self._rows.values():
            if isinstance(row.input, dict):
                for text in set(map(str, row.input.values())):
                    found[text].append(row)
            elif row.by_input and not images_in(row.input):
                found[text_of(row.input[-1]) if isinstance(row.input, list) else row.input].append(row)
        return {text: rows[0] for text, rows in found.items() if len(rows) == 1}


def _shows_others(example: Example, asked: Any, images: Any, folder: Path) -> bool:
    """Whether a row names other images than the example has. Those that cannot be read here say nothing."""
    if not (own := images_in(example.input)):
        return False
    try:
        shown = hashes_in({"input": from_json(asked), "images": images}, folder)
    except ValueError:
        return False
    return bool(shown) and not {name.partition(".")[0] for name in own} <= set(shown)


def _refuse_golds(
    name: str, outputs: Mapping[str, str], examples: Sequence[Example], rows: Iterable[Mapping[str, Any]]
) -> None:
    """A test file with a column added keeps its gold in `output`, and would get a full score."""
    are_golds = all(
        outputs[e.id].strip() == as_generation(e.expected).text.strip() for e in examples if e.id in outputs
    )
    if outputs and are_golds and (key := rival_column(rows)):
        raise DataError(
            f"{name}: every output is the gold, and the column {key!r} holds something else. If that is the model's "
            "answer, remove the gold's column and rename that one to `output`. Otherwise, remove it."
        )


def _lf_sha256(path: Path) -> str:
    if is_packed(path) or FORMATS.get(format_of(path)) not in ("json", "delimited"):
        return file_sha256(path)
    check_file(path)
    hashed = hashlib.sha256()
    with open_bytes(path) as stream:
        for line in stream:
            hashed.update(line[:-2] + b"\n" if line.endswith(b"\r\n") else line)
    return hashed.hexdigest()


def _last_text(request: Request) -> str:
    return text_of(request.messages[-1]) if request.messages else ""


def _generation(values: dict[str, Any]) -> Generation:
    output, finish, calls = values.get("output"), values.get("finish_reason"), values.get("tool_calls")
    if finish == "error" or values.get("error") or (output is None and not calls):
        return Generation.failure(
            f"its row has an error: {error}" if (error := values.get("error")) else "its row has no output"
        )
    calls = calls if isinstance(calls, list) else None
    return Generation(
        text=output if isinstance(output, str) else "" if output is None else json.dumps(output, ensure_ascii=False),
        finish_reason=finish
        if finish in ("length", "context_overflow", "content_filter", "malformed_output")
        else "stop",
        tool_calls=[call.get("function", call) for call in calls if isinstance(call, dict)] if calls else None,
        thinking=str(values.get("thinking")).lower() == "true",
    )


# A number or a word is one token, so that "q1" is not found in "q10". Other scripts go by characters.
_TOKEN = re.compile(r"\d+(?:[.,]\d+)*|[a-z]+|\S")
_LABELS = ("role", "from", "type")


class Questions:
    """A dataset's questions, to compare with the inputs in a file of outputs."""

    def __init__(self, examples: Sequence[Example]) -> None:
        self._known = {_question(example) for example in examples}

    def matches(self, example: Example, recorded: Any) -> bool:
        """White space and letter case may differ, and the recorded input may be wrapped in a prompt or in messages.

        Args:
            example: The dataset's example.
            recorded: The `input` of the row with its id. One without text says nothing, and matches.
        """
        texts = [text for text in map(_comparable, _texts(recorded)) if text.strip()]
        question = _question(example)
        if not texts or _squeezed(question) in map(_squeezed, texts):
            return True
        # A longer question of the dataset may hold this one, as a prompt would.
        if texts[-1] in self._known:
            return False
        columns = {_comparable(text) for text in _texts(example.extra) if len(text.split()) > 1}
        return question in "".join(texts) or any(text in columns and text in question for text in texts)


def _question(example: Example) -> str:
    """The text of the input, or of its last turn from the user."""
    if isinstance(example.input, str):
        return _comparable(example.input)
    asked = [turn for turn in example.input if turn.get("role") == "user"] or example.input
    if images_in(asked[-1:]):
        return _comparable(text_of(asked[-1]))
    return _comparable(" ".join(_texts([turn.get("content") for turn in asked[-1:]])))


def _comparable(text: str) -> str:
    """A spreadsheet's guard against formulas, a leading quote, is dropped too."""
    tokens = _TOKEN.findall(unicodedata.normalize("NFKC", text).casefold().lstrip("'"))
    return "".join(f" {token} " for token in tokens)


def _squeezed(text: str) -> str:
    return text.replace(" ", "")


def _texts(value: Any) -> Iterator[str]:
    """Every text in a value. A table holds messages as JSON, so such a text also gives those inside it."""
    if isinstance(value, str):
        yield value
        if value.startswith(("[{", "[\n", '{"')) and (inner := from_json(value)) is not value:
            yield from _texts(inner)
    elif isinstance(value, dict):
        yield from _texts([inner for key, inner in value.items() if key not in _LABELS])
    elif isinstance(value, list):
        for inner in value:
            yield from _texts(inner)
    elif value is not None:
        yield str(value)


def as_generation(output: Any) -> Generation:
    """Text, an assistant's message, an API's reply or a JSON value. Anything else is a failure that says so."""
    if output is None or (isinstance(output, float) and output != output):
        return Generation.failure(f"the output is {output}")
    try:
        text = output if isinstance(output, str) else _as_json(output)
    except (TypeError, ValueError):
        return Generation.failure(f"the output is of type {type(output).__name__}, not text")
    except RecursionError:
        return Generation.failure(f"the output is nested more than {MAX_NESTING} levels deep")
    if len(text) > MAX_OUTPUT_BYTES or len(data := text.encode(errors="replace")) > MAX_OUTPUT_BYTES:
        return Generation.failure(f"the output is longer than {MAX_OUTPUT_BYTES:,} bytes")
    if isinstance(output, dict) and output.get("role") == "assistant":
        output = {**output, "content": output.get("content") or ""}
    try:
        reply = reply_in(output) if isinstance(output, dict) else None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        return Generation.failure(f"the output is not a reply that can be read: {error}")
    if not reply:
        return Generation(data.decode())
    generation = generation_of(reply)
    return replace(generation, text=generation.text.encode(errors="replace").decode())


def _as_json(output: Any) -> str:
    text = json.dumps(output, ensure_ascii=False)
    if len(text) <= MAX_OUTPUT_BYTES and too_deep(json.loads(text)):
        raise RecursionError
    return text


class Outputs(Replay):
    """A list is in the order of the examples. A mapping's keys are the examples' ids, or their inputs."""

    def __init__(self, outputs: Mapping[Any, Any] | Sequence[Any], examples: Sequence[Example]) -> None:
        if isinstance(outputs, Mapping):
            by_id = _by_key(outputs, examples)
        elif outputs and all(map(_is_row, outputs)):
            by_id = _by_row(outputs, examples)
        else:
            by_id = _by_position(outputs, examples)
        super().__init__({id: as_generation(output) for id, output in by_id.items()})


def _by_position(outputs: Sequence[Any], examples: Sequence[Example]) -> dict[str, Any]:
    if len(outputs) != len(examples):
        raise DataError(
            f"There are {len(outputs):,} outputs for {len(examples):,} examples. A list needs one output for each "
            "example of the data, in the same order, whatever the split and the limit. Otherwise, give a mapping "
            "from id to output."
        )
    texts = [as_generation(one["output"] if _is_row(one) else one).text.strip() for one in outputs]
    if _are_shuffled(texts, [as_generation(example.expected).text.strip() for example in examples]):
        raise DataError(
            "Most of the outputs are right answers, but to other examples, so the list seems to be in another order "
            "than the data. Give a mapping from id to output."
        )
    return {example.id: output for example, output in zip(examples, outputs, strict=True)}


def _is_row(output: Any) -> bool:
    return isinstance(output, Mapping) and "output" in output


def _are_shuffled(outputs: Sequence[str], golds: Sequence[str]) -> bool:
    """Whether most outputs could be right in some order, though no more of them are right than chance explains."""
    given, wanted = Counter(filter(None, outputs)), Counter(golds)
    possible, by_chance = (given & wanted).total(), sum(n * wanted[text] for text, n in given.items()) / len(golds)
    right = sum(bool(output) and output == gold for output, gold in zip(outputs, golds, strict=True))
    return possible >= max(len(golds) / 2, 10 * by_chance, 20) and right <= 2 * by_chance + 3


def _by_key(outputs: Mapping[Any, Any], examples: Sequence[Example]) -> dict[str, Any]:
    named = {str(key): output for key, output in outputs.items()}
    if len(named) < len(outputs):
        raise DataError("Two keys of the outputs name the same id, as 1 and '1' do.")
    by_id = {e.id: named[e.id] for e in examples if e.id in named}
    asked = {e.id: _only_question(e) for e in examples}
    by_input = {id: named[text] for id, text in asked.items() if text and text in named}
    if not (by_id or by_input):
        raise DataError(
            f"No key of the outputs ({', '.join(map(repr, list(named)[:3]))}) is the id or the input of an example. "
            f"The first example has the id {examples[0].id!r}."
        )
    return max(by_id, by_input, key=len)


def _only_question(example: Example) -> str | None:
    """The input as one text, which may follow a system prompt."""
    if isinstance(example.input, str):
        return example.input
    said = [turn for turn in example.input if turn.get("role") != "system"]
    return text_of(said[0]) if len(said) == 1 else None


def _by_row(rows: Sequence[Mapping[str, Any]], examples: Sequence[Example]) -> dict[str, Any]:
    """Rows of `{id, output}`, as in a file. If they have an `input`, it must be the example's."""
    if all("id" in row for row in rows):
        by_id: dict[str, Mapping[str, Any]] = {}
        for row in rows:
            if by_id.setdefault(str(row["id"]), row)["output"] != row["output"]:
                raise DataError(f"The outputs repeat the id {row['id']!r} with another output.")
        found = _by_key(by_id, examples)
    else:
        found = _by_position(rows, examples)
    questions = Questions(examples)
    for example in examples:
        row = found.get(example.id, {})
        asked, images = row.get("input"), next(filter(None, map(row.get, IMAGE_KEYS)), None)
        if not questions.matches(example, asked) or _shows_others(example, asked, images, Path()):
            raise DataError(f"The output for the example {example.id!r} was made for another input.")
    _refuse_golds("The rows", {id: as_generation(row["output"]).text for id, row in found.items()}, examples, rows)
    return {id: row["output"] for id, row in found.items()}
