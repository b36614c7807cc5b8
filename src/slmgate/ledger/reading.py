"""Reads the stored decisions."""

from pathlib import Path

from msgspec.structs import replace

from slmgate.heldout import is_revealed
from slmgate.ledger.migration import migrate
from slmgate.results.decision import HELDOUT_CAUSE, Decision
from slmgate.results.ledger import Entry
from slmgate.store.store import Store


def entries(root: Path, store: Store) -> list[Entry]:
    """Every entry in the `store` of the project in the folder `root`, oldest first."""
    migrate(root, store)
    return store.entries()


def stored_decision(root: Path, store: Store, prefix: str) -> Decision | None:
    """The decision whose id starts with `prefix`. Held-out text that it was made with is left out unless asked for.

    Args:
        root: The project's folder.
        store: Its store.
        prefix: The start of the id.
    """
    migrate(root, store)
    decision = store.find_decision(prefix)
    if decision is None or is_revealed():
        return decision
    if not any(entry.id == decision.id and entry.shows_heldout for entry in store.entries()):
        return decision
    shown = [change for change in decision.changed if not change.heldout]
    return replace(
        decision,
        reasons=[reason for reason in decision.reasons if reason.rule != HELDOUT_CAUSE],
        changed=shown,
        heldout_changed=len(decision.changed) - len(shown),
        explanations=[],
        first_differences=decision.first_differences and [],
    )
