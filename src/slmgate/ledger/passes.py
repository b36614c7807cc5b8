"""Finds the decisions which show that a model, as it is now, may replace the baseline."""

from slmgate.errors import UsageError
from slmgate.ledger.candidate import Candidate
from slmgate.ledger.fingerprints import declared_address
from slmgate.progress import log
from slmgate.results.ledger import Entry


def passing_entries(candidate: Candidate) -> dict[str, Entry]:
    """For each task, the entry that allows the promotion. Raises if a task that needs one has none."""
    passes: dict[str, Entry] = {}
    objections: dict[str, str] = {}
    for entry, name in _proofs(candidate):
        if objection := _objection(candidate, entry, name):
            objections[name] = objection
        else:
            passes[name] = entry
    model, configured = candidate.model.name, candidate.project.config.tasks
    if not (passes or objections):
        raise UsageError(f"{model}, as it is now, has not been gated. Run `slmgate gate` on it first.")
    promoted_on = (
        {one.task for one in candidate.lock.scores if one.run in candidate.lock.runs} if candidate.lock else ()
    )
    for name in promoted_on:
        objections.setdefault(name, "the baseline was promoted on this task, and this model has not been gated on it")
    for name, objection in objections.items():
        if name not in passes and (name in configured or not passes):
            raise UsageError(f"{model} cannot be promoted. On {name}, {objection}. Run `slmgate gate` on it again.")
    real = {name for name, spec in configured.items() if not spec.smoke}
    if real and real.isdisjoint(passes):
        raise UsageError(f"{model} has not been gated on any of the config's tasks. Run `slmgate gate` on it first.")
    if ungated := sorted(real - passes.keys()):
        log.warning("%s was not gated on %s.", model, ", ".join(ungated))
    if shadowed := sorted(name for name in real & passes.keys() if passes[name].command == "shadow"):
        message = "%s passed only a shadow on %s, which leaves out the labelled examples and their incidents."
        log.warning(message, model, ", ".join(shadowed))
    return passes


def _proofs(candidate: Candidate) -> list[tuple[Entry, str]]:
    """Each task of the entries that could allow a promotion, with the best proof last.

    The lock takes the runs of the best, so a complete gate comes after a shortened one, and both after a shadow.
    A shadow goes on from call to call, so only its latest decision against each baseline counts.
    """
    every = [(entry, name) for entry in candidate.entries for name in entry.tasks]
    shadows = {(name, e.baseline_fingerprint): (e, name) for e, name in every if e.command == "shadow"}
    gates = [(entry, name) for entry, name in every if entry.command == "gate"]
    return [*shadows.values(), *sorted(gates, key=lambda gate: not gate[0].tasks[gate[1]].shortened)]


def _objection(candidate: Candidate, entry: Entry, name: str) -> str | None:
    """Why this task of this entry does not show that the model, as it is now, may replace the baseline."""
    gated, address = entry.tasks[name], declared_address(candidate.model)
    if gated.overridden or (name in candidate.project.config.tasks and gated.work and "task" not in gated.work):
        return "it was gated with --data, --scorer or --max-tokens in place of the task's own"
    if not candidate.has_same_prompt(gated):
        return "its prompt, few-shot examples or decoding have changed since it was gated"
    if address and entry.address not in (None, address):
        return "it was gated at another address or under another name, and its weights are only declared"
    if not candidate.is_against_baseline(entry, name):
        return f"it was gated against {entry.baseline}, which is not the current baseline, or not as that is now"
    if gated.shortened and not entry.proven:
        return f"it was gated on only {gated.n:,} examples, which do not rule out a drop"
    levels = {candidate.as_waived(entry, reason).level for reason in entry.reasons if reason.task in (None, name)}
    if "inconclusive" in levels:
        return f"its {entry.command} was inconclusive"
    return candidate.change_since(entry, name) or (f"its {entry.command} blocked it" if "block" in levels else None)
