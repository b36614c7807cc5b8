"""The list of runs, and one run with its examples."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from slmgate.config.policy import Policy
from slmgate.config.spec import TaskSpec
from slmgate.errors import SlmgateError
from slmgate.records import OVERALL, SCORE, Dataset, Generation, Message, Outcome, Run, as_text
from slmgate.report import wording
from slmgate.report.listings import distinctions
from slmgate.runs.episodes.transcripts import steps_of, transcript
from slmgate.runs.prompts import build_requests
from slmgate.runs.tasks import Task
from slmgate.settings import Place
from slmgate.store import excerpts
from slmgate.store.excerpts import Excerpt
from slmgate.viewer import corrections
from slmgate.viewer.catalog import folded, shown
from slmgate.viewer.rendering import render
from slmgate.viewer.visit import Page, Paged, Site, Visit

_RUNS_PER_PAGE = 50
_LONGEST_NAME = 80
_EXAMPLES_PER_PAGE = 25
_SLOW_TO_SEARCH = 20_000
_MOST_IN_A_FILE = 2000
_LONGEST_IN_A_FILE = 4000
_LONGEST_IN_A_LIST = 20_000

GRADES: dict[str, Callable[[float | None], bool]] = {
    "not right": lambda score: score is None or score < 1,
    "wrong": lambda score: score is not None and score <= 0,
    "partly right": lambda score: score is not None and 0 < score < 1,
    "right": lambda score: score is not None and score >= 1,
    "unscored": lambda score: score is None,
}


class OutcomeCard(NamedTuple):
    """An outcome with its prompt. `preamble` holds the system message and the few-shot examples.

    `read_as` is what the scorer took from a wrong output, where that is not the output itself.
    """

    outcome: Outcome
    grade: str
    preamble: list[Message]
    turns: list[Message]
    outputs: list[str]
    expected: Any
    read_as: Any


def run_list(visit: Visit) -> Page:
    """Newest first. Runs that are picked stay picked from page to page."""
    if not visit.has_store or not visit.catalog.runs:
        return Page("empty.html", {})
    catalog = visit.catalog
    every, words = list(catalog.runs.values())[::-1], folded(visit["search"]).split()
    found = [
        run
        for run in every
        if visit["task"] in ("", run.task)
        and all(word in folded(f"{run.id} {run.model} {run.task} {run.dataset}") for word in words)
    ]
    paged, picked = Paged(found, visit, _RUNS_PER_PAGE), visit.every("run")
    listed = [*(run for run in every if run.id in picked and run not in paged.items), *paged.items]
    kinds = {(run.model, run.task) for run in listed}
    alike = [run for run in every if (run.model, run.task) in kinds]
    differs_in = dict(zip((run.id for run in alike), distinctions(alike), strict=True))
    names = wording.told_apart((run.model for run in every), _LONGEST_NAME)
    rows = [(run, names[run.model], differs_in[run.id], catalog.figures(run).slices[OVERALL]) for run in listed]
    return Page("runs.html", {"rows": rows, "paged": paged, "tasks": sorted({run.task for run in every})})


def one_run(visit: Visit) -> Page:
    run = visit.catalog.run(visit["id"])
    paged = Paged(matching(visit, run), visit, _EXAMPLES_PER_PAGE)
    if paged.total > _SLOW_TO_SEARCH and not visit["search"]:
        visit.cleanup.callback(visit.catalog.prepare_search, run)
    dataset = corrections.dataset_of(visit, run)
    values = {"paged": paged, "dataset": dataset, "corrections": corrections.of_dataset(visit, dataset)}
    longest = 10**9 if visit["example"] else _LONGEST_IN_A_LIST
    return Page("run.html", _run_values(visit, run, paged.items, longest) | values)


def run_html(run_id: str, *, config: Path | None = None) -> str:
    """A stored run as one HTML file. Where it has too many examples for that, those with the lowest scores are kept."""
    visit = Visit(Site(config), [])
    with visit.cleanup:
        run = visit.catalog.run(run_id)
        every = sorted(matching(visit, run), key=lambda entry: -1 if entry.score is None else entry.score)
        values = _run_values(visit, run, every[:_MOST_IN_A_FILE], _LONGEST_IN_A_FILE)
        return render(Page("run.html", values | {"left_out": len(every[_MOST_IN_A_FILE:])}), visit, live=False)


def matching(visit: Visit, run: Run) -> list[Excerpt]:
    """The run's examples that pass the visit's filters. No search can probe held-out ones. An exact id comes first."""
    found = shown(visit.catalog.entries(run))
    if example := visit["example"]:
        found = [entry for entry in found if entry.id == example]
    if (name := visit["slice"]) not in ("", OVERALL):
        found = [entry for entry in found if name in entry.slices]
    if failure := visit["failure"]:
        found = [entry for entry in found if entry.failure == failure]
    if has_grade := GRADES.get(visit["grade"]):
        found = [entry for entry in found if has_grade(entry.score)]
    for word in folded(visit["search"]).split():
        texts = visit.catalog.texts(run)
        found = [entry for entry in found if word in texts[entry.position]]
    wanted = folded(visit["search"].strip())
    return sorted(found, key=lambda entry: folded(entry.id) != wanted) if wanted else found


def grade_of(score: float | None) -> str:
    return next(name for name, holds in reversed(GRADES.items()) if holds(score))


def outputs_of(outcome: Outcome) -> list[str]:
    """One text for each repeat. An episode has one in all: its transcript, with what each call returned."""
    steps = steps_of(outcome)
    return [transcript(steps)] if steps else list(map(_output, outcome.generations))


def _output(generation: Generation) -> str:
    calls = as_text(generation.tool_calls) if generation.tool_calls else ""
    return "\n".join(filter(None, [generation.text, calls])) or ("(no answer)" if generation.failed else "(empty)")


def _run_values(visit: Visit, run: Run, entries: Sequence[Excerpt], longest: int) -> dict[str, Any]:
    outcomes = excerpts.outcomes_at(visit.catalog.store, run, [entry.position for entry in entries])
    cards = [_card(run, outcome, prompt) for outcome, prompt in zip(outcomes, _prompts(run, outcomes), strict=True)]
    return {"run": run, "figures": visit.catalog.figures(run), "cards": cards, "grades": GRADES, "longest": longest}


def _card(run: Run, outcome: Outcome, messages: list[Message]) -> OutcomeCard:
    assert run.manifest is not None
    shared = int(bool(messages) and messages[0].get("role") == "system") + len(run.manifest.prompting.fewshot)
    shared = min(shared, max(len(messages) - 1, 0))
    example, grade, outputs = outcome.example, grade_of(outcome.scores.get(SCORE)), outputs_of(outcome)
    golds = (example.expected, *map(example.extra.get, ("check", "expected_state", "calls")))
    expected = next((gold for gold in golds if gold is not None), "")
    adds_nothing = grade == "right" or steps_of(outcome) or as_text(outcome.extracted) in outputs
    read_as = None if adds_nothing else outcome.extracted
    return OutcomeCard(outcome, grade, messages[:shared], messages[shared:], outputs, expected, read_as)


def _prompts(run: Run, outcomes: list[Outcome]) -> list[list[Message]]:
    """The messages that were sent, built again from the run's manifest. The config plays no part."""
    assert run.manifest is not None
    examples, prompting = [outcome.example for outcome in outcomes], run.manifest.prompting
    dataset = Dataset(run.dataset, None, "", examples)
    task = Task(run.task, TaskSpec(data=run.task), Place(), dataset, examples, "all", None, None, Policy())
    try:
        return [request.messages for request in build_requests(prompting, task, examples) if not request.repeat]
    except SlmgateError:  # Some runs, such as a canary's, were not prompted from their examples.
        return [e.input if isinstance(e.input, list) else [{"role": "input", "content": e.input}] for e in examples]
