"""Plays one episode. It yields each request and is sent the answer, so that many episodes can share a batch."""

from collections.abc import Callable, Generator, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from slmgate.backends.messages import normalize_tools
from slmgate.config.episode import EpisodeSpec
from slmgate.episodes.script import Turn, episode_key, read_turns
from slmgate.episodes.tools import State, Tools
from slmgate.episodes.transcripts import Step
from slmgate.records import Example, Generation, Message, Request, Score
from slmgate.scorers.call_text import Call, MalformedCallError, read_calls
from slmgate.scorers.text import answer_of, shown

# A model may check something a second time. A third time, with nothing changed, is a loop.
_TIMES_THAT_MAKE_A_LOOP = 3


class PlayedTurn(Struct, frozen=True):
    """What the model did in one turn.

    Attributes:
        steps: The model's replies. The last one is its final reply, unless there is a `fault`.
        final: The generation of the last step.
        messages: The conversation before the final reply, without the task's prompting.
        state: The state at the end of the turn.
        fault: Why the turn came to no final reply.
    """

    steps: list[Step]
    final: Generation
    messages: list[Message]
    state: State
    fault: Score | None = None


def play(
    example: Example, spec: EpisodeSpec, tools: Tools, request_for: Callable[[Example], Request]
) -> Generator[Request, Generation, list[PlayedTurn]]:
    """Plays the turns that `spec` selects. On the model's own history, a turn with a fault ends the episode.

    Args:
        example: The example.
        spec: The task's `episode` section.
        tools: What answers the calls.
        request_for: Gives the request for an example, with the task's system prompt, shots and wording.
    """
    turns = read_turns(example)
    history: list[Message] = []
    state: State = episode_key(example, "state") or {}
    played = []
    for number, turn in enumerate(turns):
        history = [*history, *turn.opening]
        is_played = spec.turns == "all" or turn is turns[-1]
        if is_played:
            request = request_for(
                example if len(history) == 1 and not turn.response else replace(example, input=history)
            )
            result, response = yield from _play_turn(request, history, turns[: number + 1], state, spec, tools)
            played.append(result)
            history = [*history[:-1], request.messages[-1]]
            if result.final.failed or (result.fault and spec.history == "own"):
                break
        if is_played and spec.history == "own":
            history, state = [*history, *response], result.state
        elif turn is not turns[-1]:
            history, state = [*history, *turn.response], tools.replay(turn.calls or (), state)
    return played


def _play_turn(
    request: Request, history: list[Message], turns: Sequence[Turn], state: State, spec: EpisodeSpec, tools: Tools
) -> Generator[Request, Generation, tuple[PlayedTurn, list[Message]]]:
    """Also returns the model's calls, their results and its reply, as messages."""
    functions = [tool["function"] for tool in normalize_tools(request.tools) or () if "function" in tool]
    schemas = {function["name"]: function.get("parameters") or {} for function in functions}
    steps: list[Step] = []
    response: list[Message] = []
    made: list[Call] = []
    seen: list[object] = []

    def ended(fault: Score | None) -> tuple[PlayedTurn, list[Message]]:
        return PlayedTurn(steps, generation, [*history, *response], state, fault), [
            *response,
            {"role": "assistant", "content": text},
        ]

    while len(steps) < spec.max_steps:
        generation = yield replace(request, messages=[*request.messages, *response])
        text, calls, fault = _read(generation, schemas)
        done = [call._asdict() for call in calls]
        steps.append(Step(len(turns), text, done, failure=fault.failure if fault else None))
        if fault or not calls:
            return ended(fault)
        for call, record in zip(calls, done, strict=True):
            record["result"], state = tools.call(call, state, turns, made)
            made.append(call)
        response += _as_messages(text, done, first_id=sum(len(m.get("tool_calls", ())) for m in (*history, *response)))
        seen.append((done, state))
        if seen.count(seen[-1]) == _TIMES_THAT_MAKE_A_LOOP:
            return ended(_fault("loop", f"it calls {calls[0].name} a third time, with the same arguments and result"))
    return ended(_fault("step limit", f"it is still calling tools after {spec.max_steps} steps"))


def _read(generation: Generation, schemas: dict[str, Any]) -> tuple[str, list[Call], Score | None]:
    """A reply's text and calls, and the fault that ends the turn there."""
    if generation.failed:
        return "", [], _fault("error", generation.error or "no answer")
    if isinstance(answer := answer_of(generation), Score):
        return generation.text, [], answer
    try:
        calls = read_calls(answer, schemas) if schemas else []
    except MalformedCallError as error:
        cut = generation.finish_reason == "length"
        fault = _fault("cut off", "the token limit cut a call") if cut else _fault("malformed call", str(error))
        return answer.text, [], fault
    # A call that was read from the text goes back to the model as a call, and must not be there twice.
    text = "" if calls and not answer.tool_calls else answer.text
    unknown = next((call.name for call in calls if call.name not in schemas), None)
    return text, calls, None if unknown is None else _fault("unknown tool", f"there is no tool {shown(unknown)}")


def _as_messages(text: str, done: list[dict[str, Any]], first_id: int) -> list[Message]:
    """The ids are counted, since a server's random ones would make every request new to the store."""
    calls, results = [], []
    for number, call in enumerate(done, first_id):
        call_id, function = f"step{number:05}", {"name": call["name"], "arguments": call["arguments"]}
        calls.append({"id": call_id, "type": "function", "function": function})
        results.append({"role": "tool", "tool_call_id": call_id, "name": call["name"], "content": call["result"]})
    return [{"role": "assistant", "content": text, "tool_calls": calls}, *results]


def _fault(failure: str, reason: str) -> Score:
    return Score(0.0, None, reason, failure)
