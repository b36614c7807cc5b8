"""The rules about what a server did with the requests."""

from collections.abc import Iterator

from slmgate.backends.cut_prompts import describe_cuts
from slmgate.gating.pairs import Pair
from slmgate.gating.rules.registry import pair_rule, task_reason
from slmgate.gating.rules.tasks import MOSTLY
from slmgate.gating.wording import some
from slmgate.records import OVERALL, Generation
from slmgate.results.decision import Reason

_WITHOUT = {
    "temperature": "ran at its server's own temperature, so its answers may vary from run to run",
    "strict": "ran without `strict`, so its server may not have held it to the schema",
}


def _generations(pair: Pair) -> Iterator[tuple[str, list[Generation]]]:
    for name, run in (("baseline", pair.baseline), ("candidate", pair.candidate)):
        yield name, [generation for outcome in run.outcomes for generation in outcome.generations]


@pair_rule("task")
def _cut_prompts(pair: Pair) -> Iterator[Reason]:
    for name, generations in _generations(pair):
        if not (cuts := describe_cuts(generations)):
            continue
        message = f"the {name}'s server {cuts}."
        if name == "baseline":
            message += " The baseline's score may therefore be too low to compare with."
        yield task_reason(pair, "inconclusive" if name == "baseline" else "warn", "cut-prompt", message)


@pair_rule("task")
def _withheld_answers(pair: Pair) -> Iterator[Reason]:
    """These score 0. If the baseline's server is to blame, a weak candidate would look good beside it."""
    outcomes, endings = pair.baseline.outcomes, ("content_filter", "malformed_output")
    withheld = sum(any(g.finish_reason in endings for g in outcome.generations) for outcome in outcomes)
    if withheld > pair.policy.bounds(OVERALL)[0] * len(outcomes):
        message = (
            f"the baseline's server filtered or could not parse {withheld:,} of {len(outcomes):,} answers. "
            "They score 0, so the baseline's score may be too low to compare with."
        )
        yield task_reason(pair, "inconclusive" if withheld > MOSTLY * len(outcomes) else "warn", "withheld", message)


@pair_rule("task", "smoke")
def _changed_model(pair: Pair) -> Iterator[Reason]:
    """One call stops at such a change, but a resumed run can hold answers from both sides of it."""
    for name, generations in _generations(pair):
        if len(models := sorted({generation.model for generation in generations if generation.model})) > 1:
            message = f"the {name}'s answers came from several models: {some(models)}. Run again without --resume."
            yield task_reason(pair, "inconclusive", "changed-model", message)


@pair_rule("task")
def _dropped_settings(pair: Pair) -> Iterator[Reason]:
    for name, generations in _generations(pair):
        for setting in sorted({key for generation in generations for key in generation.dropped} & _WITHOUT.keys()):
            yield task_reason(pair, "warn", "dropped-setting", f"the {name} {_WITHOUT[setting]}.")
