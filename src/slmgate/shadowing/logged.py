"""Production's own answers, as a log holds them, in the place of a baseline model."""

from collections.abc import Sequence
from typing import Any, ClassVar

from slmgate.backends.base import Answers, BackendSettings
from slmgate.config.spec import ModelSpec
from slmgate.data.examples import spelled
from slmgate.ledger.standing import LOGGED as LOGGED
from slmgate.records import Generation, Identity, Request, digest
from slmgate.runs.model import Model
from slmgate.runs.project import Project
from slmgate.settings import Place
from slmgate.shadowing.traffic import Traffic


class _Logged:
    Settings: ClassVar[type[BackendSettings]] = BackendSettings

    def __init__(self, answers: dict[str, Any]) -> None:
        self._answers = answers

    def identity(self) -> Identity:
        sha256 = digest(self._answers)
        return Identity(backend="recorded", pinned="verified", weights_sha256=sha256, answers_by=["example"])

    def generate(self, requests: Sequence[Request]) -> Answers:
        for index, request in enumerate(requests):
            answer = self._answers[request.example]
            if answer is None:
                yield index, Generation.failure("the log holds no answer for it")
            elif request.tools and isinstance(answer, list) and all(isinstance(call, dict) for call in answer):
                yield index, Generation("", tool_calls=answer)
            else:
                yield index, Generation(spelled(answer))

    def close(self) -> None:
        pass


def logged_model(project: Project, traffic: Traffic) -> Model:
    """The model that gives each input its first logged answer."""
    backend = _Logged({example.id: answer for example, answer in zip(traffic.examples, traffic.logged, strict=True)})
    model = Model(LOGGED, ModelSpec(source=LOGGED, backend="recorded"), Place(), project.store, lambda *_: backend)
    model.promoted_as = LOGGED  # In the ledger, a longer log is still the same baseline.
    return model
