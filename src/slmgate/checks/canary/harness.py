"""Runs the harness in a separate process, to isolate its imports, seeds, output and environment."""

import json
import math
import os
import random
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lm_eval
import numpy as np
from lm_eval.tasks import TaskManager

from slmgate.checks.canary.benchmarks import Benchmark, Order, Pin, files_sha256
from slmgate.checks.canary.questions import HarnessModel, chat_as_text, requests_for
from slmgate.errors import BackendError, ConfigError, UsageError
from slmgate.hashing import hashed_request
from slmgate.records import SCORE, Example, Generation, Prompting, Request, Selection, digest
from slmgate.settings import suggest

# The harness's default seeds, so that its own CLI picks the same few-shot examples.
_PYTHON_SEED, _OTHER_SEED = 0, 1234
_PERPLEXITY = "byte_perplexity"
_WHERE_DATA_IS = ("dataset_path", "dataset_kwargs", "metadata")
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


class Harness:
    def __init__(self, order: Order) -> None:
        os.chdir(order.root)
        self._order = order
        manager = self._manager()
        self._tasks = {name: self._load(manager, name) for name in order.names}

    def data_patterns(self) -> list[str] | None:
        """The local files that the items may come from, or None if a task's own code fetches them."""
        configs = [task.config for tasks in self._tasks.values() for task in tasks.values()]
        if any(config.custom_dataset for config in configs):
            return None
        return sorted({text for c in configs for text in _texts([c.dataset_path, c.dataset_kwargs])})

    def benchmarks(self, chat: bool) -> list[Benchmark]:
        return [self._benchmark(name, chat) for name in self._tasks]

    def scores(self, name: str, chat: bool, generations: list[list[Generation]]) -> list[dict[str, float]]:
        """The harness's scores for each example, given the answers to its requests."""
        replay, items = HarnessModel(), list(self._items(name, chat))
        for (_, instances), answers in zip(items, generations, strict=True):
            replay.learn(instances, answers)
        marks: dict[tuple[str, int], dict[str, float]] = defaultdict(dict)
        for task_name, task in self._tasks[name].items():
            _seed(task)
            results = lm_eval.evaluate(
                replay, {"tasks": {task_name: task}}, limit=self._order.limit, bootstrap_iters=0, **_style(chat)
            )
            metrics = _metrics(task)
            for sample in results["samples"][task_name]:
                found = {new: _value(old, sample[old]) for (old, by), new in metrics.items() if _has(sample, old, by)}
                marks[task_name, sample["doc_id"]] |= {new: value for new, value in found.items() if value == value}
        return [self._with_score(marks[task.task_name, instances[0].doc_id], task) for task, instances in items]

    def _manager(self) -> Any:
        """Indexing the harness's thousands of task files is slow.

        It is skipped if the folder has every requested task.
        """
        if self._order.folder:
            own = TaskManager(include_path=self._order.folder, include_defaults=False)
            if set(self._order.names) <= set(own.all_subtasks):
                return own
        return TaskManager(include_path=self._order.folder)

    def _load(self, manager: Any, name: str) -> dict[str, Any]:
        if name not in manager.all_tasks:
            raise ConfigError(f"lm-evaluation-harness has no task {name!r}. {suggest(name, manager.all_tasks)}")
        _seed()
        try:
            tasks: dict[str, Any] = manager.load([name])["tasks"]
        except Exception as error:
            kind = BackendError if isinstance(error, ConnectionError) else ConfigError
            raise kind(f"lm-evaluation-harness cannot load {name}: {type(error).__name__}: {error}") from None
        for task in tasks.values():
            self._check(task)
            own = task.get_config("num_fewshot")
            # As in the harness, a task that asks for no shots gets none.
            task.set_config("num_fewshot", own or 0 if own == 0 or self._order.fewshot is None else self._order.fewshot)
        return tasks

    def _check(self, task: Any) -> None:
        name, metrics, asked = task.task_name, _metrics(task).values(), self._order.metric
        if getattr(task, "UNSAFE_CODE", False) or getattr(task, "MULTIMODAL", False):
            raise UsageError(f"{name} runs the model's code, or needs images or sound. The canary supports neither.")
        if not metrics:
            raise UsageError(f"{name} has no metric that is a mean over its items, so it cannot be paired.")
        if asked and asked not in metrics:
            raise ConfigError(f"{name} has no metric {asked!r} that can be paired. {suggest(asked, metrics)}")

    def _main(self, task: Any) -> str:
        return self._order.metric or next(iter(_metrics(task).values()))

    def _with_score(self, marks: dict[str, float], task: Any) -> dict[str, float]:
        main = self._main(task)
        return {SCORE: marks.pop(main), **marks} if main in marks else {}

    def _items(self, name: str, chat: bool) -> Iterator[tuple[Any, list[Any]]]:
        """Each item's task, and the harness's requests for it."""
        for task in self._tasks[name].values():
            _seed(task)
            task.build_all_requests(
                limit=self._order.limit, chat_template=chat_as_text if chat else None, **_style(chat)
            )
            by_item = defaultdict(list)
            for instance in task.instances:
                by_item[instance.doc_id].append(instance)
            yield from ((task, instances) for instances in by_item.values())

    def _benchmark(self, name: str, chat: bool) -> Benchmark:
        tasks = self._tasks[name]
        examples, requests = [], []
        for task, instances in self._items(name, chat):
            examples.append(_example(task, instances[0], sliced=len(tasks) > 1))
            requests.append(requests_for(instances, name, examples[-1].id))
        code = sorted(Path(self._order.folder).rglob("*.py")) if self._order.folder else []
        scorer = {
            "type": "lm-eval",
            "version": lm_eval.__version__,
            "score": sorted({self._main(task) for task in tasks.values()}),
            "config_sha256": digest([_config(task) for task in tasks.values()]),
            "code_sha256": files_sha256(code) if code else None,
        }
        shots = max(task.config.num_fewshot for task in tasks.values())
        pin = Pin(
            name=name,
            prompting=Prompting(prompt=f"lm-eval, {shots}-shot, {'chat' if chat else 'plain'}: {_sha256(requests)}"),
            dataset_sha256=digest(examples),
            selection=Selection("all", self._order.limit, len(examples), digest([example.id for example in examples])),
            scorer=scorer,
        )
        return Benchmark(pin, examples, requests)


def _seed(task: Any = None) -> None:
    random.seed(_PYTHON_SEED)
    np.random.seed(_OTHER_SEED)
    if task is not None:
        task.set_fewshot_seed(_OTHER_SEED)


def _style(chat: bool) -> dict[str, bool]:
    return {"apply_chat_template": chat, "fewshot_as_multiturn": chat}


def _metrics(task: Any) -> dict[tuple[str, str], str]:
    """slmgate's name for each metric and filter where higher is better and the aggregate is a mean over the items."""
    better = task.higher_is_better()
    means = [name for name, f in task.aggregation().items() if getattr(f, "__name__", "") in ("mean", "nanmean")]
    names = {name: name for name in means if better.get(name) is not False}
    names |= {_PERPLEXITY: "byte_likelihood"} if _PERPLEXITY in better else {}
    filters = [entry["name"] for entry in task.config.filter_list or [{"name": "none"}]]
    return {(old, by): new if by == "none" else f"{new},{by}" for by in filters for old, new in names.items()}


def _has(sample: dict[str, Any], metric: str, filter_name: str) -> bool:
    return sample["filter"] == filter_name and metric in sample["metrics"]


def _value(metric: str, logged: Any) -> float:
    """Perplexity has no upper bound, so its inverse is used."""
    return math.exp(logged[0] / max(logged[1], 1)) if metric == _PERPLEXITY else float(logged)


def _example(task: Any, instance: Any, sliced: bool) -> Example:
    doc = instance.doc
    written = json.dumps(doc, ensure_ascii=False, sort_keys=True, default=str)
    question, target = task.doc_to_text(doc), task.doc_to_target(doc)
    if isinstance(target, int) and task.config.doc_to_choice:
        target = dict(enumerate(task.doc_to_choice(doc))).get(target, target)
    return Example(
        id=f"{task.task_name}/{instance.doc_id}",
        input=question if isinstance(question, str) and question else written,
        expected=json.loads(json.dumps(target, default=str)),
        slices=(f"task:{task.task_name}",) if sliced else (),
        extra={"doc_sha256": digest(written)},
    )


def _config(task: Any) -> str:
    """The task's settings and the source of its functions. Data paths are left out, because the items are hashed."""
    settings = {key: value for key, value in task.dump_config().items() if key not in _WHERE_DATA_IS}
    return _ADDRESS.sub("", json.dumps([settings, str(task.VERSION)], default=_named))


def _named(value: Any) -> str:
    """A function's module is named after its path, so only its own name is taken."""
    return str(getattr(value, "__qualname__", value))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _texts(part)


def _sha256(requests: list[list[Request]]) -> str:
    return digest([[hashed_request(r) | {"task": r.task, "example": r.example} for r in own] for own in requests])
