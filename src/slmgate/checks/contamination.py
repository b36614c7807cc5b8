"""Examples that the candidate was trained on, which say nothing of how it does on new ones."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from slmgate.gating.check import Check, Rule
from slmgate.gating.evidence import Evidence
from slmgate.gating.findings import Finding, failed, met, warning
from slmgate.gating.scope import Release
from slmgate.gating.trial import Trial
from slmgate.records import INCIDENT
from slmgate.results.checklist import Requirement
from slmgate.results.datasets import Match
from slmgate.runs.tasks import Task
from slmgate.wording import count, some


class Overlap(NamedTuple):
    """Those of a task's `evaluated` examples that are in the training data. The policy allows the share `allowed`."""

    task: str
    matches: list[Match]
    evaluated: int
    allowed: float

    @property
    def is_too_large(self) -> bool:
        return len(self.matches) > self.allowed * self.evaluated

    @property
    def message(self) -> str:
        first, share = self.matches[0], len(self.matches) / self.evaluated
        return (
            f"{self.task}: {len(self.matches):,} of {count(self.evaluated, 'example')} ({share:.1%}; up to "
            f"{self.allowed:.1%} only warns) are in the candidate's training data: "
            f"{some([match.id for match in self.matches])}. The first is in {first.file}, line {first.line}."
        )


class Contamination(Check):
    name = "contamination"
    met_when = "At most `max_overlap` of the examples are in the `training_data` that the config gives for this model."
    rules = {
        "contamination": Rule(
            "Fails: more examples than that are in the training data. Fewer only warn.",
            "Take these examples out of the test set, or train again without them.",
        )
    }
    underpins = True
    rests_on_outputs = False

    @classmethod
    def requirements(cls, release: Release) -> Iterator[Requirement]:
        if release.training_data:
            yield from (cls.requirement(scope.task, bound=scope.policy.max_overlap) for scope in release.tasks)

    @classmethod
    def prepare(cls, trial: Trial) -> Evidence:
        return Evidence(facts=list(training_overlap(trial.release.training_data, trial.project.tasks)))

    def assess(self, requirement: Requirement) -> Iterator[Finding]:
        for overlap in (one for one in self.evidence.found(Overlap) if one.task == requirement.task):
            ids = tuple(match.id for match in overlap.matches)
            yield met()
            if overlap.is_too_large:
                yield failed("contamination", overlap.message, examples=ids)
            elif ids:
                yield warning("contamination", overlap.message, ids)


def training_overlap(training: Sequence[Path], tasks: Sequence[Task]) -> Iterator[Overlap]:
    """How much of each of the `tasks` is in the `training` files. Smoke tasks do not count."""
    tasks = [task for task in tasks if not task.spec.smoke]
    if not (training and tasks):
        return
    from slmgate.data.overlap import find_overlap

    datasets = {task.dataset.sha256: task.dataset for task in tasks}
    # Two files may share a name, so matches are identified by content.
    named = [replace(dataset, name=sha256, version=None) for sha256, dataset in datasets.items()]
    matches = {(match.dataset, match.id): match for match in find_overlap(training, named)}
    for task in tasks:
        # Incidents are allowed in training data, because training on one is how it gets fixed.
        evaluated = [example.id for example in task.examples if INCIDENT not in example.slices]
        found = [matches[key] for id in evaluated if (key := (task.dataset.sha256, id)) in matches]
        yield Overlap(task.name, found, len(evaluated), task.policy.max_overlap)
