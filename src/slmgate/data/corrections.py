"""Corrected labels and incidents of a dataset, until they are published as its next version."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from slmgate.data.examples import spelled
from slmgate.data.labels import CORRECTIONS, Label, LabelFile
from slmgate.files.rows import SourceRow, read_rows


class Corrections(LabelFile):
    """Those of the `dataset` of the project in the folder `root`. The pending ones are `current`, by example."""

    def __init__(self, root: Path, dataset: str) -> None:
        super().__init__(root / CORRECTIONS, dataset)

    def migrate(self, store: Path) -> None:
        """Takes over the file in which an earlier release gathered them, in the folder of the `store`."""
        earlier = store / "corrections" / self.path.name
        if earlier.exists():
            with self.locked():
                rows = [row.values for row in read_rows(earlier)] if earlier.exists() else []
                named = ((spelled(row.get("id")), row.get("expected"), bool(row.get("incident"))) for row in rows)
                pending = {one.key: one.content for one in self.current().values()}
                labels = (Label(id=id, key=id, expected=gold, incident=incident) for id, gold, incident in named)
                self.add([label for label in labels if pending.get(label.key) != label.content])
                earlier.unlink(missing_ok=True)

    def withdraw(self, example: str, by: str) -> None:
        """Takes back all that is pending for an `example`, in the name of `by`."""
        with self.locked():
            self.add([Label(id=one.id, key=one.key, by=by, undoes=one.entry) for one in self.read().get(example, ())])

    @contextmanager
    def publishing(self) -> Iterator[list[SourceRow]]:
        """The pending ones as rows of `{id, expected, incident}`. They count as published if the block succeeds."""
        with self.locked():
            pending = enumerate(self.current().values(), 1)
            yield [
                SourceRow(n, {"id": one.id, "expected": one.expected, "incident": one.incident}) for n, one in pending
            ]
            self.add(
                [Label(id=one.id, key=key, publishes=one.entry) for key, own in self.read().items() for one in own]
            )
