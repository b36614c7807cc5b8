"""The command that brings a requirement nearer to being settled."""

import shlex
from pathlib import Path

from msgspec.structs import replace

from slmgate.config.loading import find_config
from slmgate.config.spec import CanarySpec
from slmgate.gating.decide import Checklist
from slmgate.results.checklist import Requirement
from slmgate.results.ledger import Entry
from slmgate.runs.model import Model
from slmgate.runs.workspace import Workspace

_SHOW = "show {decision} --html {decision}.html"
_WAIVE = "waive {candidate} {requirement} --reason REASON --by NAME"
_SHORT_ID = 8


class NextSteps:
    """Fills in a check's command for one `model` of a `project`. Its `entries` say how it was run before."""

    def __init__(
        self, project: Workspace, checklist: Checklist, model: Model, entries: list[Entry], has_baseline: bool
    ) -> None:
        self._project, self._checklist, self._model = project, checklist, model
        self._entries, self._has_baseline = entries, has_baseline

    def add_to(self, requirement: Requirement) -> Requirement:
        """The `requirement` with its commands, if it needs them and they can be given."""
        if requirement.is_settled:
            return replace(requirement, next=None, waive=None)
        values, waive = self._values(requirement), None
        if requirement.state == "failed":
            named = {flag: getattr(requirement, flag) for flag in ("task", "check", "metric", "slice")}
            flags = " ".join(f"--{flag} {shlex.quote(name)}" for flag, name in named.items() if name)
            waive = self._command(_WAIVE, values | {"requirement": flags})
        return replace(requirement, next=self._command(self._template(requirement), values), waive=waive)

    def on_the_model(self, verb: str) -> str | None:
        """The command `verb`, such as `status`, for the model, if a command line can find it."""
        return self._command(f"{verb} {{candidate}}", self._names())

    def _command(self, template: str | None, values: dict[str, str]) -> str | None:
        if template is None:
            return None
        try:
            command = template.format_map(values)
        except KeyError:  # Such as a model that is a Python value.
            return None
        file = self._project.config.place.file
        config = f" --config {shlex.quote(str(file))}" if file and file != find_config() else ""
        return f"slmgate {command}{config}"

    def _names(self) -> dict[str, str]:
        """`candidate` names the model for the ledger's commands, and `model` for those that run it."""
        if not self._can_be_named(self._model.name):
            return {}
        name = shlex.quote(self._model.name)
        if (target := self._project.options.get("target")) and target == self._model.spec.options.get("target"):
            name += f" --target {shlex.quote(target)}"
        is_unpinned = self._model.identity.pinned == "unpinned"
        return {"candidate": name, "model": f"{name} --allow-unpinned" if is_unpinned else name}

    def _template(self, requirement: Requirement) -> str | None:
        check = self._checklist.by_name.get(requirement.check)
        if not requirement.tested or (requirement.state == "open" and not requirement.final):
            return check.command if check else None
        rules = (self._checklist.rules.get(name) for name in requirement.rules)
        if command := next((rule.command for rule in rules if rule and rule.command), None):
            return check.command if check and check.target else command
        is_stored = any(entry.id == requirement.decision for entry in self._entries)
        return _SHOW if is_stored or check is None else check.command

    def _values(self, requirement: Requirement) -> dict[str, str]:
        config, name = self._project.config, requirement.task
        values = {"decision": requirement.decision[:_SHORT_ID]} if requirement.decision else {}
        values |= self._names()
        if "model" not in values:
            return values
        on_device = (entry.baseline for entry in reversed(self._entries) if entry.command == "device")
        # Speed, memory and size need no reference, and a target's outputs can be compared with this machine's.
        check = self._checklist.by_name.get(requirement.check)
        reference = next(on_device, self._model.name if name is None or (check and check.target) else None)
        if reference and self._can_be_named(reference):
            values["reference"] = shlex.quote(reference)
        for suite, spec in config.suites.items():
            if isinstance(spec.canary, CanarySpec) and spec.canary.block and requirement.metric in spec.canary.tasks:
                values["canary"] = shlex.quote(suite)

        last = next((entry for entry in reversed(self._entries) if name in entry.tasks), None)
        gated = last.tasks[name or ""] if last else None
        baseline = "" if self._has_baseline else None
        if last and self._can_be_named(last.baseline):
            values["baseline"] = shlex.quote(last.baseline)
            baseline = "" if self._has_baseline else f" --baseline {values['baseline']}"
        if gated and gated.traffic and (gated.log_entry or name not in config.tasks):
            task = f" --task {shlex.quote(name or '')}" if name in config.tasks else ""
            values["gate"] = f"shadow {values['model']} --traffic {shlex.quote(gated.traffic)}{task}{baseline or ''}"
        elif name in config.tasks:
            values["task"] = f"--task {shlex.quote(name or '')}"
        elif gated and gated.work and "data" in gated.work:
            flags = {key.replace("_", "-"): value for key, value in gated.work.items() if value is not None}
            values["task"] = f"--data {shlex.quote(flags.pop('data'))}"
            values["more"] = "".join(f" --{flag} {shlex.quote(str(value))}" for flag, value in flags.items())
        if "task" in values and baseline is not None:
            values["gate"] = f"gate {values['model']} {values['task']}{values.get('more', '')} --split all{baseline}"
        return values

    def _can_be_named(self, name: str) -> bool:
        """Whether a command line can find a model by this name."""
        config = self._project.config
        if name in config.models:
            return config.models[name].source not in config.values
        return Path(name).exists() or (name == self._model.spec.source and "://" not in name)
