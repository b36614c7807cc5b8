"""Reads the ledger."""

from pathlib import Path

from msgspec.structs import replace

from slmgate.config.arguments import verb
from slmgate.config.loading import load_config
from slmgate.config.policy import matches
from slmgate.ledger.fingerprints import fingerprints
from slmgate.ledger.format_1 import import_decisions
from slmgate.results.decision import Decision
from slmgate.results.ledger import DecisionList, Entry
from slmgate.runs.model import Model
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
    with Store(load_config(config).store_folder) as store:
        found = [entry for entry in entries(store) if matches(entry.candidate, model or "*")]
    return DecisionList(decisions=found[-last:] if last else found)


def entries(store: Store, candidate: Model | None = None) -> list[Entry]:
    """The entries of one candidate, or of all, oldest first."""
    import_decisions(store)
    return store.entries(fingerprints(candidate) if candidate else None)


def stored_decision(store: Store, prefix: str, *, show_heldout: bool = False) -> Decision | None:
    """The decision whose id starts with `prefix`. Held-out text that it was made with is left out unless asked for."""
    import_decisions(store)
    decision = store.find_decision(prefix)
    if decision is None or show_heldout:
        return decision
    entry = next(entry for entry in store.entries() if entry.id == decision.id)
    if not entry.shows_heldout:
        return decision
    shown = [change for change in decision.changed if not change.heldout]
    return replace(
        decision,
        changed=shown,
        heldout_changed=len(decision.changed) - len(shown),
        explanations=[],
        first_differences=decision.first_differences and [],
    )
