"""The ledger's verbs: `decisions`, `status`, `waive` and `promote`. None of them runs a model."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from slmgate.checks.targets import checks_of
from slmgate.config.arguments import verb
from slmgate.config.loading import load_config
from slmgate.config.policy import matches
from slmgate.errors import UsageError
from slmgate.ledger.promote import is_promoted_already, promote_candidate
from slmgate.ledger.reading import entries
from slmgate.ledger.status import Candidate
from slmgate.ledger.waive import waive_one
from slmgate.results.checklist import Status
from slmgate.results.ledger import DecisionList, Lock
from slmgate.results.waiver import Waiver
from slmgate.runs.options import ModelLike, RunOptions
from slmgate.runs.workspace import Workspace
from slmgate.store.store import Store


@verb
def decisions(*, model: str | None = None, last: int | None = None, config: str | Path | None = None) -> DecisionList:
    """Lists every stored decision, oldest first.

    Args:
        model: Only the decisions on candidates with this name. `*` matches any text.
        last: Keep only this many of the newest.
        config: The config file, if it is not slmgate.yaml in this folder or above.

    Example:
        >>> _ = slmgate.gate("next")
        >>> len(slmgate.decisions(model="next").decisions)
        1
    """
    loaded = load_config(config)
    with Store(loaded.store_folder) as store:
        found = [entry for entry in entries(loaded.root, store) if matches(entry.candidate, model or "*")]
    return DecisionList(decisions=found[-last:] if last else found)


@verb
def status(model: ModelLike, *, target: str | None = None, config: str | Path | None = None) -> Status:
    """Lists every requirement for promoting a model, with its state and the command to run next.

    Args:
        model: The model, as it was given to `gate`. A function needs a version.
        target: The target, if it was gated with one.
        config: The config file, if it is not slmgate.yaml in this folder or above.

    Example:
        >>> _ = slmgate.gate("next")
        >>> first = slmgate.status("next").requirements[0]
        >>> first.state, first.check, first.slice
        ('failed', 'drop', 'overall')
    """
    with open_candidate(model, target, config) as candidate:
        if candidate.lock and is_promoted_already(candidate):
            return Status(model=candidate.model.name, baseline=candidate.lock.model, ready=True, requirements=[])
        return candidate.status()


@verb
def waive(
    model: ModelLike,
    *,
    reason: str,
    by: str,
    slice: str | None = None,
    check: str | None = None,
    rule: str | None = None,
    task: str | None = None,
    metric: str | None = None,
    target: str | None = None,
    config: str | Path | None = None,
) -> Waiver:
    """Settles one requirement, and records why in the folder slmgate-ledger.

    The waiver holds for this model against this baseline. For a failure, it holds only up to the drop that was seen.

    Args:
        model: The model, as it was given to `gate`. A function needs a version.
        reason: Why the team accepts it.
        by: Who accepts it.
        slice: The requirement's slice. Give this, `check` or `rule`.
        check: The requirement's check, such as "floor". An open requirement must be named by this or by `rule`.
        rule: The rule of its finding, such as "critical-regression".
        task: Its task, if several fit.
        metric: Its metric, if several fit.
        target: The target, if the model was gated with one.
        config: The config file, if it is not slmgate.yaml in this folder or above.

    Example:
        >>> slmgate.gate("next").passed
        False
        >>> slmgate.waive("next", slice="overall", reason="We no longer serve these requests.", by="release team").check
        'drop'
    """
    if slice is None and check is None and rule is None:
        raise UsageError(
            "Say which requirement to waive, with --slice, --check or --rule. `slmgate status` lists them."
        )
    with open_candidate(model, target, config) as candidate:
        wanted = {"slice": slice, "check": check, "rule": rule, "task": task, "metric": metric}
        return waive_one(candidate, wanted, reason, by)


@verb
def promote(model: ModelLike, *, target: str | None = None, config: str | Path | None = None) -> Lock:
    """Makes a model the baseline, if every requirement in its `status` is met or waived.

    It writes slmgate.lock, and a pack of the model's outputs with which a later gate needs neither its weights nor
    this store.

    Args:
        model: The model, as it was given to `gate`. A function needs a version.
        target: The target, if it was gated with one.
        config: The config file, if it is not slmgate.yaml in this folder or above.

    Example:
        >>> slmgate.gate("fixed", split="all").require()
        >>> slmgate.promote("fixed").model
        'fixed'
    """
    with open_candidate(model, target, config) as candidate:
        return promote_candidate(candidate)


@contextmanager
def open_candidate(model: ModelLike, target: str | None, config: str | Path | None) -> Iterator[Candidate]:
    """A `model` of the project with this `config`. No other process can promote or waive while it is open."""
    options: RunOptions = {"config": config, "target": target, "allow_unpinned": True, "resume": True}
    with Workspace(options) as project, FileLock(project.store.folder / "ledger.lock"):
        if target and project.config.device.targets:
            raise UsageError("Leave out --target: a model's checklist covers every target in `device.targets`.")
        here = project.model_here(model)
        yield Candidate(project, checks_of(project.config), project.on_target(here, target) if target else here)
