"""Production's own answers, as a log holds them, in the place of a baseline model."""

from typing import Any

from slmgate.checks.shadow.traffic import Traffic
from slmgate.config.spec import ModelSpec
from slmgate.data.examples import spelled
from slmgate.ledger.fingerprints import LOGGED as LOGGED
from slmgate.records import Example, Generation, digest
from slmgate.runs.model import Model
from slmgate.runs.replay import Replay
from slmgate.runs.workspace import Workspace
from slmgate.settings import Place


def _as_logged(example: Example, answer: Any) -> Generation:
    if answer is None:
        return Generation.failure("the log holds no answer for it")
    if example.extra.get("tools") and isinstance(answer, list) and all(isinstance(call, dict) for call in answer):
        return Generation("", tool_calls=answer)
    return Generation(spelled(answer))


def logged_model(project: Workspace, traffic: Traffic) -> Model:
    """The model that gives each input its first logged answer."""
    logged = list(zip(traffic.examples, traffic.logged, strict=True))
    generations = {example.id: _as_logged(example, answer) for example, answer in logged}
    backend = Replay(generations, digest({example.id: answer for example, answer in logged}))
    model = Model(LOGGED, ModelSpec(source=LOGGED, backend="recorded"), Place(), project.store, lambda *_: backend)
    model.promoted_as = LOGGED  # In the ledger, a longer log is still the same baseline.
    return model
