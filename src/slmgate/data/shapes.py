"""Well-known shapes of data. Each turns a row into rows with an `input` and an `expected`.

To add a shape, declare it in `SHAPES`, at the end of this file. A shape keeps the columns that a prompt could use.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from msgspec import Struct
from msgspec.structs import replace

from slmgate.data.chat import as_list, calls_of, is_answer, is_turns, read_messages, reply_in, request_in, text_of
from slmgate.data.columns import (
    ANNOTATION_KEYS,
    CALL,
    CHAT_KEYS,
    EXPECTED_KEYS,
    INPUT_KEYS,
    PART_OF,
    RAW_INPUT,
    RIGHT_KEYS,
    Columns,
    asking,
    from_cell,
    gold_candidates,
    keys_by_name,
)
from slmgate.data.options import option_columns
from slmgate.files.rows import SourceRow, column_name, inner_rows, is_path, lookup, row_error
from slmgate.progress import log
from slmgate.records import Message, as_text, digest

_USUAL = {"id": ("id",), "input": INPUT_KEYS, "expected": EXPECTED_KEYS}
_ENOUGH_TO_TELL = 5


class LeftOutError(Exception):
    """A row that gives no example. The message completes "rows were left out because"."""


class Cells(Struct, frozen=True):
    """A row's values under any spelling of their columns. A column that the user named always wins.

    `guesses` are the columns that could be its gold, where neither the user nor a shape said which is.
    `form` are the kinds of annotation that it has. Only one kind in a whole file can be the gold.
    """

    values: dict[str, Any]
    columns: Columns
    guesses: tuple[str, ...] = ()
    form: tuple[str, ...] = ()

    def key(self, *names: str) -> str | None:
        """The row's own spelling of the first of these columns that it has."""
        keys = keys_by_name(tuple(self.values))
        for name in names:
            if name in keys:
                return keys[name]
        return None

    def has(self, *names: str) -> bool:
        """Whether the row has any of these columns."""
        return self.key(*names) is not None

    def get(self, *paths: str) -> Any:
        """The first of these columns or dotted paths that is not empty."""
        for path in paths:
            key = self.key(path)
            if (value := self.values[key] if key else lookup(self.values, path)) is not None and value != "":
                return value
        return None

    def parsed(self, *paths: str) -> Any:
        """As `get`, for a list or object, which a table holds as text."""
        return from_cell(self.get(*paths))

    def column(self, part: str) -> str | None:
        """The name of the column that is read as the `id`, the `input` or `expected`."""
        if named := getattr(self.columns, part):
            return column_name(named)
        return column_name(key) if (key := self.key(*_USUAL[part])) else None

    def part(self, part: str) -> Any:
        """The value that is read as the `id`, the `input` or `expected`."""
        column = self.column(part)
        return self.get(column) if column else None

    def put(self, **parts: Any) -> Self:
        """The row with these values as its `id`, `input`, `expected` or further columns."""
        values = dict(self.values)
        for name, value in parts.items():
            column = (name in _USUAL and self.column(name)) or name
            values[self.key(column) or column] = value
        return replace(self, values=values)

    def fill(self, **parts: Any) -> Self:
        """As `put`, for those of `id`, `input` and `expected` that have no column yet."""
        return self.put(**{part: v for part, v in parts.items() if v is not None and not self.column(part)})

    def without(self, *names: str) -> Self:
        """The row without these columns, unless the user named them."""
        kept = set(map(column_name, self.columns.named))
        dropped = {self.key(name) for name in names if name not in kept}
        return replace(self, values={key: value for key, value in self.values.items() if key not in dropped})


class Shape(Struct, frozen=True):
    """How to recognise a kind of row, by the names of its columns alone, and where its parts are.

    Attributes:
        name: What messages call it.
        needs: The columns that it has. `a|b` is either of two.
        lacks: The parts, `input` or `expected`, that no column may hold yet.
        fits: A further test of the columns.
        rows: The path to a list in the row, whose items take the row's place if there are any.
        parts: The path to each of `id`, `input`, `expected` and `slices`. A column that is used so is dropped.
        read: What a path cannot say. It raises ValueError, with the cause, for a bad row.
    """

    name: str
    needs: tuple[str, ...] = ()
    lacks: tuple[str, ...] = ()
    fits: Callable[[Cells], bool] | None = None
    rows: str | None = None
    parts: Mapping[str, str] = {}
    read: Callable[[Cells], Iterable[Cells]] | None = None

    def recognises(self, row: Cells) -> bool:
        has_all = all(row.has(*either.split("|")) for either in self.needs)
        return has_all and not any(map(row.column, self.lacks)) and (self.fits is None or self.fits(row))

    def apply(self, row: Cells) -> Iterable[Cells]:
        for part, path in self.parts.items():
            if (value := row.get(path)) is not None and not (row.column(part) if part in _USUAL else row.has(part)):
                row = row.without(path).put(**{part: value})
        return self.read(row) if self.read else [row]


def shaped(path: Path, rows: Iterable[SourceRow], columns: Columns, golds: bool = True) -> Iterator[SourceRow]:
    """The rows as their shapes read them. Rows that are left out are counted in a warning.

    Args:
        path: The file, for messages.
        rows: Its rows.
        columns: The columns that the user named.
        golds: Whether the answers are golds. A doubt about which column holds them is then an error.
    """
    fitting: dict[tuple[str, ...], list[int]] = {}
    left_out: Counter[str] = Counter()
    guesses = _Guesses(path)

    def read(source: SourceRow, row: Cells, first: int) -> Iterator[tuple[SourceRow, Cells]]:
        keys = tuple(row.values)
        if keys not in fitting:
            fitting[keys] = [place for place, shape in enumerate(SHAPES) if shape.recognises(row)]
        place = next((place for place in fitting[keys] if place >= first), None)
        if place is None:
            yield source, row
            return
        shape = SHAPES[place]
        listed = row.get(shape.rows) if shape.rows else None
        inner = with_paths(inner_rows(path, source, listed), columns) if listed and isinstance(listed, list) else ()
        for origin, whole in [(one, Cells(one.values, columns)) for one in inner] or [(source, row)]:
            try:
                parts = list(shape.apply(whole))
            except LeftOutError as cause:
                left_out[str(cause)] += 1
                continue
            except (AttributeError, LookupError, TypeError):
                raise ValueError(
                    f"the columns are those of the shape {shape.name!r}, but the values are not."
                ) from None
            for part in parts:
                yield from read(origin, part, place + 1)

    for source in with_paths(rows, columns):
        if fitting.get(tuple(source.values)) == []:
            yield source
            continue
        try:
            for origin, row in read(source, Cells(source.values, columns), 0):
                if golds and (row.guesses or row.form):
                    guesses.add(origin.line, row)
                yield replace(origin, values=row.values)
        except ValueError as error:
            raise row_error(path, source.line, str(error)) from None
    guesses.finish()
    for cause, count in left_out.items():
        log.warning("%s: %s left out because %s.", path, "1 row was" if count == 1 else f"{count:,} rows were", cause)


class _Guesses:
    """Stops at a gold that was guessed and cannot be trusted: it has a rival, or it is one value throughout."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._first: tuple[int, Cells] | None = None
        self._form: dict[str, None] = {}
        self._alike = 0
        self._varies = False

    def add(self, line: int, row: Cells) -> None:
        self._form.update(dict.fromkeys(row.form))
        if len(rivals := list(dict.fromkeys([*row.guesses, *self._form] if row.form else row.guesses))) > 1:
            raise self._asking(line, row, f"the gold could be in {' or '.join(map(repr, rivals))}.", rivals)
        if not row.guesses:
            return
        self._first = self._first or (line, row)
        self._varies = self._varies or row.part("expected") != self._first[1].part("expected")
        self._alike += 1

    def finish(self) -> None:
        if self._first and not self._varies and self._alike >= _ENOUGH_TO_TELL:
            line, row = self._first
            if (gold := row.part("expected")) is not None:
                cause = (
                    f"{row.guesses[0]!r} looks like the gold, but it is {as_text(gold)[:40]!r} in all {self._alike:,} "
                    "rows, so a model that always says that would get a full score."
                )
                others = [key for key in row.values if column_name(key) not in ("id", row.column("input"))]
                raise self._asking(line, row, cause, list(dict.fromkeys([*row.guesses, *others])))

    def _asking(self, line: int, row: Cells, cause: str, candidates: Sequence[str]) -> Exception:
        shown = row.without("expected").values
        return row_error(self._path, line, asking(cause, shown, "expected", [c for c in candidates if c != "expected"]))


def with_paths(rows: Iterable[SourceRow], columns: Columns) -> Iterator[SourceRow]:
    """The rows with a column for each path that the user named."""
    paths = [name for name in columns.named if is_path(name)]
    if not paths:
        yield from rows
        return
    for row in rows:
        found = {
            path: lookup(row.values, path) for path in paths if not Cells(row.values, columns).has(column_name(path))
        }
        nested = {path: value for path, value in found.items() if value is not None}
        yield replace(row, values=row.values | nested) if nested else row


# Conversations

CHOSEN_KEYS = ("chosen", "preferred_output", "chosen_response", "response_chosen")
REJECTED_KEYS = ("rejected", "non_preferred_output", "rejected_response", "response_rejected")

GENERATIONS = "observations[?type=='GENERATION']"

_SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")
_VERDICTS = {"true": True, "false": False, "1": True, "0": False}


def _is_request(row: Cells) -> bool:
    is_bare = row.has("body", "request") and not row.column("input")
    return not row.columns.input and (is_bare or not row.column("expected"))


def _request(row: Cells) -> Iterator[Cells]:
    """A line of a Batch input file, or a logged request with the response that it got."""
    if not row.has("body", "request", "response", "model") and not isinstance(row.parsed("input"), dict):
        yield row
        return
    if row.has("model") and isinstance(row.get("options"), dict) and not row.has(*EXPECTED_KEYS, *RIGHT_KEYS):
        row = row.without("options")  # Ollama's settings are no options of a question.
    bodies = [row.parsed(path) for path in ("body", "request.body", "request", "input")]
    bodies += [row.values] if row.has("model") and row.has("instructions") else []
    if asked := next(filter(None, map(request_in, bodies)), None):
        row = row.without("body", "request", "method", "url").put(input=asked.turns).fill(id=row.get("custom_id"))
        row = row.put(tools=asked.tools) if asked.tools else row
    response = row.parsed("response")
    reply = reply_in(response) if isinstance(response, dict) and (asked or "role" not in response) else None
    if asked or reply:
        row = row.fill(expected=reply and reply.message)
        yield row.without("response") if isinstance(response, dict) else row
    else:
        yield row


def _observation(row: Cells) -> Iterator[Cells]:
    if row.get("type") in (
        "SPAN",
        "EVENT",
        "TOOL",
        "AGENT",
        "CHAIN",
        "RETRIEVER",
        "EVALUATOR",
        "EMBEDDING",
        "GUARDRAIL",
    ):
        raise LeftOutError("the observation is not a generation")
    yield row


def _swift_result(row: Cells) -> Iterator[Cells]:
    """The last turn is the model's own answer."""
    turns = row.parsed("messages")
    yield row.put(messages=turns[:-1]) if is_answer(turns[-1]) else row


def _xlam(row: Cells) -> Iterator[Cells]:
    """The tools and calls are JSON in a text, and a tool's `parameters` are only its properties."""

    def tool(function: dict[str, Any]) -> dict[str, Any]:
        given = function.get("parameters") or {}
        schema = given if isinstance(given.get("type"), str) else {"type": "object", "properties": given}
        return {"type": "function", "function": {**function, "parameters": schema}}

    tools = [entry if "function" in entry else tool(entry) for entry in row.parsed("tools")]
    yield row.fill(input=row.get("query"), expected=row.parsed("answers")).put(tools=tools).without("query", "answers")


def _mt_bench(row: Cells) -> Iterator[Cells]:
    """Only the first turn, since the later ones follow the model's own answer."""
    turns = row.parsed("turns")
    if not isinstance(turns, list) or is_turns(turns):
        yield row.fill(input=turns)
        return
    first, *later = (turn["content"] if isinstance(turn, dict) else turn for turn in turns)
    row = row.without("turns").put(input=first, later_turns=later or None).fill(id=row.get("question_id"))
    references = row.parsed("reference")
    if isinstance(references, list) and row.column("expected") in (None, "reference"):
        row = row.without("reference").put(expected=references[0] or None if references else None)
    yield row


def _preference(row: Cells) -> Iterator[Cells]:
    """The chosen answer is gold. It may be the end of a whole conversation, which then is the input too."""
    if (row.column("expected") or "").partition(".")[0] in REJECTED_KEYS:
        raise ValueError(f"{row.columns.expected!r} holds the rejected answers, which are never gold.")
    chosen = row.get(*CHOSEN_KEYS)
    if isinstance(chosen, str) and _SPEAKER.match(chosen):
        _, *pieces = _SPEAKER.split(chosen)
        chosen = [{"from": who.lower(), "value": said} for who, said in zip(pieces[::2], pieces[1::2], strict=True)]
    if is_turns(turns := from_cell(chosen)):
        *history, chosen = read_messages(turns)
        if any(turn["role"] == "user" for turn in history):
            # A `prompt` beside a longer conversation is only its first turn.
            is_longer = len(history) > 1 and not row.columns.input and not is_turns(row.part("input"))
            row = row.put(input=history) if is_longer else row.fill(input=history)
        elif history:
            chosen = history[0]
    yield row.put(expected=chosen) if row.column("expected") in (None, *CHOSEN_KEYS) else row


def _is_kto(row: Cells) -> bool:
    graded = row.has("label", "kto_tag") and row.column("expected") not in ("label", "kto_tag")
    return graded and row.has("completion", "response", "output", *CHAT_KEYS)


def _kto(row: Cells) -> Iterator[Cells]:
    """The `label` says whether the answer is a good one. A `label` of other values is no such verdict."""
    written, answer, turns = row.get("kto_tag", "label"), row.get("completion", "response", "output"), _turns(row)
    good = _VERDICTS.get(str(written).lower())
    is_numbered = str(written).isdigit() and not row.has("completion", *CHAT_KEYS)
    is_answered = answer is not None or (turns and turns[-1]["role"] == "assistant")
    if good is None or is_numbered or not is_answered or row.column("expected") in ("expected", "gold"):
        yield row
    elif good:
        yield row.fill(expected=answer)
    else:
        raise LeftOutError("the answer is marked as a bad one")


def _tool_calls(row: Cells) -> Iterator[Cells]:
    """Each call in a conversation is an example of its own, beside that of the last turn."""
    written = from_cell(row.part("input"))
    # In a fine-tuning file, a weight of 0 marks an answer that is not to be learned.
    unwanted = [turn.get("weight") == 0 for turn in written] if is_turns(written) else []
    if unwanted and unwanted[-1]:
        raise LeftOutError("the answer is marked as a bad one")
    if not unwanted or not row.has("tools", "functions"):
        yield row
        return
    if not row.has("tools") and isinstance(functions := row.parsed("functions"), list):
        row = row.put(tools=[{"type": "function", "function": function} for function in functions])
    turns = read_messages(written)
    calls = [place for place, turn in enumerate(turns[:-1]) if place and not unwanted[place] and calls_of(turn)]
    if not calls or not row.parsed("tools"):
        yield row
        return
    given = row.part("id")
    name = digest(turns)[:16] if given is None else str(given)
    for number, place in enumerate(calls, 1):
        own_id = {} if given is None else {"id": f"{name}/call-{number}"}
        yield row.put(input=turns[: place + 1], **own_id, **{PART_OF: name, CALL: number})
    if turns[-1]["role"] == "assistant":
        reply = None if calls_of(turns[-1]) else text_of(turns[-1])
        yield row.put(reply=row.get("reply") or reply, **{PART_OF: name})


def _turns(row: Cells) -> list[Message]:
    written = row.parsed(*CHAT_KEYS)
    return read_messages(written) if isinstance(written, list) else []


# Questions

_CHOICE_GOLD_KEYS = (
    "answerkey",
    "answer_key",
    "answer_idx",
    "answer_index",
    "correct_answer",
    "label",
    "correct",
    "cop",
)

_CHOICE_INPUT_KEYS = ("query", "question_stem", "ctx", "startphrase", "goal", "sentence", "problem")


def _alpaca(row: Cells) -> Iterator[Cells]:
    """The instruction, and under it the input if there is one."""
    instruction, given = row.get("instruction"), row.part("input")
    if not isinstance(instruction, str) or isinstance(given, list | dict):
        yield row
        return
    text = "" if given is None else str(given)
    whole = text if instruction in text else f"{instruction}\n\n{text}" if text.strip() else instruction
    yield row.put(input=whole, **({RAW_INPUT: text} if row.column("input") else {}))


def _squad_article(row: Cells) -> Iterator[Cells]:
    """A row for each question, whose input is the paragraph and then the question."""
    article = row.without("paragraphs", "id")
    for paragraph in row.parsed("paragraphs"):
        for qa in paragraph["qas"]:
            context, question = paragraph["context"], qa["question"]
            parts = {"context": context, RAW_INPUT: question, "answers": qa["answers"], "id": qa.get("id")}
            yield article.put(input=f"{context}\n\n{question}", **parts)


def _extractive(row: Cells) -> Iterator[Cells]:
    """Every accepted answer is gold. SQuAD lists them as objects, and its copy on the Hub as one object of lists."""
    answers = row.parsed("answers")
    listed = answers.get("text") if isinstance(answers, dict) else answers
    if not isinstance(listed, list):
        yield row
        return
    texts = [answer.get("text") if isinstance(answer, dict) else answer for answer in listed]
    if not texts and row.has("context"):
        raise LeftOutError("the question has no answer")
    is_texts = texts and all(isinstance(text, str) for text in texts)
    yield row.put(expected=list(dict.fromkeys(texts))) if is_texts else row


def _multiple_choice(row: Cells) -> Iterator[Cells]:
    """Finds the question and the gold. The options stay where they are, for `options_of` to find."""
    question = row.part("input")
    if isinstance(question, dict) and "stem" in question:
        row = row.put(input=question["stem"], choices=question["choices"])
    if isinstance(scores := row.parsed("target_scores"), dict) and scores:
        right = [option for option, score in scores.items() if score == max(scores.values())]
        if len(right) > 1:
            raise LeftOutError("several options are right")
        row = row.put(choices=list(scores)).fill(expected=right[0])
    yield row.fill(input=row.get(*_CHOICE_INPUT_KEYS), expected=row.get(*_CHOICE_GOLD_KEYS))


def _gold_columns(row: Cells) -> list[str]:
    asked = row.column("input")
    return gold_candidates(tuple(key for key in row.values if column_name(key) != asked))


def _completion(row: Cells) -> Iterator[Cells]:
    """The one column that could be the gold. With two, as a `response` beside its `label`, the user has to choose."""
    [column] = _gold_columns(row)
    name, turns = column_name(column), row.parsed(*CHAT_KEYS)
    gold = row.get(column)
    if isinstance(turns, list) and turns and is_answer(turns[-1]):
        is_rival = name in RIGHT_KEYS and name != "label" and gold not in (None, text_of(_turns(row)[-1]))
        yield replace(row, guesses=(column, f"{row.key(*CHAT_KEYS)}.-1")) if is_rival else row
    elif name in ANNOTATION_KEYS:
        yield replace(_annotated(row, row.parsed(column)), guesses=(column,), form=(column,))
    else:
        yield replace(row.fill(expected=gold), guesses=(column,))


def _answer(row: Cells) -> Iterator[Cells]:
    """Beside a column such as `ground_truth`, an `answer` may be a model's."""
    if option_columns(tuple(row.values)):
        yield replace(row, guesses=("answer",))
        return
    answer = as_text(row.get("answer"))
    others = (name for name in RIGHT_KEYS if row.has(name) and name not in map(column_name, row.columns.named))
    rivals = [name for name in others if row.get(name) is not None and as_text(row.get(name)) != answer]
    yield replace(row, guesses=(*rivals, "answer"))


# Annotations

TOKEN_KEYS = ("tokens", "words")
TAG_KEYS = ("ner_tags", "ner", "tags", "labels")
LABEL_SET = "all_labels"  # true for a gold that lists labels which are all needed, and not alternatives

_TAG = re.compile(r"O|[BIESLU](-\S+)?")
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]")
_RASA_ENTITY = re.compile(r"\[([^\[\]]+)\](?:\([^()]+\)|\{[^{}]*\}|\[[^\[\]]*\])")


def _annotated(row: Cells, value: Any) -> Cells:
    """The row with a gold of spans as `[start, end, type]`, of one label, or of a set of labels."""
    if isinstance(value, dict) and value and all(isinstance(score, int | float) for score in value.values()):
        value = [label for label, score in value.items() if score > 0.5]
    if not isinstance(value, list):
        return row if value is None else row.put(expected=value)
    if all(isinstance(label, str) for label in value):
        return row.put(expected=value[0]) if len(value) == 1 else row.put(expected=value, **{LABEL_SET: True})
    return row.put(expected=list(map(_span, value)))


def _span(written: Any) -> Any:
    match written:
        case (
            {"start": start, "end": end, "label": kind}
            | {"start": start, "end": end, "entity": kind}
            | {"start_offset": start, "end_offset": end, "label": kind}
        ):
            return [start, end, str(kind)]
    return written


def _tagged(row: Cells) -> Iterator[Cells]:
    """Reads IOB1, IOB2, BIOES and BILOU."""
    tokens, tags = row.parsed(*TOKEN_KEYS), row.parsed(*TAG_KEYS)
    if not isinstance(tokens, list) or not isinstance(tags, list):
        yield row
        return
    if len(tokens) != len(tags):
        raise ValueError(f"there are {len(tokens)} tokens but {len(tags)} tags.")
    text, open_type = "", None
    spans: list[dict[str, Any]] = []
    for gap, token, tag in zip(_gaps(tokens), tokens, tags, strict=True):
        if not isinstance(tag, str) or not _TAG.fullmatch(tag):
            raise ValueError(f"the tag {tag!r} is not one such as O or B-LOC. Save the tags by name.")
        text += gap + token
        position, kind = tag[0], tag[2:] or "entity"
        if position != "O":
            if position in "BSU" or kind != open_type:
                spans.append({"type": kind, "text": "", "start": len(text) - len(token)})
            spans[-1].update(text=text[spans[-1]["start"] :], end=len(text))
        open_type = kind if position in "BI" else None
    yield row.without(*TOKEN_KEYS).put(input=text, expected=spans, tokens=tokens)


def _gaps(tokens: list[str]) -> list[str]:
    """What stands before each token: a space, except in a script that is written without spaces."""
    unspaced = [bool(_UNSPACED.search(token)) for token in tokens]
    by_character = any(unspaced) and all(len(token) == 1 for token in tokens)
    joined = (by_character or place == 0 or any(unspaced[place - 1 : place + 1]) for place in range(len(tokens)))
    return ["" if is_joined else " " for is_joined in joined]


def _prodigy(row: Cells) -> Iterator[Cells]:
    """`answer` says whether the annotator accepted the row. Only if the user names it is it the gold."""
    verdict, named = row.get("answer"), row.columns.expected
    if verdict == "ignore" or (verdict == "reject" and column_name(named or "") != "answer"):
        raise LeftOutError("the annotator did not accept the row")
    if named or verdict != "accept":
        yield row
    elif row.has("accept"):
        texts = {option["id"]: option.get("text", option["id"]) for option in row.parsed("options") or ()}
        chosen = [str(texts.get(one, one)) for one in row.parsed("accept")]
        yield _annotated(row.without("answer", "accept"), chosen)
    elif row.get("label") is None and row.get("_is_binary") is not True:
        yield _annotated(row.without("answer", "spans", "tokens"), row.parsed("spans") or [])
    else:
        cause = (
            "Prodigy's `answer` is a verdict on the row's suggestion. If `label` is the gold, only accepted rows are "
            "kept. If `answer` is, the task needs a `prompt` that shows the suggestion, such as {{ label }}."
        )
        raise ValueError(asking(cause, row.values, "expected", ["label" if row.has("label") else "spans", "answer"]))


def _label_studio(row: Cells) -> Iterator[Cells]:
    """The fields of `data` become columns, and so does each control of the labelling form."""
    done = [one for one in row.parsed("annotations", "completions") or () if not one.get("was_cancelled")]
    forms = [_controls(one["result"]) for one in [one for one in done if one.get("ground_truth")] or done]
    if not forms or any(form != forms[0] for form in forms):
        raise LeftOutError("the annotators disagree" if forms else "nobody has annotated the task")
    data, named = row.parsed("data"), row.columns.expected
    flat = Cells({"id": row.get("id"), **data, **forms[0]}, row.columns)
    if not flat.column("input") and len(data) == 1:
        flat = flat.without(column_name(*data)).put(input=next(iter(data.values())))
    if named:
        yield _annotated(flat, flat.get(column_name(named)) or [])
    elif len(forms[0]) > 1:
        yield replace(flat, guesses=tuple(forms[0]))
    else:
        flat = flat.without(*map(column_name, forms[0]))
        unnamed = {f"data_{key}" if key in EXPECTED_KEYS else key: value for key, value in flat.values.items()}
        yield replace(_annotated(Cells(unnamed, row.columns), next(iter(forms[0].values()), [])), form=tuple(forms[0]))


def _controls(results: list[dict[str, Any]]) -> dict[str, list[Any]]:
    controls: dict[str, list[Any]] = {}
    for result in results:
        match result.get("value"):
            case {"start": int(start), "end": int(end), "labels": list(kinds)}:
                given: list[Any] = [[start, end, kind] for kind in kinds]
            case {"choices": value} | {"rating": value} | {"number": value} | {"text": list(value)}:
                given = list(map(str, as_list(value)))
            case _ if result.get("type") == "relation":
                continue
            case _:
                fix = "Name the input and the gold with paths, such as `data.text` and `annotations[0].result[].value`."
                raise ValueError(f"Label Studio's {result.get('type')!r} is neither a choice, a text nor a span. {fix}")
        controls[result["from_name"]] = sorted([*controls.get(result["from_name"], ()), *given])
    return controls


def _named_cats(row: Cells) -> Iterator[Cells]:
    yield _annotated(row, row.parsed("cats"))


def _rasa_yaml(row: Cells) -> Iterator[Cells]:
    """A row for each example of an intent, without the markup of its entities."""
    for block in row.get("nlu"):
        listed = block["examples"] if "intent" in block else []
        if isinstance(listed, str):
            listed = [{"text": line.strip()[1:]} for line in listed.splitlines() if line.strip().startswith("-")]
        for example in listed:
            text = _RASA_ENTITY.sub(r"\1", example["text"].strip())
            yield Cells({"text": text, "intent": block["intent"]}, row.columns)


def _has_no_path(row: Cells) -> bool:
    """A user who names paths into a row has read it as it is."""
    return not any(map(is_path, filter(None, (row.columns.input, row.columns.expected))))


# promptfoo's tests, whose `__expected` columns hold assertions

_ASSERTION = re.compile(r"(not-)?([a-z0-9-]+)(?:\([\d.]+\))?(?::(.*))?", re.DOTALL)
_SUPPORTED = re.compile(r"equals|regex|starts-with|i?contains(-all|-any)?")
_UNSUPPORTED = re.compile(
    r"javascript|fn|eval|python|ruby|file|grade|webhook|similar|levenshtein|latency|cost|bleu|gleu|meteor|factuality"
    r"|classifier|moderation|guardrails|g-eval|select-best|finish-reason|word-count|answer-relevance|perplexity.*"
    r"|(is|contains|context|llm|model-graded|rouge|trace)-[a-z0-9-]+"
)


def _is_promptfoo(row: Cells) -> bool:
    own = row.column("expected")
    return bool(_assertion_columns(row)) and (own is None or own.startswith("__expected"))


def _promptfoo(row: Cells) -> Iterator[Cells]:
    """A row's assertions become one `check`, which needs all of them to hold."""
    assertions = [_assertion(str(cell)) for key in _assertion_columns(row) if (cell := row.get(key)) is not None]
    variables = [key for key in row.values if not key.startswith("__") and column_name(key) != row.column("id")]
    if not row.column("input") and len(variables) == 1:
        row = row.put(input=row.values[variables[0]]).without(column_name(variables[0]))
    if row.get("__prefix", "__suffix"):
        row = row.put(input=f"{row.get('__prefix') or ''}{row.part('input') or ''}{row.get('__suffix') or ''}")
    row = row.without("__prefix", "__suffix", *_assertion_columns(row))
    match assertions:
        case []:
            yield row
        case [(False, "icontains", value)]:
            yield row.put(expected=value, check={"type": "substr", "value": value})
        case _:
            pattern = "".join(f"(?{'!' if negated else '='}{_pattern(*rest)})" for negated, *rest in assertions)
            exact = next((value for negated, kind, value in assertions if kind == "equals" and not negated), None)
            yield row.put(expected=exact, check={"type": "regex", "value": rf"\A{pattern}"})


def _assertion_columns(row: Cells) -> list[str]:
    return [name for name in map(column_name, row.values) if name.startswith("__expected")]


def _assertion(cell: str) -> tuple[bool, str, str]:
    """Whether the assertion is negated, its type and its value. A text with no known prefix must be equalled."""
    match = _ASSERTION.fullmatch(cell)
    if match and _SUPPORTED.fullmatch(match[2]) and match[3] is not None:
        return bool(match[1]), match[2], match[3].strip()
    if match and _UNSUPPORTED.fullmatch(match[2]) and (match[3] is not None or "-" in match[2]):
        fix = "Delete it, and grade these rows with a scorer such as `judge` or `python`."
        raise ValueError(f"promptfoo's assertion {match[2]!r} has no equivalent check. {fix}")
    return False, "equals", cell


def _pattern(kind: str, value: str) -> str:
    """A pattern that matches at the start of an answer for which the assertion holds."""
    texts = [re.escape(text.strip()) for text in (value.split(",") if kind.endswith(("-all", "-any")) else [value])]
    flags = "i" if kind.startswith("icontains") else "-i"
    if kind in ("equals", "starts-with"):
        return f"(?{flags}:{texts[0]})" + (r"\Z" if kind == "equals" else "")
    needed = [value] if kind == "regex" else ["|".join(texts)] if kind.endswith("-any") else texts
    return "".join(rf"(?=[\s\S]*?(?{flags}:{text}))" for text in needed)


# Each shape that fits is applied to what those above it gave: a request log may hold a tool conversation.
SHAPES = (
    Shape("Langfuse trace", ("observations",), fits=lambda row: not row.columns.input, rows=GENERATIONS),
    Shape("Langfuse observation", ("type", "traceid|trace_id"), read=_observation),
    Shape("Rasa JSON", ("rasa_nlu_data",), rows="rasa_nlu_data.common_examples", parts={"expected": "intent"}),
    Shape("Rasa YAML", ("nlu",), lacks=("input",), read=_rasa_yaml),
    Shape("Label Studio", ("data", "annotations|completions"), fits=_has_no_path, read=_label_studio),
    Shape("Prodigy", ("answer", "_input_hash|_task_hash"), read=_prodigy),
    Shape("spaCy", ("cats",), fits=lambda row: row.column("expected") == "cats", read=_named_cats),
    Shape("ms-swift results", ("messages", "response", "labels"), parts={"expected": "labels"}, read=_swift_result),
    Shape("request log", ("body|request|response|input|model",), fits=_is_request, read=_request),
    Shape("xLAM", ("query", "tools", "answers"), read=_xlam),
    Shape("MT-bench", ("turns",), fits=lambda row: row.column("input") in (None, "turns"), read=_mt_bench),
    Shape("promptfoo tests", fits=_is_promptfoo, read=_promptfoo),
    Shape(
        "tagged tokens",
        ("|".join(TOKEN_KEYS), "|".join(TAG_KEYS)),
        lacks=("expected",),
        fits=lambda row: not row.columns.input,
        read=_tagged,
    ),
    Shape("SQuAD", ("paragraphs",), lacks=("input",), read=_squad_article),
    Shape("extractive", ("answers",), fits=lambda row: row.column("expected") in (None, "answers"), read=_extractive),
    Shape(
        "Alpaca",
        ("instruction",),
        fits=lambda row: not row.columns.input and row.column("input") not in CHAT_KEYS,
        read=_alpaca,
    ),
    Shape(
        "multiple choice",
        fits=lambda row: bool(option_columns(tuple(row.values))) or row.has("answerkey", "target_scores"),
        read=_multiple_choice,
    ),
    Shape("query", ("query",), parts={"input": "query"}),
    Shape("Ragas", ("user_input",), parts={"input": "user_input"}),
    Shape("preference", ("|".join(CHOSEN_KEYS), "|".join(REJECTED_KEYS)), read=_preference),
    Shape("KTO", fits=_is_kto, read=_kto),
    Shape("answer", fits=lambda row: not row.columns.expected and row.column("expected") == "answer", read=_answer),
    Shape(
        "prompt and completion",
        lacks=("expected",),
        fits=lambda row: len(_gold_columns(row)) == 1 and not row.has("check"),
        read=_completion,
    ),
    Shape(
        "tool conversation", lacks=("expected",), fits=lambda row: row.column("input") in CHAT_KEYS, read=_tool_calls
    ),
)
