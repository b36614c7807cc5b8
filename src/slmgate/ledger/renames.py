"""A failure follows its task to a new name, so that a new name is no second try."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress

from msgspec.structs import replace

from slmgate.config.spec import Config
from slmgate.errors import SlmgateError
from slmgate.gating.comparison import input_mark
from slmgate.gating.past import inputs_of
from slmgate.results.ledger import Failure
from slmgate.runs.tasks import prepare_tasks


def new_names(config: Config, failures: Sequence[Failure]) -> dict[str, str]:
    """For each task of the `failures` that has left the `config`, the task that now asks most of its failing inputs."""
    failed: dict[str, set[str]] = defaultdict(set)
    for failure in failures:
        if failure.configured and failure.outputs and (task := failure.requirement.task) and task not in config.tasks:
            failed[task] |= inputs_of(set(failure.outputs.split()))
    asked: dict[str, set[str]] = {}
    for name in config.tasks if failed else ():
        with suppress(SlmgateError):
            [now] = prepare_tasks(config, {"task": name, "split": "all"})
            asked[name] = set(map(input_mark, now.examples))
    return {
        old: new
        for old, inputs in failed.items()
        for new, shared in Counter({name: len(inputs & own) for name, own in asked.items()}).most_common(1)
        if 2 * shared > len(inputs)
    }


def renamed(failure: Failure, names: Mapping[str, str]) -> Failure:
    """The `failure` under the new `names` of its tasks."""
    task = failure.requirement.task
    return replace(
        failure,
        requirement=replace(failure.requirement, task=names.get(task or "", task)),
        promptings={names.get(name, name): both for name, both in failure.promptings.items()},
    )
