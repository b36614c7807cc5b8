"""Reading a model's text: its answer, its run-on turns, and the differences that do not count."""

import json
import math
import re
import unicodedata
from typing import Any, Literal, NamedTuple

from slmgate.files.images import content_text
from slmgate.records import Example, Generation, Likelihoods, Score, as_text
from slmgate.scorers.base import Answer, expected_of
from slmgate.scorers.languages import column

_TAG = re.compile(
    r"(?P<opens><(?:seed:)?(?:think|thinking|thought)>|\[THINK\]|◁think▷|<\|channel>"
    r"|<\|(?:START_THINKING|begin_of_thought)\|>)"
    r"|</(?:seed:)?(?:think|thinking|thought)>|\[/THINK\]|◁/think▷|<channel\|>|<\|(?:END_THINKING|end_of_thought)\|>"
)
_AROUND_THE_ANSWER = re.compile(r"<\|(?:(?:START|END)_RESPONSE|(?:begin|end)_of_(?:solution|box))\|>")

# gpt-oss writes messages in the Harmony format: a header that names a channel, then a body.
_MESSAGE_END = re.compile(r"<\|(?:end|call|return)\|>|(?=<\|start\|>)")
_RECIPIENT = re.compile(r"to=(?:functions\.)?([\w.-]+)")
_CHANNEL = re.compile(r"<\|channel\|>\s*(\w*)")
# What is left of those headers when a server drops special tokens.
_BARE_HEADER = re.compile(r"(?:^|assistant)(analysis|final|commentary(?: to=[\w.-]+? ?(?:json|(?=\{)))?)")
_BARE_HARMONY = re.compile(r"assistant(?:final|commentary)")


class Unreasoned(NamedTuple):
    """What an output says to the user. It is `unfinished` if it ends inside its reasoning."""

    text: str
    unfinished: bool
    tool_calls: list[dict[str, Any]] | None = None


def without_reasoning(text: str, inside: bool = False) -> Unreasoned:
    """The output as a server that knows the model's format would return it.

    Args:
        text: The raw output.
        inside: Whether the chat template opened a reasoning block, so that the text starts inside it.
    """
    if text.startswith("analysis") and _BARE_HARMONY.search(text):
        text = _BARE_HEADER.sub(r"<|end|><|channel|>\1<|message|>", text)
    if "<|channel|>" in text:
        return _from_channels(text)
    if not inside and not any(mark in text for mark in "<[◁"):
        return Unreasoned(text.strip(), False)
    kept: list[str] = []
    start = 0
    for tag in _TAG.finditer(text):
        if not inside and tag["opens"]:
            kept.append(text[start : tag.start()])
        elif not inside:
            kept.clear()  # The template opened this block, so all before was reasoning.
        inside, start = bool(tag["opens"]), tag.end()
    if not inside:
        kept.append(text[start:])
    return Unreasoned(_AROUND_THE_ANSWER.sub("", "".join(kept)).strip(), inside)


def _from_channels(text: str) -> Unreasoned:
    said: dict[str, list[str]] = {"final": [], "commentary": []}
    calls = []
    for message in _MESSAGE_END.split(text):
        header, _, body = message.partition("<|message|>")
        channel = _CHANNEL.search(header)
        if recipient := channel and _RECIPIENT.search(header):
            # A header with no body is a call that was cut off, and must not pass for one without arguments.
            calls.append({"name": recipient[1], "arguments": body.strip() or "{"})
        elif channel and channel[1] in said:
            said[channel[1]].append(body)
    answer = "\n".join(said["final"] or said["commentary"]).strip()
    return Unreasoned(answer, not said["final"], calls or None)


CORRECTION = re.compile(r"\b(?:wait|actually|correction|corrected|oops|sorry|mistake|on second thought)\b", re.I)

_NEXT_TURN = re.compile(
    rf"\n[ \t*#【]{{0,8}}{column('question')}(?: ?\d{{1,3}})?\*{{0,2}}(?: ?[:：]|】)"
    r"|<(?:\|im_start\||start_of_turn)>user"
)
_WHOLE_FLOAT = re.compile(r"-?\d+\.0")
# Curly quotes and full-width forms. NFKC is not used because it would turn 2⁵ into 25.
_KEYBOARD = str.maketrans("‘’“”„«»", "''" + '"' * 5) | {wide: wide - 0xFEE0 for wide in range(0xFF01, 0xFF5F)}
_RUN_OF_MARKS = re.compile(r"([^\w\s]{30})")  # Unicode sorts a longer run of accents in quadratic time.
_SHOWN_CHARACTERS = 80
_UNANSWERED = {
    "context_overflow": ("the prompt does not fit the model's context", "context overflow"),
    "content_filter": ("the server's content filter held the answer back", "content filter"),
    "malformed_output": ("the server could not parse the model's output", "malformed output"),
}


def answer_of(generation: Generation) -> Answer | Score:
    """The answer to grade, or a score of 0 if the generation never reached an answer."""
    if unanswered := _UNANSWERED.get(generation.finish_reason):
        return Score(0.0, None, *unanswered)
    if generation.likelihoods and generation.likelihoods.labels:
        return Answer(generation.text, choices=_shares(generation.likelihoods))
    text, unfinished, written_calls = without_reasoning(generation.text, generation.thinking)
    tool_calls = generation.tool_calls or written_calls
    if unfinished and not text and not tool_calls:
        return Score(0.0, None, "the output ends inside its reasoning", "unfinished reasoning")
    return Answer(text, tool_calls, generation.logprobs)


def _shares(found: Likelihoods) -> dict[str, float]:
    """Each label's log-probability, given that the answer is one of the labels."""
    best = max(found.log_likelihoods)
    total = math.log(sum(math.exp(own - best) for own in found.log_likelihoods))
    return {label: own - best - total for label, own in zip(found.labels, found.log_likelihoods, strict=True)}


def turns(text: str) -> list[str]:
    """The text, split wherever the model goes on to ask itself another question."""
    return _NEXT_TURN.split(text)


def untagged(text: str) -> str:
    """What the text's one pair of `<answer>` tags holds, or else the whole text."""
    _, opened, rest = text.partition("<answer>")
    inside, closed, after = rest.partition("</answer>")
    return inside.strip() if opened and closed and "<answer>" not in after else text


def ran_on(generation: Generation) -> bool:
    """Whether the model answered, and then went on to ask itself another question."""
    answer = answer_of(generation)
    return isinstance(answer, Answer) and len(turns(answer.text)) > 1


def composed(text: str, form: Literal["NFC", "NFKC"] = "NFC") -> str:
    """Normalizes letters that Unicode can write in two ways."""
    if text.isascii():
        return text
    return "".join(unicodedata.normalize(form, part) for part in _RUN_OF_MARKS.split(text))


def folded(text: str) -> str:
    return composed(text).casefold()


def normalized(text: str) -> str:
    """Removes case, extra spacing, surrounding quotes or emphasis, and a final full stop. Signs and symbols stay."""
    plain = " ".join(folded(text).translate(_KEYBOARD).split())
    return plain.lstrip("\"'`* ").rstrip("\"'`* .!。") or plain


def shown(value: Any) -> str:
    """A value, short enough for a reason."""
    text = json.dumps(value[:_SHOWN_CHARACTERS] if isinstance(value, str) else value, ensure_ascii=False, default=str)
    return text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "…"


def spellings(gold: Any) -> list[str]:
    """A gold value as text. A table with a blank cell saves the whole number 51 as `51.0`, so that is both."""
    text = as_text(gold).strip()
    return [text[:-2], text] if _WHOLE_FLOAT.fullmatch(text) else [text]


def expected_texts(example: Example) -> list[str]:
    """The right answers of an example whose `expected` is one text or a list of alternatives."""
    expected = expected_of(example)
    if isinstance(expected, dict) and "$any" in expected:
        expected = expected["$any"]
    texts = []
    for value in expected if isinstance(expected, list) and expected else [expected]:
        if not isinstance(value, str | int | float) or value == "":
            raise ValueError(f"`expected` is {shown(expected)}, not a text or a list of texts")
        texts += spellings(value)
    return texts


def user_text(example: Example) -> str:
    """The input, or the last thing that the user says in it."""
    if isinstance(example.input, str):
        return example.input
    return next((content_text(turn) for turn in example.input[::-1] if turn.get("role") == "user"), "")


def input_text(example: Example) -> str:
    """The input as a person would read it."""
    if isinstance(example.input, str):
        return example.input
    return "\n\n".join(f"{turn.get('role')}: {content_text(turn)}" for turn in example.input)
