"""A promotion in the terminal."""

from slmgate.report.console import console, plain
from slmgate.results.lock import Lock


def show_lock(lock: Lock) -> None:
    weights = f"{lock.pinned} {(lock.weights_sha256 or '')[:12]}".strip()
    console.print(plain(f"{lock.model} ({weights}) replaces {lock.replaces} as the baseline. Commit slmgate.lock."))
