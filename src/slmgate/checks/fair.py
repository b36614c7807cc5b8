"""Whether a comparison can carry a verdict at all."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from slmgate.backends.base import traits_of
from slmgate.backends.messages import describe_cuts
from slmgate.data.selection import spelt_alike
from slmgate.gating.check import FAIR, GATE, Check, Rule
from slmgate.gating.comparison import Comparison, is_cut_off, is_handicapped
from slmgate.gating.findings import Finding, met, note, unsettled, warning
from slmgate.gating.rows import row_result
from slmgate.gating.scope import Release
from slmgate.gating.sequential import Mask
from slmgate.heldout import is_revealed
from slmgate.records import OVERALL, SCORE, Generation, Outcome, Run
from slmgate.results.checklist import Requirement
from slmgate.results.decision import HELDOUT_CAUSE, Reason
from slmgate.wording import count, points, some, subject

NO_SIGNAL_SCORE = 0.02
NO_SIGNAL_EMPTY = 0.9
MOSTLY = 0.5
TOO_MANY_ALIKE = 20  # This many identical answers are not a coincidence.
_WITHOUT = {
    "temperature": "ran at its server's own temperature, so its answers may vary from run to run",
    "strict": "ran without `strict`, so its server may not have held it to the schema",
}
_MORE_CONTEXT = "Raise the model's context size, or shorten the prompts."
_CHECK_THE_SETUP = "Check the prompt, the scorer and the token limit."


class Fair(Check):
    name = FAIR
    met_when = (
        "Nothing that the verdict rests on is missing, and each side is one model. A judge is calibrated, saw where "
        "the answers differ, and could tell them apart. The verdict also holds without the examples on which the "
        "baseline overflowed, was filtered, was cut or gave no answer, and on distinct inputs. While this is open, "
        "nothing else in "
        "the decision counts for a promotion."
    )
    rules = {
        "missing-scores": Rule(
            "Open: an example lacks a score that the decision rests on. A failed request is never a wrong answer.",
            "Remove the cause named above, and run the command again. It asks only for the missing outputs.",
            GATE,
        ),
        "no-signal": Rule(
            "Open: both sides score under 2%, or over 90% of a server's replies are empty.", _CHECK_THE_SETUP
        ),
        "constant-answer": Rule(
            "Open: both sides give one and the same answer to every input.", "Check that the prompt shows the input."
        ),
        "not-evaluated": Rule(
            "Open: in a shadow, a side's outputs hold no answer, or match no label.", _CHECK_THE_SETUP
        ),
        "overflow": Rule(
            "Open: most of a side's prompts did not fit its context. Some of the baseline's warn.", _MORE_CONTEXT
        ),
        "withheld": Rule("Open: the baseline's server filtered most of its answers. Some warn."),
        "cut-prompt": Rule("Open: the baseline's server silently cut prompts. The candidate's warns.", _MORE_CONTEXT),
        "handicapped-baseline": Rule(
            "Open: the verdict does not hold without the examples on which the baseline overflowed, was filtered, "
            "was cut or gave no answer.",
            "Raise the baseline's context size or token limit. If it cannot do better, waive the check `fair`.",
        ),
        "repeated-inputs": Rule(
            "Open: the verdict does not hold if each input counts once.",
            "Take health checks and other repeated inputs out of the data, and run the command again.",
        ),
        "changed-model": Rule(
            "Open: one side's answers came from several models.", "Run the command again without --resume."
        ),
        "baseline-changed": Rule(
            "Open: the baseline's server scores worse than it did when it was promoted, or nothing shows that it "
            "does not.",
            "Restore the pack that `promote` wrote, which holds the promoted model's outputs.",
        ),
        "baseline-edited": Rule(
            "Open: `gate.baseline` has been changed since the promotion, to a model that is not the promoted one.",
            "To compare with the config's baseline, delete slmgate.lock. Otherwise set `gate.baseline` back.",
        ),
        "uncalibrated-judge": Rule(
            "Open: a gated metric comes from a judge with no valid calibration. That metric cannot fail either.",
            "Have people label a sheet of answers, and calibrate the judge on it. `slmgate judge --help` shows how.",
        ),
        "judge-unsure": Rule(
            "Open: a pairwise judge changed its verdict with the order far more often than in its calibration.",
            "Use a stronger judge, or calibrate this one on answers like these.",
        ),
        "judge-length": Rule(
            "Open: answers differ only after the part that the judge sees. Other long answers warn.",
            "Raise the judge's `max_chars`, and calibrate it again.",
        ),
        "judge-family": Rule("Warns: the judge and the candidate look like one model family."),
        "unverified-judge": Rule("Warns: the judge's weights are not verified."),
        "token-limit": Rule(
            "Warns: outputs that `max_tokens` cut explain more than `max_drop`, or half of a difference that large.",
            "Raise `decoding.max_tokens` if the answers that were cut off are long for a good reason.",
        ),
        "prompt": Rule(
            "Warns: two runtimes give the model different prompts.",
            "Make the two runtimes build the same prompt.",
        ),
        "same-run": Rule(
            "Warns: both sides have the same manifests.", "Name a candidate that differs from the baseline."
        ),
        "sampling": Rule("Warns: one side samples and the other is greedy."),
        "choosing": Rule(
            "Warns: one side chooses by [likelihood](scorers.md#choosing-by-likelihood) and the other generates."
        ),
        "dropped-setting": Rule("Warns: a server refused a decoding setting."),
        "slice-spelling": Rule(
            "Open: a critical slice has a twin, such as `lang:DE` beside `lang:de`.",
            "Spell the slice in one way, or make both critical.",
        ),
        "copies": Rule("A note: some examples are copies of one question, and count as one cluster."),
        "unverified": Rule("A note: a side's weights are declared or unpinned."),
        "left-out": Rule("A note: a metric or some rows were not compared."),
        "main-metric": Rule("A note: which metric of another tool's log is the score."),
        "repeated-id": Rule("A note: a file of scores has several rows for one id."),
        "locked-baseline": Rule("A note: where the promoted baseline was found."),
        "heldout-tries": Rule("A note: how many other candidates were tried on the held-out split."),
        HELDOUT_CAUSE: Rule("A note, with `--show-heldout`: why a held-out example has no score."),
    }
    underpins = True

    @classmethod
    def requirements(cls, release: Release) -> Iterator[Requirement]:
        """A configured task that is not part of the work is listed by this one alone."""
        return map(cls.requirement, dict.fromkeys([*(scope.task for scope in release.scopes), *release.config.tasks]))

    def discoveries(self, named: list[Requirement]) -> Iterator[Requirement]:
        tasks = [one.task for one in self.evidence.comparisons] + [one.task for one in self.evidence.found(Reason)]
        return (self.requirement(task) for task in dict.fromkeys(tasks) if task)

    def assess(self, requirement: Requirement) -> Iterator[Finding]:
        comparisons = [one for one in self.evidence.comparisons if one.task == requirement.task]
        about = (requirement.task, None) if comparisons else (requirement.task,)
        yield from (
            _finding(one) for one in self.evidence.found(Reason) if one.task in about and one.level == "inconclusive"
        )
        for comparison in (one for one in comparisons if one.role != "incidents"):
            yield met()
            if comparison.labelled:
                yield from _missing_scores(comparison)
            if comparison.role in ("task", "smoke"):
                yield from _changed_model(comparison)
            if comparison.role == "task":
                for look in (_no_signal, _uncalibrated, _servers, _overflow, _settings, _token_limit, _spellings):
                    yield from look(comparison)
                yield from self._on_other_rows(comparison)

    def _on_other_rows(self, comparison: Comparison) -> Iterator[Finding]:
        """The pass of a critical row must not rest on the baseline's handicap, or on one repeated input."""
        if watch := comparison.watch:
            for test in watch.fairness if not comparison.labelled and not watch.blocked else ():
                if (
                    test.verdict is None
                    and (not test.complete or test.proof.open.any())
                    and (shortfall := watch.shortfall(test))
                ):
                    yield shortfall
                elif test.verdict != "pass":
                    yield _does_not_hold(test.view, test.metric, test.slice, test.drop)
            return
        handicapped = np.array([is_handicapped(old, comparison.policy) for old, _ in comparison.outcomes], bool)
        views = {"handicapped-baseline": ~handicapped} if handicapped.any() else {}
        if comparison.copies is not None:
            views["repeated-inputs"] = np.isin(
                np.arange(len(handicapped)), np.unique(comparison.copies, return_index=True)[1]
            )
        for rule, among in views.items():
            for slice in filter(comparison.policy.is_critical, comparison.slices):
                yield from self._without(comparison, slice, rule, among)

    def _without(self, comparison: Comparison, slice: str, rule: str, among: Mask) -> Iterator[Finding]:
        whole, places = self.evidence.result(comparison.task, SCORE, slice), comparison.slices[slice]
        limit = comparison.policy.unproven_limit(slice)
        if whole is None or whole.regressed or among[places].all():
            return
        rest = row_result(comparison, SCORE, slice, among)
        # Even if the baseline had been right wherever it was handicapped, the drop could be no larger than this.
        column = comparison.columns[SCORE].at(places[~among[places]])
        at_worst = whole.worst - float(np.nansum(abs((column.sign > 0) - column.baseline))) / len(places)
        is_unproved = whole.rules_out(limit) and not rest.rules_out(limit) and at_worst < -limit
        if rest.regressed or (is_unproved and rule == "handicapped-baseline" and limit < 1):
            yield _does_not_hold(rule, SCORE, slice, rest.drop)

    def remarks(self) -> Iterator[Finding]:
        yield from (_finding(one) for one in self.evidence.found(Reason) if one.level != "inconclusive")
        compared = [one for one in self.evidence.comparisons if one.role != "probe"]
        if compared and all(one.baseline.id == one.candidate.id for one in compared):
            yield warning("same-run", "The baseline and the candidate are the same run, so nothing was compared.")
        for name, run in _sides(compared[0]) if compared else ():
            if run.manifest and run.manifest.model.pinned != "verified":
                pinned = run.manifest.model.pinned
                yield note(
                    "unverified", f"The {name}'s weights are {pinned}: nothing shows which model gave these answers."
                )
        for comparison in (one for one in compared if one.role == "task" and one.labelled):
            yield from (found._replace(about=(comparison.task, None, None)) for found in _notes(comparison))


def _finding(reason: Reason) -> Finding:
    return Finding(
        reason.level,
        reason.rule,
        reason.message,
        examples=reason.examples,
        about=(reason.task, reason.metric, reason.slice),
    )


def _does_not_hold(rule: str, metric: str, slice: str, drop: float) -> Finding:
    if rule == "handicapped-baseline":
        where = "without the examples on which the baseline overflowed, was filtered or was cut"
    else:
        where = "if each input counts once"
    found = f"it fell {points(drop)}" if drop > 0 else "too few examples are left"
    return unsettled(rule, f"{subject(metric, slice)} does not pass {where}: {found}.", max(drop, 0.0))


def _sides(comparison: Comparison) -> list[tuple[str, Run]]:
    return [("baseline", comparison.baseline), ("candidate", comparison.candidate)]


def _generations(run: Run) -> Iterator[Generation]:
    return (generation for outcome in run.outcomes for generation in outcome.generations)


def _ended(run: Run, *endings: str) -> int:
    return sum(any(generation.finish_reason in endings for generation in one.generations) for one in run.outcomes)


def _missing_scores(comparison: Comparison) -> Iterator[Finding]:
    def missing(metric: str, message: str, ids: tuple[str, ...] = ()) -> Finding:
        return unsettled("missing-scores", message, examples=ids)._replace(about=(comparison.task, metric, OVERALL))

    if not comparison.outcomes:
        yield missing(SCORE, "there are no examples.")
    for side, (name, run) in enumerate(_sides(comparison)):
        reported = np.zeros(len(comparison.outcomes), bool)
        for metric in filter(comparison.is_gated, comparison.columns):
            column = comparison.columns[metric]
            lacking = np.isnan((column.baseline, column.candidate)[side]) & column.applies & ~reported
            reported |= lacking
            if outcomes := [comparison.outcomes[place][side] for place in np.flatnonzero(lacking)]:
                ids = tuple(outcome.example.id for outcome in outcomes)
                message = f"the {name} has no {metric} for {len(outcomes):,} of {count(len(reported), 'example')}: "
                yield missing(metric, message + some(ids) + _commonest_error(outcomes), ids)
        if is_revealed() and (secret := [one for one in run.outcomes if one.error and one.example.split == "heldout"]):
            yield note(HELDOUT_CAUSE, f"the {name} has no score for held-out examples{_commonest_error(secret)}")
    for metric in filter(comparison.is_gated, comparison.metrics):
        if metric not in comparison.columns and metric not in comparison.corpus_values:
            yield missing(
                metric, f"{metric} cannot be compared. Both sides need counts for it, under the same formula."
            )


def _commonest_error(outcomes: list[Outcome]) -> str:
    errors = Counter(outcome.error for outcome in outcomes if outcome.error)
    if not errors:
        return "."
    return f". {'Cause' if len(errors) == 1 else 'Commonest cause'}: {errors.most_common(1)[0][0][:300].rstrip('.')}."


def _changed_model(comparison: Comparison) -> Iterator[Finding]:
    """One call stops at such a change, but a resumed run can hold answers from both sides of it."""
    for name, run in _sides(comparison):
        if len(models := sorted({generation.model for generation in _generations(run) if generation.model})) > 1:
            yield unsettled(
                "changed-model",
                f"the {name}'s answers came from several models: {some(models)}. Run again without --resume.",
            )


def _no_signal(comparison: Comparison) -> Iterator[Finding]:
    column = comparison.columns[SCORE]
    best = (np.nan_to_num(values, nan=1.0).mean() for values in (column.baseline, column.candidate))
    if column.sign > 0 and comparison.outcomes and max(best) < NO_SIGNAL_SCORE:
        found = unsettled("no-signal", f"both sides score under {NO_SIGNAL_SCORE:.0%}. {_CHECK_THE_SETUP}")
        yield found._replace(about=(comparison.task, SCORE, OVERALL))
    elif _is_constant(comparison):
        yield unsettled("constant-answer", "both models give the same answer to every input, so nothing was compared.")
    for name, run in _sides(comparison):
        if run.manifest and (traits_of(run.manifest.model.backend).served or run.manifest.model.pinned != "verified"):
            replies = [one for one in _generations(run) if one.finish_reason in ("stop", "length")]
            empty = sum(not (reply.text.strip() or reply.tool_calls) for reply in replies)
            if empty > NO_SIGNAL_EMPTY * len(replies):
                yield unsettled(
                    "no-signal", f"{empty:,} of the {name}'s {len(replies):,} replies are empty. Check the server."
                )


def _is_constant(comparison: Comparison) -> bool:
    """One answer to everything is no fault where it is the right one."""
    answers = ((one.text.strip(), one.tool_calls) for _, run in _sides(comparison) for one in _generations(run))
    first = next(answers, ("", None))
    if not any(first) or len(comparison.outcomes) < TOO_MANY_ALIKE or any(answer != first for answer in answers):
        return False
    if comparison.candidate.manifest is None:  # Another tool's log may hold a placeholder for each output.
        return False
    if comparison.watch and any(test.verdict is None for test in comparison.watch.critical):
        return False  # The rows that are still to come may differ.
    return not comparison.labelled or len({new.scores.get(SCORE) for _, new in comparison.outcomes}) > 1


def _uncalibrated(comparison: Comparison) -> Iterator[Finding]:
    for metric, why in comparison.uncalibrated.items():
        if comparison.is_gated(metric):
            found = unsettled(
                "uncalibrated-judge", f"{metric} comes from a judge that may not gate: {why.rstrip('.')}."
            )
            yield found._replace(about=(comparison.task, metric, OVERALL))


def _servers(comparison: Comparison) -> Iterator[Finding]:
    if cuts := describe_cuts(_generations(comparison.baseline)):
        yield unsettled(
            "cut-prompt",
            f"the baseline's server {cuts}. The baseline's score may therefore be too low to compare with.",
        )
    if cuts := describe_cuts(_generations(comparison.candidate)):
        yield warning("cut-prompt", f"the candidate's server {cuts}.")
    withheld, n = _ended(comparison.baseline, "content_filter", "malformed_output"), len(comparison.baseline.outcomes)
    if withheld > comparison.policy.bounds(OVERALL)[0] * n:
        message = (
            f"the baseline's server filtered or could not parse {withheld:,} of {n:,} answers. "
            "They score 0, so the baseline's score may be too low to compare with."
        )
        yield unsettled("withheld", message) if withheld > MOSTLY * n else warning("withheld", message)
    for name, run in _sides(comparison):
        for setting in sorted(
            {key for generation in _generations(run) for key in generation.dropped} & _WITHOUT.keys()
        ):
            yield warning("dropped-setting", f"the {name} {_WITHOUT[setting]}.")


def _overflow(comparison: Comparison) -> Iterator[Finding]:
    """An overflow scores 0. On the baseline's side that would pass for a loss which the candidate cannot make."""
    for name, run in _sides(comparison):
        overflowed = _ended(run, "context_overflow")
        share = overflowed / max(len(run.outcomes), 1)
        message = (
            f"{overflowed:,} of the {name}'s {count(len(run.outcomes), 'prompt')} did not fit its context, so they "
            "were not evaluated. Raise its `context`, or shorten the prompts."
        )
        if share > MOSTLY:
            yield unsettled("overflow", message)
        elif name == "baseline" and share > comparison.policy.bounds(OVERALL)[0]:
            yield unsettled("overflow", message) if comparison.policy.strict else warning("overflow", message)


def _settings(comparison: Comparison) -> Iterator[Finding]:
    promptings = {name: run.manifest.prompting for name, run in _sides(comparison) if run.manifest}
    if len(promptings) < 2:
        return
    if len(sampled := [name for name, one in promptings.items() if one.decoding.temperature > 0]) == 1:
        heat = promptings[sampled[0]].decoding.temperature
        message = f"the {sampled[0]} samples at temperature {heat:g} and the other side is greedy"
        yield warning("sampling", f"{message}, so sampling may explain part of the difference.")
    if len(choosing := [name for name, one in promptings.items() if one.choose]) == 1:
        yield warning(
            "choosing",
            f"the {choosing[0]} chooses its answers by likelihood, and the other side generates them. A chosen answer "
            "is never malformed, so this comparison holds only if your product chooses too.",
        )


def _token_limit(comparison: Comparison) -> Iterator[Finding]:
    if not (_ended(comparison.baseline, "length") or _ended(comparison.candidate, "length")):
        return
    cut = np.array([[is_cut_off(old), is_cut_off(new)] for old, new in comparison.outcomes], bool)
    old, new = cut.sum(axis=0)
    message = f"the token limit cut {old:,} of the baseline's outputs and {new:,} of the candidate's."
    max_drop, gains = comparison.policy.bounds(OVERALL)[0], np.nan_to_num(comparison.columns[SCORE].gains())
    loser_was_cut = np.where(gains < 0, cut[:, 1], cut[:, 0])
    share, delta = float(gains[loser_was_cut].sum()) / len(gains), float(gains.mean())
    if not comparison.labelled and cut.all(axis=1).mean() > max_drop:
        yield warning("token-limit", f"{message} They may agree only because their ends are missing.")
    elif abs(share) > max_drop or (abs(delta) > max_drop and share / delta >= 0.5):
        yield warning(
            "token-limit",
            f"{message} They may explain {points(share)} of the difference: raise max_tokens to find out.",
        )
    else:
        yield note("token-limit", message)


def _spellings(comparison: Comparison) -> Iterator[Finding]:
    """Examples under `lang:DE` would escape a guard on `lang:de`."""
    for names in spelt_alike(comparison.watch.watched.slices if comparison.watch else comparison.slices):
        critical = list(filter(comparison.policy.is_critical, names))
        message = f"a critical slice is spelt in several ways, which splits its examples: {some(names)}."
        if critical:
            yield warning("slice-spelling", message) if critical == names else unsettled("slice-spelling", message)


def _notes(comparison: Comparison) -> Iterator[Finding]:
    if names := [m for m in comparison.metrics if m not in comparison.columns and m not in comparison.corpus_values]:
        yield note(
            "left-out", f"not compared, because one side or the scale (`gate.ranges`) is missing: {some(names)}."
        )
    if comparison.copies is not None:
        copies = comparison.copies[comparison.slices[OVERALL]]
        distinct = count(len(np.unique(copies)), "distinct question")
        yield note(
            "copies", f"the {len(copies):,} examples are {distinct}. The copies of a question count as one cluster."
        )
