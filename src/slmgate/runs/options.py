"""The arguments that every verb that runs a model shares."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias, TypedDict, get_args

from slmgate.config.spec import Config
from slmgate.errors import UsageError
from slmgate.records import Split
from slmgate.settings import suggest

ModelLike: TypeAlias = str | Path | Callable[..., Any] | Sequence[Any] | Mapping[Any, Any] | object
"""A name, a source, a function, outputs, a loaded model, a `FunctionModel` or a `LoadedModel`."""

ScorerLike: TypeAlias = str | Callable[[str, dict[str, Any]], object] | Mapping[str, Any]


class RunOptions(TypedDict, total=False):
    """The work to run, and how. An option that the command line has too means the same as its flag.

    Attributes:
        suite: A suite from the config.
        task: A task from the config, or a mapping of a task's keys, such as `system` and `columns`, with a `name`.
        data: A file, a released dataset, a list of mappings, a pandas or Polars frame, or a Hugging Face dataset.
        scorer: A scorer's type, a mapping of its keys, a function of `(output, example)`, or a list of these.
        policy: Keys of the config's `gate` section. They win over the config, and their lists add to its lists.
        critical: Slices that may block, beside those of the policy.
        split: `dev`, `heldout` or `all`. The default is the suite's, or `dev`.
        limit: At most this many examples of each task.
        max_tokens: The token limit of every answer.
        concurrency: The number of requests or sequences at a time.
        allow_unpinned: Whether to accept a server whose weights are unknown.
        resume: Whether to continue the last run on a server whose weights are not verified.
        cluster: The address of a Dask scheduler whose workers generate the outputs.
        target: Where GGUF and `command` models run: `ssh://[USER@]HOST[:PORT]`, `adb://[SERIAL]`, or a name from
            `device.targets`. A reference and a judge stay on this machine.
        config: A config file, or a mapping of its sections. The default is slmgate.yaml in this folder or above.
    """

    suite: str | None
    task: str | Mapping[str, Any] | None
    data: str | Path | Iterable[Any] | None
    scorer: ScorerLike | Sequence[ScorerLike] | None
    policy: Mapping[str, Any] | None
    critical: Sequence[str] | None
    split: Split | None
    limit: int | None
    max_tokens: int | None
    concurrency: int | None
    allow_unpinned: bool
    resume: bool
    cluster: str | None
    target: str | None
    config: str | Path | Mapping[str, Any] | Config | None


_KINDS: dict[str, tuple[Any, str]] = {
    "suite": (str, "a name"),
    "task": (str | Mapping, "a name, or a mapping of a task's keys"),
    "policy": (Mapping, "a mapping of the policy's keys"),
    "allow_unpinned": (int, "True or False"),
    "resume": (int, "True or False"),
    "cluster": (str, "an address"),
    "target": (str, "an address or a name"),
    "config": (str | PathLike | Mapping | Config, "a path, or a mapping of the config's sections"),
}


def check_options(options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        if name not in RunOptions.__annotations__:
            raise UsageError(f"Unknown option {name!r}. {suggest(name, RunOptions.__annotations__)}")
        if value is not None and (wanted := _fault(name, value)):
            raise UsageError(f"`{name}` must be {wanted}, not {value!r:.60}.")


def _fault(name: str, value: Any) -> str | None:
    """What the value should have been, if it is wrong."""
    if name in ("limit", "max_tokens", "concurrency"):
        is_count = isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 1
        return None if is_count else "a whole number of at least 1"
    if name == "critical":
        is_text = isinstance(value, Iterable) and all(isinstance(one, str) for one in value)
        return None if is_text else "text or a list of texts"
    if name == "split":
        return None if value in get_args(Split) else "'dev', 'heldout' or 'all'"
    kind, wanted = _KINDS.get(name, (object, ""))
    return None if isinstance(value, kind) else wanted
