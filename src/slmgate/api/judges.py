"""Calibrates a judge against people's labels, and writes the sheet for them to label."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Unpack

from msgspec.structs import replace

from slmgate.api.verdicts import Verdicts
from slmgate.config.arguments import verb
from slmgate.config.loading import load_config
from slmgate.data.selection import draw
from slmgate.data.sheets import Sheet, labelled_rows, write_sheet
from slmgate.errors import BackendError, UsageError
from slmgate.files.digests import file_sha256
from slmgate.gating.pairwise import ask_both_orders
from slmgate.progress import log
from slmgate.records import Example, as_text, digest
from slmgate.results.judging import Calibration, JudgeSample
from slmgate.runs.model import Model
from slmgate.runs.options import ModelLike, RunOptions
from slmgate.runs.prompts import prompted
from slmgate.runs.tasks import Task
from slmgate.runs.workspace import Workspace
from slmgate.scorers.base import Answer, Context
from slmgate.scorers.judge import archive
from slmgate.scorers.judge.agreement import UNREADABLE, Judged, measure, refusal
from slmgate.scorers.judge.scorer import Judge, JudgeSettings, NoReply, Verdict, judged_text
from slmgate.scorers.loading import load_scorer, type_of
from slmgate.scorers.text import answer_of, input_text
from slmgate.settings import suggest


@verb
def judge_calibrate(file: str | Path, judge: str | None = None, **options: Unpack[RunOptions]) -> Calibration:
    """Measures how well a judge agrees with people's labels.

    Args:
        file: Rows with a person's label, and with either a judge's verdict or the outputs to judge.
        judge: A model to run as the judge. Its calibration is then kept for later gates.
        options: What to run, and how. See `RunOptions`.

    Example:
        >>> slmgate.judge_calibrate("verdicts.jsonl").agreement
        0.75
    """
    path = Path(file)
    rows = labelled_rows(path, load_config(options.get("config")).root, "human")
    labels = Verdicts(path, rows or Sheet(path).rows)
    if judge is None:
        return replace(measure(*labels.recorded()), unlabelled=labels.unlabelled)
    with Workspace(options) as project:
        scorer = _configured(project, judge) or _on_trial(project, judge, labels)
        model = project.model(scorer.settings.model)
        pinned = archive.pin(scorer, model.identity)
        calibration = replace(
            measure(_judged(scorer, model, labels), scorer.settings.mode),
            unlabelled=labels.unlabelled,
            judge=scorer.settings.name or model.name,
            key=archive.key_of(pinned),
            pinned=pinned,
            labels_sha256=file_sha256(labels.path),
        )
        saved = archive.save(project.config.root, calibration)
    return replace(calibration, file=str(saved), refusal=refusal(calibration, scorer.settings))


@verb
def judge_sheet(
    *models: ModelLike, output: str | Path, pairwise: bool = False, **options: Unpack[RunOptions]
) -> JudgeSample:
    """Writes the models' answers for people to label, in a seeded order, without their models or scores.

    Args:
        models: The models whose answers to write.
        output: The sheet to write.
        pairwise: Whether each row holds the answers of two models, to choose between.
        options: What to run, and how. See `RunOptions`.

    Example:
        >>> slmgate.judge_sheet("prod", "next", output="to-label.csv").file
        'to-label.csv'
    """
    path = Path(output)
    if path.exists():
        raise UsageError(f"{path} exists, and may hold people's labels. Name another file.")
    if path.suffix.lower() not in (".csv", ".jsonl"):
        raise UsageError(f"{path}: the name must end in .csv or .jsonl.")
    with Workspace(options) as project:
        tasks = [task for task in project.tasks if not task.spec.smoke] or project.tasks
        if len(tasks) > 1:
            raise UsageError(f"A sheet is for one task. Name it with --task: {', '.join(t.name for t in tasks)}.")
        [task] = tasks
        judges = [judge for name, judge in _judges(project) if name == task.name]
        pairwise = pairwise or (bool(judges) and all(judge.pairwise for judge in judges))
        if pairwise and len(models) != 2:
            raise UsageError(f"A pairwise sheet needs two models, not {len(models)}.")
        opened = [project.model(model) for model in models]
        examples = map(prompted(task) or (lambda example: example), task.examples)
        answers = zip(examples, *(_answers(model, task) for model in opened), strict=True)
        rows = {row["id"]: row for example, *texts in answers for row in _rows(example, judges, texts, pairwise)}
    if not rows:
        raise UsageError(f"There is nothing to label: the answers are {'the same or ' * pairwise}empty.")
    write_sheet(path, [rows[name] for name in sorted(rows)], project.config.root, "human")
    return JudgeSample(file=str(path), mode="pairwise" if pairwise else "rubric", n=len(rows))


def _judges(project: Workspace) -> Iterator[tuple[str, Judge]]:
    """Each judge in the config, with its task. No dataset is read for this."""
    for name, task in project.config.tasks.items():
        for index, spec in enumerate(task.scorers):
            if type_of(spec) == "judge" and project.options.get("task") in (None, name):
                judge = load_scorer(spec, Context(project.config.place / "tasks" / name / "scorers" / index))
                assert isinstance(judge, Judge)
                yield name, judge


def _configured(project: Workspace, name: str) -> Judge | None:
    """The judge that has this name, or whose task or model has it."""
    judges = list(_judges(project))
    found = [pair for pair in judges if pair[1].settings.name == name]
    found = found or [(task, judge) for task, judge in judges if name in (task, judge.settings.model)]
    if len({digest([judge.instrument(), judge.settings.model]) for _, judge in found}) > 1:
        listed = ", ".join(f"{judge.settings.name or 'the judge'} of {task}" for task, judge in found)
        raise UsageError(f"{name!r} matches several judges: {listed}. Give the `name` of one, or add --task.")
    return found[0][1] if found else None


def _on_trial(project: Workspace, model: str, labels: Verdicts) -> Judge:
    """A model that no task uses as a judge yet, with the default rubric."""
    if model not in project.config.models and not (Path(model).exists() or "/" in model):
        known = [judge.settings.name or task for task, judge in _judges(project)]
        raise UsageError(f"Unknown judge {model!r}. {suggest(model, [*known, *project.config.models])}")
    if project.options.get("task"):
        raise UsageError(f"The task {project.options.get('task')!r} has no judge {model!r}.")
    log.info("No task has this judge, so it gets the default rubric.")
    return Judge(JudgeSettings(type="judge", model=model, mode="pairwise" if labels.paired else "rubric"), Context())


def _judged(judge: Judge, model: Model, labels: Verdicts) -> list[Judged]:
    rows = labels.to_judge(judge.settings.mode, judge.rubric.extra_keys)
    verdicts: Sequence[tuple[Verdict, ...]]
    if judge.pairwise:
        verdicts = ask_both_orders(judge, model, [(example, first, second) for example, (first, second), _ in rows])
    else:
        replies = model.generate([judge.request(example, answers) for example, answers, _ in rows])
        verdicts = [(judge.verdict(reply),) for reply in replies]
    if failures := [verdict for both in verdicts for verdict in both if isinstance(verdict, NoReply)]:
        raise BackendError(f"Not calibrated: {len(failures)} requests got no reply. The first: {failures[0].error}")
    items = []
    for (_, answers, human), both in zip(rows, verdicts, strict=True):
        verdict, *swapped = (one if isinstance(one, str) else UNREADABLE for one in both)
        items.append(Judged(human, verdict, next(iter(swapped), None), tuple(map(len, answers))))
    return items


def _answers(model: Model, task: Task) -> list[str]:
    """The first repeat's answer to each example; "" where the model gave none."""
    generations = model.generate([request for request in model.requests(task, task.examples) if not request.repeat])
    model.close()
    if failed := [generation for generation in generations if generation.failed]:
        log.warning(
            "%s has no output for %d examples, which are left out: %s", model.name, len(failed), failed[0].error
        )
    return [judged_text(answer) if isinstance(answer, Answer) else "" for answer in map(answer_of, generations)]


def _rows(example: Example, judges: list[Judge], texts: list[str], pairwise: bool) -> Iterator[dict[str, Any]]:
    """An id is the hash of the row's content, so neither the id nor the order reveals the model."""
    asked = {"input": input_text(example), "expected": "" if example.expected is None else as_text(example.expected)}
    keys = sorted({key for judge in judges for key in judge.rubric.extra_keys})
    asked |= {key: as_text(example.extra.get(key, "")) for key in keys}
    if rubrics := dict.fromkeys(judge.rubric.text for judge in judges):
        asked["judge_rubric"] = "\n\n".join(rubrics)
    distinct = sorted(set(filter(None, texts)), key=lambda text: draw(example.id, text))
    if pairwise:
        shown = [{"output_a": distinct[0], "output_b": distinct[1]}] if len(distinct) == 2 else []
    else:
        shown = [{"output": text} for text in distinct]
    for outputs in shown:
        yield {"id": f"row-{digest([asked, outputs])[:12]}", **asked, **outputs, "human": ""}
