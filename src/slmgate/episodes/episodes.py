"""A task's episodes: checked before any inference, played as dialogues, and replayed from stored generations."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from slmgate.backends.messages import normalize_tools
from slmgate.config.episode import EpisodeSpec
from slmgate.episodes.playing import PlayedTurn, play
from slmgate.episodes.script import Turn, episode_key, read_turns
from slmgate.episodes.tools import Tools
from slmgate.errors import ConfigError
from slmgate.records import Dialogue, Example, Generation, Request
from slmgate.scorers.base import Context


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
