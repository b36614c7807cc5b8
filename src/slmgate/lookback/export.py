"""`export`: a stored run as rows that `compare` and the recorded backend read back."""

from pathlib import Path
from typing import Any

import msgspec

from slmgate.config.arguments import verb
from slmgate.config.loading import load_config
from slmgate.episodes.transcripts import steps_of
from slmgate.files.exports import flattened
from slmgate.files.tables import write_table
from slmgate.progress import log
from slmgate.records import Generation, Outcome
from slmgate.scorers.base import Answer
from slmgate.scorers.text import answer_of
from slmgate.store.store import Store

_TEXTS = ("input", "expected", "output", "tool_calls", "repeats", "steps", "reason", "error")


@verb
def export(
    run: str, *, output: str | Path | None = None, show_heldout: bool = False, config: str | Path | None = None
) -> list[dict[str, Any]]:
    """Gives a stored run as rows, one for each example.

    A held-out example keeps its row and scores, so that a comparison stays whole, but its texts are withheld.

    Args:
        run: The run's id.
        output: A file to write the rows to. Its suffix chooses the format.
        show_heldout: Whether the result may quote held-out examples.
        config: The config file, if it is not slmgate.yaml in this folder or above.

    Example:
        >>> run_id = slmgate.run("next").runs[0].id
        >>> len(slmgate.export(run_id, output="run.csv"))
        200
    """
    with Store(load_config(config).store_folder) as store:
        outcomes = store.load_run(run).outcomes
    rows = [_row(outcome, withheld=outcome.example.split == "heldout" and not show_heldout) for outcome in outcomes]
    if withheld := sum("withheld" in row for row in rows):
        log.warning(
            "%d of %d rows are held out, and have scores but no text. --show-heldout adds it.", withheld, len(rows)
        )
    if output is not None:
        write_table(output, rows if Path(output).suffix.lower() == ".jsonl" else map(flattened, rows))
    return rows


def _row(outcome: Outcome, withheld: bool) -> dict[str, Any]:
    example, steps = outcome.example, steps_of(outcome)
    first, *later = outcome.generations[-1:] if steps else outcome.generations
    row = {
        "id": example.id,
        "slices": list(example.slices),
        "input": example.input,
        "expected": example.expected,
        **_answer(first),
        "scores": outcome.scores,
        "split": example.split,
        "reason": outcome.reason,
        "error": outcome.error,
    }
    if steps:
        row["steps"] = msgspec.to_builtins(steps)
    if later:
        row["repeats"] = [_answer(generation) for generation in later]
    if withheld:
        row |= dict.fromkeys(row.keys() & _TEXTS) | {"withheld": True, "error": outcome.error and "it has no score"}
    return row


def _answer(generation: Generation) -> dict[str, Any]:
    rare = {"tool_calls": generation.tool_calls, "thinking": generation.thinking}
    row: dict[str, Any] = {
        "output": None if generation.failed else _output(generation),
        "finish_reason": generation.finish_reason,
        **{key: value for key, value in rare.items() if value},
    }
    answer = answer_of(generation) if generation.logprobs or generation.likelihoods else None
    if isinstance(answer, Answer) and answer.confidence is not None:
        row["output_confidence"] = answer.confidence
    return row


def _output(generation: Generation) -> str:
    """A canary's answer is the likelihood of each continuation, as JSON."""
    found = generation.likelihoods
    return msgspec.json.encode(found).decode() if found and not found.labels else generation.text
