"""Corrected labels and incidents, which gather until they are published."""

from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import msgspec

from slmgate.api.labels import data_relabel
from slmgate.data.corrections import Corrections
from slmgate.data.labels import Label
from slmgate.data.registry import Registry
from slmgate.data.variants import source_id
from slmgate.errors import DataError, UsageError
from slmgate.records import Example, Run, as_text, digest
from slmgate.report import wording
from slmgate.store import excerpts
from slmgate.viewer.catalog import shown
from slmgate.viewer.visit import Page, Redirect, Visit, address


class CorrectionForm(NamedTuple):
    """An example's `published` label in the latest version, and its `pending` correction.

    `seen` changes with either, and is empty while the example is as the run had it.
    """

    published: object
    pending: Label | None
    seen: str

    @property
    def expected(self) -> object:
        return self.pending.expected if self.pending and self.pending.expected is not None else self.published


class Forms:
    """The forms that correct the examples of one `dataset`."""

    def __init__(self, visit: Visit, dataset: str) -> None:
        self.corrections = _corrections(visit, dataset)
        self._root, self._dataset = visit.config.root, dataset
        self._version = Registry(self._root).resolve(dataset)[1]

    def latest(self) -> dict[str, Example]:
        """The examples of the latest version."""
        sha256 = Registry(self._root).meta(self._dataset, self._version).sha256
        return _examples(self._root, self._dataset, self._version, sha256)

    def of(self, run: Run, example: Example) -> CorrectionForm:
        """The form of an `example` as this `run` had it."""
        is_latest = run.dataset == f"{self._dataset}@{self._version}"
        published = (example if is_latest else self.latest().get(example.id, example)).expected
        pending = self.corrections.current().get(example.id)
        has_changed = pending or published != example.expected
        return CorrectionForm(published, pending, digest([published, pending])[:16] if has_changed else "")


def dataset_of(visit: Visit, run: Run) -> str | None:
    """The released dataset that the run was on. A plain file has no versions, and is corrected in an editor."""
    name, at, _ = run.dataset.rpartition("@")
    return name if at and name in Registry(visit.config.root).names() else None


def of_dataset(visit: Visit, dataset: str | None) -> Forms | None:
    return Forms(visit, dataset) if dataset else None


def pending(visit: Visit) -> Page:
    """Each correction beside the example as the latest version has it."""
    datasets = {}
    for name in Registry(visit.config.root).names():
        forms = Forms(visit, name)
        if labels := forms.corrections.current():
            examples = forms.latest()
            datasets[name] = [(label, examples.get(label.id)) for label in labels.values()]
    return Page("corrections.html", {"datasets": datasets})


def correct(visit: Visit) -> Redirect:
    run = visit.catalog.run(visit["run"])
    if (dataset := dataset_of(visit, run)) is None:
        raise UsageError(f"{run.dataset} is not a released dataset. Publish it with `slmgate data add` first.")
    example = _example(visit, run, visit["example"])
    with _corrections(visit, dataset).locked() as corrections:
        form = Forms(visit, dataset).of(run, example)
        if form.seen != visit["seen"]:
            raise UsageError("This example was corrected since this page was loaded. Yours is not saved. Reload it.")
        typed = _typed_label(visit["expected"], form)
        expected = None if typed == form.published else typed
        label = Label(
            id=example.id, key=example.id, expected=expected, incident=bool(visit["incident"]), by=visit.site.by
        )
        if label.is_skip:
            corrections.withdraw(example.id, visit.site.by)
        else:
            corrections.add([label])
    # Only the query comes from the form, so it cannot lead anywhere else.
    return Redirect(f"./run?{visit['back'].partition('?')[2]}")


def withdraw(visit: Visit) -> Redirect:
    with _corrections(visit, visit["dataset"]).locked() as corrections:
        if (label := corrections.current().get(visit["example"])) and label.entry != visit["entry"]:
            raise UsageError(f"{label.by} has corrected this example since this page was loaded. Reload it.")
        corrections.withdraw(visit["example"], visit.site.by)
    return Redirect(address("corrections"))


def publish(visit: Visit) -> Redirect:
    corrections = _corrections(visit, visit["dataset"])
    if not corrections.current():
        raise UsageError("There is nothing to publish. Another tab may have published these corrections.")
    published = data_relabel(corrections.path, name=visit["dataset"], config=visit.site.config)
    version = f"{published.name}@{published.version}"
    said = f"Published {version}. A task whose `data` names a version uses it once you change that number."
    return Redirect(address("corrections", said=said if published.new else f"{version} already has these labels."))


def _example(visit: Visit, run: Run, example_id: str) -> Example:
    found = [entry for entry in shown(visit.catalog.entries(run)) if entry.id == example_id]
    if not found:
        raise UsageError(f"Run {run.id} shows no example {example_id!r}.")
    example = excerpts.outcomes_at(visit.catalog.store, run, [found[0].position])[0].example
    if source := source_id(example):
        raise UsageError(f"This example is a variant that is made for each run. Correct {source!r} instead.")
    return example


def _typed_label(text: str, form: CorrectionForm) -> object:
    """A label that was text stays text, whatever it looks like. Any other is typed as JSON."""
    for label in (form.expected, form.published):
        if text == wording.visible(as_text(label)).replace("\r\n", "\n") and label is not None:
            return label
    if not text.strip():
        return form.published
    if form.published is None or isinstance(form.published, str):
        return text
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError as error:
        raise DataError(f"This example's label is JSON, and the correction is not: {error}.") from None


def _corrections(visit: Visit, dataset: str) -> Corrections:
    if dataset not in Registry(visit.config.root).names():
        raise UsageError(f"The project has no dataset {dataset!r}.")
    corrections = Corrections(visit.config.root, dataset)
    corrections.migrate(visit.config.store_folder)
    return corrections


@lru_cache(maxsize=1)
def _examples(root: Path, dataset: str, version: int, _sha256: str) -> dict[str, Example]:
    return {example.id: example for example in Registry(root).load(dataset, version).examples}
