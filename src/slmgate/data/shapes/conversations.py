"""Shapes of a conversation: request logs, MT-bench, preferences, and conversations with tool calls."""

import re
from collections.abc import Iterator
from typing import Any

from slmgate.data.chat import calls_of, is_turns, read_messages, text_of
from slmgate.data.columns import CALL, CHAT_KEYS, PART_OF, from_cell
from slmgate.data.shapes.row import LeftOutError, Row
from slmgate.records import Message, digest

CHOSEN_KEYS = ("chosen", "preferred_output", "chosen_response", "response_chosen")
REJECTED_KEYS = ("rejected", "non_preferred_output", "rejected_response", "response_rejected")

_SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")
_VERDICTS = {"true": True, "false": False, "1": True, "0": False}


def is_request(row: Row) -> bool:
    return not row.columns.input and row.has("body", "request", "response", "input") and not row.column("expected")


def read_request(row: Row) -> Iterator[Row]:
    """A line of a Batch input file, or a logged request with the response that it got."""
    bodies = (row.parsed(path) for path in ("body", "request.body", "request"))
    request = next((body for body in (*bodies, row.get("input")) if isinstance(body, dict)), {})
    if asked := request.get("messages") or ("model" in request and request.get("input")):
        turns = asked if isinstance(asked, list) else [{"role": "user", "content": asked}]
        if instructions := request.get("instructions"):
            turns = [{"role": "system", "content": instructions}, *turns]
        row = row.without("body", "request", "method", "url").put(input=turns).fill(id=row.get("custom_id"))
        if tools := request.get("tools") or request.get("functions"):
            row = row.put(tools=tools)
    reply = row.get("response.choices.0.message", "response.body.choices.0.message")
    if asked or reply:
        row = row.fill(expected=reply)
        yield row.without("response") if isinstance(row.parsed("response"), dict) else row
    else:
        yield row


def is_xlam(row: Row) -> bool:
    return row.has("query") and row.has("tools") and row.has("answers")


def read_xlam(row: Row) -> Iterator[Row]:
    """The tools and calls are JSON in a text, and a tool's `parameters` are only its properties."""

    def tool(function: dict[str, Any]) -> dict[str, Any]:
        given = function.get("parameters") or {}
        schema = given if isinstance(given.get("type"), str) else {"type": "object", "properties": given}
        return {"type": "function", "function": {**function, "parameters": schema}}

    tools = [entry if "function" in entry else tool(entry) for entry in row.parsed("tools")]
    yield row.fill(input=row.get("query"), expected=row.parsed("answers")).put(tools=tools).without("query", "answers")


def is_mt_bench(row: Row) -> bool:
    return row.has("turns") and row.column("input") in (None, "turns")


def read_mt_bench(row: Row) -> Iterator[Row]:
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


def is_preference(row: Row) -> bool:
    return row.has(*CHOSEN_KEYS) and row.has(*REJECTED_KEYS)


def read_preference(row: Row) -> Iterator[Row]:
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


def is_kto(row: Row) -> bool:
    graded = row.has("label", "kto_tag") and row.column("expected") not in ("label", "kto_tag")
    return graded and row.has("completion", "response", "output", *CHAT_KEYS)


def read_kto(row: Row) -> Iterator[Row]:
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


def is_tool_conversation(row: Row) -> bool:
    return row.column("input") in CHAT_KEYS and not row.column("expected")


def read_tool_conversation(row: Row) -> Iterator[Row]:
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


def _turns(row: Row) -> list[Message]:
    written = row.parsed(*CHAT_KEYS)
    return read_messages(written) if isinstance(written, list) else []
