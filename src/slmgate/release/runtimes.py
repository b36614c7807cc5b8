"""Runs the doctor as a part of a gate whose two sides use different runtimes."""

import dataclasses
from contextlib import suppress

import msgspec

from slmgate.backends.base import Renders
from slmgate.errors import SlmgateError
from slmgate.files.writing import replacing
from slmgate.gating.evidence import Evidence
from slmgate.records import digest
from slmgate.results.decision import Reason
from slmgate.results.device import Diagnosis
from slmgate.runs.doctor import diagnose
from slmgate.runs.model import Model
from slmgate.runs.project import Project

# Two different models have different templates and tokenizers, and nothing is wrong with that.
_EXPECTED_OF_ANOTHER_MODEL = ("template", "tokenizer", "length", "stop-token", "missing-bos")


def check_runtimes(project: Project, baseline: Model, candidate: Model) -> Evidence:
    """What the doctor finds, if the runtimes differ and both can show their prompts."""
    old, new = baseline.identity, candidate.identity
    # A server of no known kind shows no prompt, and each request to it may cost money.
    can_show = all(isinstance(m.backend, Renders) and m.identity.backend != "openai" for m in (baseline, candidate))
    if not can_show or (old.backend, old.runtime) == (new.backend, new.runtime):
        return Evidence()
    try:
        diagnosis = _diagnosis(project, baseline, candidate)
    except SlmgateError as error:
        message = f"The two sides use different runtimes, and their prompts could not be compared: {error}"
        return Evidence(findings=[Reason(level="note", rule="prompt", message=message)])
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
    return Evidence(findings=findings, figures={"doctor": diagnosis})


def _diagnosis(project: Project, baseline: Model, candidate: Model) -> Diagnosis:
    """It is kept beside the store, so that a gate whose outputs are stored loads no model."""
    # A finding quotes a part of its prompt, so no example is held out.
    tasks = [
        dataclasses.replace(task, examples=[e for e in task.examples if e.split == "dev"][:2]) for task in project.tasks
    ]
    sides = [(model.name, model.identity.sha256) for model in (baseline, candidate)]
    work = [(task.name, baseline.prompting(task).sha256, task.examples) for task in tasks]
    path = project.store.folder / "diagnoses" / f"{digest([sides, work])[:32]}.json"
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(path.read_bytes(), type=Diagnosis)
    diagnosis = diagnose(baseline, candidate, tasks)
    path.parent.mkdir(exist_ok=True)
    with replacing(path) as draft:
        draft.write_bytes(msgspec.json.encode(diagnosis))
    return diagnosis
