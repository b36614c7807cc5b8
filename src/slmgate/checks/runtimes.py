"""Runs the doctor as a part of a gate whose two sides use different runtimes."""

from contextlib import closing
from functools import cached_property

from slmgate.backends.base import Renders
from slmgate.errors import SlmgateError
from slmgate.gating.evidence import Evidence
from slmgate.records import Request
from slmgate.results.decision import Reason
from slmgate.runs.doctor import Prompts, compare_prompts, kept_prompts, probe_requests
from slmgate.runs.model import Model
from slmgate.runs.workspace import Workspace

# Two different models have different templates and tokenizers, and nothing is wrong with that.
_EXPECTED_OF_ANOTHER_MODEL = ("template", "tokenizer", "length", "stop-token", "missing-bos")


class RuntimeDoctor:
    """It applies if the runtimes differ and both can show their prompts."""

    def __init__(self, project: Workspace, baseline: Model, candidate: Model) -> None:
        self._project, self._models = project, (baseline, candidate)
        self._prompts: dict[Model, Prompts] = {}
        self._failure: SlmgateError | None = None

    def look_at(self, model: Model) -> None:
        """Renders the model's prompts. Called just before its tasks run, this costs no load of its own."""
        if self._applies and model not in self._prompts and not self._failure:
            try:
                self._prompts[model] = kept_prompts(self._project, model, self._probes)
            except SlmgateError as error:
                self._failure = error

    def evidence(self) -> Evidence:
        """What the doctor finds."""
        if not self._applies:
            return Evidence()
        for model in self._models:
            with closing(model):
                self.look_at(model)
        if self._failure:
            message = f"The two sides use different runtimes, and their prompts could not be compared: {self._failure}"
            return Evidence(facts=[Reason(level="note", rule="prompt", message=message)])
        diagnosis = compare_prompts(self._probes, *(self._prompts[model] for model in self._models))
        old, new = (model.identity for model in self._models)
        same_model = bool(old.weights_sha256) and old.weights_sha256 == new.weights_sha256
        same_model |= bool(old.chat_template) and old.chat_template == new.chat_template
        findings = [
            Reason(
                level="warn" if same_model or finding.kind not in _EXPECTED_OF_ANOTHER_MODEL else "note",
                rule="prompt",
                message=f"The two sides use different runtimes. {finding.message}",
            )
            for finding in diagnosis.findings
        ]
        return Evidence(facts=[*findings, diagnosis])

    @cached_property
    def _applies(self) -> bool:
        old, new = (model.identity for model in self._models)
        # A server of no known kind shows no prompt, and each request to it may cost money.
        can_show = all(isinstance(m.backend, Renders) and m.identity.backend != "openai" for m in self._models)
        return can_show and (old.backend, old.runtime) != (new.backend, new.runtime)

    @cached_property
    def _probes(self) -> list[Request]:
        return probe_requests(self._models[0], self._project.tasks)
