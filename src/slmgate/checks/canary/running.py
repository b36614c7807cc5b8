"""Runs the canary's benchmarks on both models, and pairs them like any other task."""

from collections.abc import Sequence
from contextlib import closing
from itertools import chain, islice

from msgspec.structs import replace

from slmgate.backends.embedded.backend import PLAIN_TEMPLATE
from slmgate.backends.likelihoods import gives_likelihoods
from slmgate.checks.canary.benchmarks import Benchmark, Order, Pin
from slmgate.checks.canary.client import HarnessClient
from slmgate.config.loading import policy_for
from slmgate.config.policy import Policy
from slmgate.config.spec import CanarySpec
from slmgate.errors import ConfigError, UsageError
from slmgate.gating.comparison import Comparison
from slmgate.gating.evidence import Evidence
from slmgate.records import Example, Generation, Outcome, Run
from slmgate.runs.model import Model, generation_keys
from slmgate.runs.running import now
from slmgate.runs.stored_model import StoredModel
from slmgate.runs.workspace import Workspace


class Benchmarks:
    """The constructor finds stored runs and rejects unsupported work, before any inference."""

    def __init__(self, project: Workspace, baseline: Model, candidate: Model, spec: CanarySpec | Sequence[str]) -> None:
        self._project, self._baseline, self._candidate, self._spec = project, baseline, candidate, as_spec(spec)
        self.policy = _policy(policy_for(project.config), self._spec)
        self._harness = HarnessClient(self._order(), project.store.folder / "canary")
        self._runs = self._all_stored()
        for model in () if self._runs else (baseline, candidate):
            for benchmark in self._harness.benchmarks(_chats(model)):
                self._check(model, benchmark)

    def run(self) -> Evidence:
        """A comparison for each benchmark, and the canary's settings."""
        with closing(self._harness):
            olds, news = self._runs or [self._run_all(model) for model in (self._baseline, self._candidate)]
        sides = zip(olds, news, strict=True)
        whole = self._project.options.get("limit") is None
        return Evidence([Comparison(old, new, self.policy, "canary", whole=whole) for old, new in sides], [self._spec])

    def _order(self) -> Order:
        spec, project = self._spec, self._project
        folder = spec.task_folder and project.config.place.path(spec.task_folder)
        if folder and not folder.is_dir():
            raise ConfigError(f"The canary's task folder {folder} does not exist.")
        return Order(
            names=tuple(dict.fromkeys(spec.tasks)),
            limit=project.options.get("limit") or spec.limit or (project.suite.limit if project.suite else None),
            fewshot=spec.fewshot,
            metric=spec.metric,
            folder=str(folder) if folder else None,
            root=str(project.config.root),
        )

    def _all_stored(self) -> list[list[Run]] | None:
        """Reuses both sides' runs or neither, so that the two always have the same items."""
        sides = []
        for model in (self._baseline, self._candidate):
            pins = self._harness.known_pins(_chats(model)) or []
            runs = [run for pin in pins if (run := self._stored(model, pin))]
            if not pins or len(runs) < len(pins):
                return None
            sides.append(runs)
        return sides

    def _stored(self, model: Model, pin: Pin) -> Run | None:
        store = self._project.store
        if (run_id := store.find_run(pin.manifest(model.identity).run_id)) is None:
            return None
        run = replace(store.load_run(run_id), model=model.name, task=self._task_name(pin))
        return run if all(outcome.scores for outcome in run.outcomes) else None

    def _task_name(self, pin: Pin) -> str:
        """A user's task may have the same name as a benchmark."""
        taken = {*self._project.config.tasks, *(self._project.suite.tasks if self._project.suite else ())}
        return f"canary:{pin.name}" if pin.name in taken else pin.name

    def _check(self, model: Model, benchmark: Benchmark) -> None:
        keys = generation_keys(model.identity, [r for r in chain(*benchmark.requests) if r.kind == "likelihood"])
        if len(self._project.store.generations(keys)) == len(set(keys)) or gives_likelihoods(_backend(model)):
            return
        needs = f"The canary {benchmark.pin.name} needs log-likelihoods, and {model.name}"
        if isinstance(model, StoredModel):
            raise UsageError(f"{needs} has none stored, and its weights are not available. Pack its canary runs too.")
        raise UsageError(
            f"{needs}'s backend, {model.identity.backend}, does not report them. Use its GGUF or checkpoint instead, "
            "or a task that generates its answers, such as gsm8k."
        )

    def _run_all(self, model: Model) -> list[Run]:
        with closing(model):
            return [self._run_one(model, benchmark) for benchmark in self._harness.benchmarks(_chats(model))]

    def _run_one(self, model: Model, benchmark: Benchmark) -> Run:
        pin, answers = benchmark.pin, iter(model.generate(list(chain(*benchmark.requests))))
        generations = [list(islice(answers, len(requests))) for requests in benchmark.requests]
        scores = self._harness.scores(pin.name, _chats(model), generations)
        manifest = pin.manifest(model.identity)
        run = Run(
            id=manifest.run_id,
            model=model.name,
            task=self._task_name(pin),
            outcomes=list(map(_outcome, benchmark.examples, generations, scores)),
            manifest=manifest,
            dataset=pin.name,
            time=now(),
        )
        self._project.store.save_run(run)
        return run


def as_spec(written: CanarySpec | Sequence[str] | None) -> CanarySpec:
    return written if isinstance(written, CanarySpec) else CanarySpec(tasks=tuple(written)) if written else CanarySpec()


def _policy(gate: Policy, spec: CanarySpec) -> Policy:
    """The gate's statistical settings, without those for the user's own metrics and slices."""
    return Policy(
        max_drop=gate.max_drop if spec.max_drop is None else spec.max_drop,
        min_slice=gate.min_slice,
        max_false_block=gate.max_false_block,
        method=gate.method,
        seed=gate.seed,
    )


def _chats(model: Model) -> bool:
    return model.identity.chat_template != PLAIN_TEMPLATE


def _backend(model: Model) -> object:
    return model.live and model.live.backend


def _outcome(example: Example, generations: list[Generation], scores: dict[str, float]) -> Outcome:
    if failed := next((generation for generation in generations if generation.failed), None):
        return Outcome(example, generations, error=failed.error or "no answer")
    return Outcome(example, generations, scores, error=None if scores else "the harness gave it no score")
