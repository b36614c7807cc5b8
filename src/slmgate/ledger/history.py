"""What some weights have failed, and what was waived for them."""

from collections.abc import Callable, Mapping

from msgspec.structs import replace

from slmgate.gating.past import Past
from slmgate.ledger.baseline import read_lock
from slmgate.ledger.files import read_failures, read_waivers
from slmgate.ledger.fingerprints import LOGGED, fingerprint, target_marks, weights_of
from slmgate.ledger.migration import format_1_fingerprint, migrate
from slmgate.ledger.renames import new_names, renamed
from slmgate.results.ledger import Failure
from slmgate.results.waiver import Waiver
from slmgate.runs.model import Model
from slmgate.runs.workspace import Workspace

Promptings = Mapping[str, tuple[str | None, str | None]]
"""For each task, the hashes of the baseline's and the candidate's prompts, where they are known."""


class ModelRecord:
    """The failures of a `model`'s weights in a `project`, and the waivers of that model."""

    def __init__(self, project: Workspace, model: Model) -> None:
        root, store = project.config.root, project.store
        migrate(root, store)
        self.lock, self.fingerprint = read_lock(project), fingerprint(model)
        self.targets = target_marks(project.config)
        self.weights = weights_of(model.identity.merged_weights_sha256, self.fingerprint)
        keys = {self.weights, weights_of(None, format_1_fingerprint(model))}
        kept = [found for key in keys for found in read_failures(root, store, key)]
        failures = [failure for found in kept for failure in found.failures]
        names = new_names(project.config, failures)
        self.failures = [renamed(failure, names) for failure in failures]
        self.lifted = {id for found in kept for id in found.lifted}
        own = (waiver for waiver in read_waivers(root) if waiver.fingerprint == self.fingerprint)
        self._waivers = [replace(waiver, task=names.get(waiver.task or "", waiver.task)) for waiver in own]

    def past(self, baseline: str | None, promptings: Promptings, counts: Callable[[Failure], bool]) -> Past:
        """What bears on the model as it is now.

        Args:
            baseline: The fingerprint of the model that it is compared with.
            promptings: The prompts that the two have now.
            counts: Whether a failure is one of this comparison.
        """
        own = list(filter(counts, self.failures))
        same_setup = [failure for failure in own if self.has_same_setup(failure, promptings)]
        standing = [failure for failure in same_setup if failure.id not in self.lifted]
        return Past(
            once_failed=[failure.requirement for failure in own],
            listed=[failure.requirement for failure in own if failure in standing or failure not in same_setup],
            standing=standing,
            bygone=[failure for failure in own if failure not in standing],
            waivers=self.waivers(baseline, promptings),
        )

    def has_same_setup(self, failure: Failure, promptings: Promptings) -> bool:
        """Whether the model has the settings and `promptings` of a `failure`. An unknown prompt counts as the same."""
        sides = (
            both
            for task, then in failure.promptings.items()
            for both in zip(then, promptings.get(task, then), strict=True)
        )
        is_same = failure.fingerprint == self.fingerprint and self.is_current(failure.target)
        return is_same and all(None in both or both[0] == both[1] for both in sides)

    def is_current(self, target: str | None) -> bool:
        """Whether the config still has the settings that this mark of a `target` stands for."""
        return target is None or target in self.targets.values()

    def stands_against_any(self, failure: Failure) -> bool:
        """Whether a `failure` stands in the way of a promotion, whatever the project's baseline is."""
        # A log's answers are those of the model in production, until the next promotion.
        in_production = failure.baseline_fingerprint == LOGGED and not (self.lock and failure.time < self.lock.time)
        return failure.any_baseline or in_production

    def waivers(self, baseline: str | None, promptings: Promptings) -> list[Waiver]:
        """The waivers that were given against this `baseline`, with the `promptings` that the model has now."""

        def holds(waiver: Waiver) -> bool:
            now = promptings.get(waiver.task or "", (None, None))[1]
            same_prompt = None in (now, waiver.prompting) or now == waiver.prompting
            return same_prompt and waiver.baseline_fingerprint in (None, baseline)

        return list(filter(holds, self._waivers))
