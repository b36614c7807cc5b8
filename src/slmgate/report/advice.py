"""What a report's terms mean, and what to do next."""

from collections.abc import Iterable

from slmgate.report import selection, wording
from slmgate.report.shadow_section import shadow_step
from slmgate.results.decision import Decision, Row

TERMS = {
    "critical": "A row that can block the release. The other rows can only warn, unless the policy says otherwise.",
    "tolerance": "The largest drop that the policy accepts (max_drop).",
    "95% interval": "The range of true changes that fit these examples. More examples make it narrower.",
    "underpowered": "The slice has fewer examples than the policy needs for a verdict (min_slice).",
    "small-slice drop": "The slice has few examples, but so many of them got worse that chance is unlikely.",
    "thin evidence": "The score did not fall, but there are too few examples to rule out a drop.",
    "marginal": "The change looks real by itself, but among this many rows it may be chance. It does not block.",
    "McNemar p": "How often two equal models would split this unevenly into worse and better examples.",
    "mixed": "The example's score is the same, but one metric got better and another got worse.",
    "manifest": "The record of every input of a run: weights, runtime, settings, prompt, data and scorers.",
}

_MORE_EXAMPLES = (
    "Add labelled examples to the slices named above. `slmgate plan` says how many are needed. "
    "If you have a log of real inputs, `slmgate shadow` needs far fewer labels."
)
_READ_EXAMPLES = "Read the examples that got worse. If a label is wrong, correct it with `slmgate data relabel`."
_FIX_OR_WAIVE = f"{_READ_EXAMPLES} Otherwise fix the model, or accept the drop with `slmgate waive`."
_NEXT_STEPS = {
    "critical-regression": _FIX_OR_WAIVE,
    "collapse": _FIX_OR_WAIVE,
    "slice-regression": _FIX_OR_WAIVE,
    "pooled-regression": _FIX_OR_WAIVE,
    "regression": "Read the examples that got worse. If such a drop must stop a release, make its slice critical.",
    "underpowered": _MORE_EXAMPLES,
    "unproven": _MORE_EXAMPLES,
    "smoke": "Run `slmgate doctor` on the candidate to check its chat template and tokenizer.",
    "canary": "Check whether the product needs the general skill that this benchmark measures.",
    "floor": "Read the outputs that fail this metric, then fix the model or its prompt.",
    "cut-prompt": "Raise the server's context size, or shorten the prompts.",
    "prompt": "Make the two runtimes build the same prompt. `slmgate doctor` checks that without a full run.",
    "token-limit": "Raise `decoding.max_tokens` if the answers that were cut off are long for a good reason.",
    "overflow": "Raise the model's context size, or shorten the prompts.",
    "uncalibrated-judge": "Label a sheet from `slmgate judge sheet`, then run `slmgate judge calibrate`.",
    "class-collapse": "Check that the training data and the prompt still have the class named above.",
    "same-run": "Name a candidate that differs from the baseline.",
}
_BY_LEVEL = {
    "block": "Fix the cause named above and run the command again, or accept it with `slmgate waive --rule`.",
    "inconclusive": "Supply what the reasons above say is missing, and run the command again.",
    "warn": "Check the warnings above before you ship. `--fail-on warn` makes them stop a release.",
}


def next_step(decision: Decision) -> str | None:
    """What to do about the most serious reason. A pass needs nothing."""
    if step := shadow_step(decision):
        return step
    deciding = [reason for reason in decision.reasons if reason.level == decision.decision and not reason.waiver]
    return next((_NEXT_STEPS[r.rule] for r in deciding if r.rule in _NEXT_STEPS), _BY_LEVEL.get(decision.decision))


def terms_in(rows: Iterable[Row]) -> dict[str, str]:
    """The verdicts of these rows that need explaining."""
    used = set()
    for row in rows:
        used |= {wording.VERDICTS[selection.standing(row)], "marginal" if row.marginal else ""}
    return {term: meaning for term, meaning in TERMS.items() if term in used}
