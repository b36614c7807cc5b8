"""Which rows two models were already compared on, so that a longer log continues a test and is no second try."""

import numpy as np

from slmgate.checks.shadow.work import Work
from slmgate.errors import DataError
from slmgate.files.writing import replacing
from slmgate.ledger.fingerprints import fingerprint
from slmgate.records import digest
from slmgate.stats.paired import Indices
from slmgate.stats.significance import Floats
from slmgate.store.store import Store


class EarlierLogs:
    """A row is known by its random draw, so nothing of its text is kept here.

    Attributes:
        arrivals: For each place in the visit, the number of the first log that held its row. This log's is the last.
    """

    def __init__(self, store: Store, work: Work) -> None:
        compared = [work.task.name, fingerprint(work.baseline), fingerprint(work.candidate), work.policy.seed]
        self._path = store.folder / "shadows" / f"{digest(compared)[:32]}.npy"
        self._known = self._load()
        draws, (earlier, logs) = work.traffic.draws, self._known
        self.arrivals: Indices = np.full(len(draws), int(logs.max(initial=-1)) + 1, np.intp)
        _, here, there = np.intersect1d(draws, earlier, return_indices=True)
        self.arrivals[here] = logs[there]
        self._new = np.delete([draws, self.arrivals], here, axis=1)

    def _load(self) -> Floats:
        try:
            return np.asarray(np.load(self._path) if self._path.exists() else [], float).reshape(2, -1)
        except (EOFError, ValueError):
            fix = "Delete it to go on. The earlier logs of these two models then no longer count as a first try."
            raise DataError(f"{self._path} is damaged. {fix}") from None

    def remember(self) -> None:
        """Adds this log's new rows."""
        if self._new.size:
            with replacing(self._path) as draft:
                np.save(draft, np.concatenate([self._known, self._new], axis=1))
