"""A trace in a few plain sentences: what is wrong, the evidence, and what to do."""

import shlex
from collections.abc import Iterator

from slmgate.checks.trace.inspection import Inspection
from slmgate.checks.trace.mending import can_mend
from slmgate.report import selection
from slmgate.results.trace import Cause, Stage, Trace
from slmgate.wording import count, points

_RUNTIMES = {"llamacpp": "llama-cpp-python", "ollama": "Ollama"}
_ADVICE = {
    "new-tokens": 'Train again with `modules_to_save=["embed_tokens", "lm_head"]` or `trainable_token_indices`.',
    "system": "Send that system prompt with every request.",
    "checkpoint": "Check which checkpoint the export was made from.",
    "base": "Check which base the adapter was trained on. If its config names the wrong one, pass --base.",
    "four-bit-merge": "Load the base in 16 or 32 bits when you merge.",
    "no-projector": "Name the projector with the model's `mmproj`. `slmgate build` writes one.",
    "projector": "Use the projector that `slmgate build` writes from this fine-tune.",
    "tiling": "Set the checkpoint's `processor` to prepare images as the runtime does, to see if that is the cause.",
    "quantization": "`slmgate sweep` finds the smallest build that passes.",
    "cut-prompts": "Raise the server's context size.",
    "context": "Raise the context size.",
    "prompting": "Give both stages the same prompts and decoding settings.",
    "runtime": "Trace the same file in another runtime, to tell the conversion from the runtime.",
    "length": "Compare the server's chat template with the fine-tune's.",
}


def first_bad(trace: Trace) -> Stage | None:
    return next((stage for stage in trace.stages if stage.status == "harm"), None)


def summary(trace: Trace, limit: float) -> str:
    """`limit` is the drop that a sound trace rules out."""
    first, last = trace.stages[0].name, trace.stages[-1].name
    if bad := first_bad(trace):
        start = f"{bad.name} is broken" if len(trace.stages) == 2 else f"The first stage that does harm is {bad.name}"
        return f"{start} ({bad.causes[0].kind}). {bad.causes[0].message}"
    if trace.outcome == "cumulative":
        return f"No single step is shown to do harm, but the steps add up: {last} is worse than {first}."
    if trace.outcome == "sound":
        proved = f"a drop of more than {points(limit)} is ruled out" if limit < 1 else "no drop is shown"
        condition = " It needs training's system prompt." if trace.warnings else ""
        return f"{last} is sound. No fault was found, and {proved} against {first}.{condition}"
    if not trace.stages[-1].runs:
        return f"No fault was found in {last}, but only its answers can clear it."
    if trace.inputs == "built-in":
        return f"No fault was found in {last}, but built-in prompts cannot clear it."
    return f"No fault was found in {last}, but a drop of {points(limit)} is not ruled out."


def evidence(trace: Trace, seen: Inspection) -> Iterator[str]:
    """`seen` is the inspection of the stage that the summary is about."""
    first, stage = trace.stages[0], first_bad(trace) or trace.stages[-1]
    yield from (f"Also ({cause.kind}): {cause.message}" for cause in stage.causes[1:])
    if seen.packaging and seen.weights and len(seen.faults) == len(seen.weights.faults):
        prompts = "prompts, " if "template" in seen.settled else ""
        yield f"Files: the {prompts}special tokens and context agree with {first.name}."
    if (weights := stage.weights) and weights.kept is not None and weights.error is not None:
        groups = ", ".join(f"{one.group} {one.kept:z.1%}" for one in weights.groups)
        kept = f"it kept {weights.kept:z.1%} (±{2 * weights.error:.1%}) of the update ({groups})"
        yield f"Weights: {kept}, in {count(weights.tensors, 'tensor')} that hold {weights.compared:.0%} of it."
    elif weights:
        size = f"{weights.noise:.2%} of their size"
        yield f"Weights: {count(weights.tensors, 'tensor')} differ from those of {first.name} by {size}."
    if stage.runs:
        yield _answers(trace, stage)
        shown = (stage.reasons or trace.reasons) if stage.status != "harm" else ()
        yield from [one.message for one in shown if one.rule not in ("unproven", "needs-labels")][:2]


def _answers(trace: Trace, stage: Stage) -> str:
    is_step = stage.status == "harm"
    rows, same = (stage.rows, stage.agreement) if is_step else (trace.rows, trace.agreement)
    parts = [f"{round(same.n * (1 - same.rate)):,} of {same.n:,} changed"] if same else []
    row = next(filter(selection.leads, rows), None)
    if row and row.baseline is not None and row.candidate is not None:
        parts.append(f"the score on {row.task} went from {row.baseline:.1%} to {row.candidate:.1%}")
    if row and row.lo is not None and row.hi is not None and (row.baseline is not None or row.worse + row.better):
        parts[-1:] = [f"{''.join(parts[-1:])} (95% interval {100 * row.lo:+.1f} to {100 * row.hi:+.1f} points)"]
    backend = stage.kind.partition(",")[0]
    return f"Answers: {', and '.join(parts) or 'none could be compared'}. It ran on {_RUNTIMES.get(backend, backend)}."


def notes_on(trace: Trace) -> Iterator[str]:
    bad = first_bad(trace)
    if bad and bad.runs and not any(reason.level == "block" for reason in bad.reasons) and not trace.changed:
        yield "These examples show no drop from the fault, but others may."
    if trace.outcome == "sound" and trace.inputs == "training":
        yield (
            "These are taken to be training rows. They show that the export answers as the fine-tune does, and not "
            "that either is good on new inputs."
        )
    if trace.outcome == "sound":
        yield "A trace never allows a promotion. `slmgate gate` on a test set does."
    if unchecked := [stage.name for stage in trace.stages if stage.doctor and not stage.doctor.compared]:
        yield f"The prompts could not be compared for {', '.join(unchecked)}."


def next_steps(trace: Trace, causes: list[Cause], target: str | None, labels: int, sheet: str | None) -> Iterator[str]:
    """`target` is a path to suggest for --fix, and `labels` counts the answers that wait for a label."""
    advice = (_ADVICE.get(cause.detail or "") or _ADVICE.get(cause.kind) for cause in [*causes, *trace.warnings])
    yield from dict.fromkeys(filter(None, advice))
    if target and (causes or trace.warnings) and all(map(can_mend, causes)):
        yield f"Run this again with `--fix {shlex.quote(target)}` to write a mended copy and to trace that."
    if trace.outcome == "cumulative":
        yield "Leave out one lossy step, or give it more bits."
    if trace.outcome != "inconclusive" or not trace.stages[-1].runs:
        return
    if trace.inputs == "built-in":
        yield "Run this again with --data and your training file or some real inputs. They need no labels."
    elif labels and sheet:
        yield f"In {sheet}, write A, B, both or neither under `right` for {count(labels, 'row')}, and run this again."
    elif labels:
        yield "Run this again with `--sheet sheet.csv`, to mark which answer is right where the two differ."
    else:
        yield "Give it more examples, with a longer file or a higher --limit. A build with more bits needs fewer."
