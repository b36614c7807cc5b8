"""Answers the model's calls: by running the user's functions, or from the results in the example."""

from collections.abc import Sequence
from typing import Any

from slmgate.config.episode import EpisodeSpec
from slmgate.episodes.script import GoldCall, Turn
from slmgate.records import as_text
from slmgate.scorers.base import Context
from slmgate.scorers.call_text import Call
from slmgate.scorers.comparators import ComparatorSpec
from slmgate.scorers.execution import Execution, Executor, Failed
from slmgate.scorers.matching import Matcher, first_choice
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
