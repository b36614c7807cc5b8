"""`device`, `doctor` and `measure`: does the artifact that ships still work on its runtime?"""

from pathlib import Path
from typing import Unpack

import msgspec

from slmgate.checks.device.lane import DeviceLane
from slmgate.checks.device.resources import identity_sha256, measure_resources
from slmgate.checks.device.targets import on_each, targets_for, with_what_remains
from slmgate.config.arguments import verb
from slmgate.config.device import DeviceSpec
from slmgate.config.loading import overridden
from slmgate.errors import DataError, UsageError
from slmgate.files.text import read_text
from slmgate.gating.evidence import Evidence
from slmgate.results.decision import Decision, Reason
from slmgate.results.device import Diagnosis, Resources
from slmgate.runs.doctor import diagnose
from slmgate.runs.model import Model
from slmgate.runs.options import RunOptions
from slmgate.runs.workspace import Workspace
from slmgate.settings import Place


@verb
def device(
    model: str | Path,
    reference: str | Path,
    *,
    sustained_seconds: float | None = None,
    resources: str | Path | None = None,
    show_heldout: bool = False,
    **options: Unpack[RunOptions],
) -> Decision:
    """Gates a build against its reference on quality, agreement and resources.

    It runs on the `target` in the options, or else on every target that the config lists, or else on this machine.

    Args:
        model: The build that will ship.
        reference: The model that it was built from, in full precision.
        sustained_seconds: How long to generate without a pause. 0 leaves that test out. The default is the config's.
        resources: A file from `measure` on the target machine, to use in place of measuring here.
        show_heldout: Whether the result may quote held-out examples.
        options: What to run, and how. See `RunOptions`.

    Example:
        >>> slmgate.device("checkpoint", "checkpoint", limit=2, max_tokens=2, sustained_seconds=0).rows[0].delta
        0.0
    """
    with Workspace(options) as project:
        full, build = project.model_here(reference), project.model_here(model)
        if resources and options.get("target"):
            raise UsageError("Give --resources or --target, and not both: a target is measured now.")
        carried = _carried(Path(resources), build) if resources else None

        def run(target: str | None) -> Decision:
            lane = DeviceLane(project, full, build, _spec(project, sustained_seconds), target)
            diagnosis = diagnose(lane.reference, lane.candidate, project.tasks)
            blame = "Differences in the outputs may not come from the weights alone."
            faults = [Reason(level="warn", rule="prompt", message=f"{f.message} {blame}") for f in diagnosis.findings]
            return lane.decide("device", lane.gather(carried) + Evidence(facts=[*faults, diagnosis]))

        targets = [] if carried else targets_for(project, build)
        return with_what_remains(project, build, on_each(project, targets, run)) if targets else run(None)


@verb
def doctor(baseline: str | Path, candidate: str | Path, **options: Unpack[RunOptions]) -> Diagnosis:
    """Checks that two runtimes give the model the same prompts. Without any work, it uses a few prompts of its own.

    Args:
        baseline: The model in one runtime.
        candidate: The model in the other runtime.
        options: What to run, and how. See `RunOptions`.

    Example:
        >>> slmgate.doctor("checkpoint", "checkpoint", limit=2).passed
        True
    """
    with Workspace(options) as project:
        has_work = project.config.tasks or any(map(options.get, ("suite", "task", "data")))
        return diagnose(
            project.model_here(baseline), _where_asked(project, candidate), project.tasks if has_work else []
        )


@verb
def measure(model: str | Path, *, sustained_seconds: float | None = None, **options: Unpack[RunOptions]) -> Resources:
    """Measures a model's speed and memory, here or on the `target` in the options. It makes no decision.

    Args:
        model: The model.
        sustained_seconds: How long to generate without a pause. 0 leaves that test out. The default is the config's.
        options: What to run, and how. See `RunOptions`.

    Example:
        >>> slmgate.measure("checkpoint", limit=2, max_tokens=2, sustained_seconds=0).file_bytes > 0
        True
    """
    with Workspace(options) as project:
        return measure_resources(_where_asked(project, model), project.tasks, _spec(project, sustained_seconds))


def _where_asked(project: Workspace, reference: str | Path) -> Model:
    model, target = project.model_here(reference), project.options.get("target")
    return project.on_target(model, target) if target else model


def _spec(project: Workspace, sustained_seconds: float | None) -> DeviceSpec:
    changes = {} if sustained_seconds is None else {"sustained_seconds": sustained_seconds}
    return overridden(project.config.device, changes, Place())


def _carried(path: Path, model: Model) -> Resources:
    try:
        resources = msgspec.json.decode(read_text(path), type=Resources)
    except msgspec.DecodeError as error:
        raise DataError(f"{path}: not the output of `slmgate measure --json`: {error}.") from None
    if resources.identity_sha256 != identity_sha256(model):
        raise DataError(f"{path} was measured on other weights or runtime settings than {model.name}'s.")
    return resources
