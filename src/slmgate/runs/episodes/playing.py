"""Plays a task's episodes, and answers the model's calls with the user's functions or the example's results."""

from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from slmgate.backends.messages import normalize_tools
from slmgate.config.spec import EpisodeSpec
from slmgate.errors import ConfigError
from slmgate.records import Dialogue, Example, Generation, Message, Request, Score, as_text
from slmgate.runs.episodes.script import GoldCall, Turn, episode_key, read_turns
from slmgate.runs.episodes.transcripts import Move
from slmgate.scorers.base import Context
from slmgate.scorers.call_text import Call, MalformedCallError, read_calls
from slmgate.scorers.comparators import ComparatorSpec
from slmgate.scorers.execution import Execution, Executor, Failed
from slmgate.scorers.matching import Matcher, first_choice
from slmgate.scorers.text import answer_of, shown
from slmgate.settings import convert

State = dict[str, Any]


class Tools:
    """The tools of one task. It keeps no state, so all episodes can share it."""

    def __init__(self, spec: EpisodeSpec, context: Context) -> None:
        place = context.place
        self._matcher = Matcher(convert(spec.arguments, dict[str, ComparatorSpec], place / "arguments"), place)
        self.executor = (
            None if spec.execute is None else Executor(convert(spec.execute, Execution, place / "execute"), context)
        )

    def call(self, call: Call, state: State, turns: Sequence[Turn], made: Sequence[Call]) -> tuple[str, State]:
        """The text that goes back to the model, and the state after the call.

        Args:
            call: The model's call.
            state: The state before it.
            turns: The example's turns so far, the current one last.
            made: The model's earlier calls in this turn.
        """
        if self.executor is None:
            return self._recorded(call, turns, made.count(call)), state
        result, state = self.executor.run_with_state(call.name, call.arguments, state)
        return as_text({"error": result.error} if isinstance(result, Failed) else result), state

    def replay(self, calls: Sequence[GoldCall], state: State) -> State:
        """The state after the example's own calls.

        Raises:
            ValueError: One of them fails.
        """
        for call in calls if self.executor else ():
            assert self.executor
            result, state = self.executor.run_with_state(call.name, first_choice(call.arguments), state)
            if isinstance(result, Failed) and call.result is None:
                raise ValueError(f"its expected call of {call.name} fails: {result.error}")
        return state

    def _recorded(self, call: Call, turns: Sequence[Turn], repetition: int) -> str:
        """A call that the example makes several times gets its results in order, and then the last one again."""
        for turn in reversed(turns):
            results = [
                gold.result
                for gold in turn.calls or ()
                if gold.name == call.name and self._matcher.matches(gold.arguments, call.arguments)
            ]
            if results:
                result = results[min(repetition, len(results) - 1)]
                return as_text({"status": "ok"}) if result is None else result
        return as_text({"error": f"{call.name} has no result for these arguments"})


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

    steps: list[Move]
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
    steps: list[Move] = []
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
        steps.append(Move(len(turns), text, done, failure=fault.failure if fault else None))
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


class Episodes:
    """Plays the examples of one task."""

    def __init__(self, spec: EpisodeSpec, context: Context) -> None:
        if "state" in spec.criteria and spec.execute is None:
            raise ConfigError(f"{context.place / 'score'}: `state` needs `execute`, since only running tools have one.")
        self.spec = spec
        self.tools = Tools(spec, context)

    def validate(self, example: Example) -> None:
        """Raises ValueError, saying why, for an example that cannot be played."""
        turns = read_turns(example)
        names = {tool.get("function", {}).get("name") for tool in normalize_tools(example.extra.get("tools")) or ()}
        calls = [call for turn in turns for call in turn.calls or ()]
        if unknown := next((call.name for call in calls if call.name not in names), None):
            raise ValueError(f"it expects a call of {unknown!r}, which is not among its `tools`")
        if names and self.spec.execute is None and all(turn.calls is None for turn in turns):
            raise ValueError("nothing answers its tools. Give it `calls` with results, or give the task `execute`")
        for key in ("state", "expected_state"):
            if not isinstance(episode_key(example, key) or {}, dict):
                raise ValueError(f"its `{key}` is not a JSON object")

    def selected(self, turns: list[Turn]) -> list[Turn]:
        """The turns that the model answers."""
        return turns if self.spec.turns == "all" else turns[-1:]

    def dialogue(
        self, example: Example, request_for: Callable[..., Request], repeats: int
    ) -> Dialogue[list[Generation]]:
        """Plays the example, and returns every generation in order, one repeat after the other.

        Args:
            example: The example.
            request_for: Gives the request for an example and a `repeat`, with the task's prompting.
            repeats: How often to play it.
        """
        generations: list[Generation] = []
        for repeat in range(repeats):
            episode = play(example, self.spec, self.tools, partial(request_for, repeat=repeat))
            request: Request | None = next(episode)
            while request:
                generations += yield [request]
                try:
                    request = episode.send(generations[-1])
                except StopIteration:
                    request = None
        return generations

    def replay(self, example: Example, generations: Sequence[Generation]) -> Iterator[list[PlayedTurn] | None]:
        """What happened in each repeat of `dialogue`. None marks a repeat whose generations end too early."""
        remaining = list(reversed(generations))
        while remaining:
            episode = play(example, self.spec, self.tools, _plain_request)
            next(episode)
            try:
                while remaining:
                    episode.send(remaining.pop())
                yield None
            except StopIteration as end:
                yield end.value


def _plain_request(example: Example) -> Request:
    messages = [{"role": "user", "content": example.input}] if isinstance(example.input, str) else example.input
    return Request(messages, tools=example.extra.get("tools") or None)
