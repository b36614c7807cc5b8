"""Makes a decision in the light of the earlier ones, and adds it to the ledger."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from slmgate.config.policy import Policy
from slmgate.data.variants import originals
from slmgate.gating.decide import decide, sides_of
from slmgate.gating.evidence import Evidence
from slmgate.gating.pairs import Pair
from slmgate.gating.waivers import finding_key
from slmgate.gating.wording import count
from slmgate.ledger.drift import changed_baseline, drift
from slmgate.ledger.fingerprints import declared_address, fingerprint, fingerprints, policy_hash, scorers_of, terms_of
from slmgate.ledger.lock import read_lock
from slmgate.ledger.reading import entries
from slmgate.ledger.standing import DEVICE_COMMANDS, Refusal, same_baseline, same_prompts, standing_refusals
from slmgate.ledger.waivers import read_waivers, waivers_for
from slmgate.records import OVERALL, SCORE, Manifest, digest
from slmgate.results.decision import Decision, Reason
from slmgate.results.ledger import Entry, GatedTask
from slmgate.runs.model import Model
from slmgate.runs.project import Project
from slmgate.runs.running import now
from slmgate.runs.tasks import Task


def record(
    project: Project,
    command: str,
    baseline: Model,
    candidate: Model,
    evidence: Evidence,
    policy: Policy,
    *,
    tasks: Sequence[Task] = (),
    terms: object = None,
    drawn_from: tuple[int, str] | None = None,
    show_heldout: bool = False,
) -> Decision:
    """Decides with the candidate's waivers and standing blocks, and stores the decision.

    Args:
        project: The project whose ledger gets it.
        command: The command that decides, such as "gate". Only the same command can lift one of its blocks.
        baseline: The baseline.
        candidate: The candidate.
        evidence: What the checks have gathered. Its sides need a manifest for each task.
        policy: The general policy, with what the command line added.
        tasks: The tasks that were run, where they are the project's. They let `promote` see later edits.
        terms: What else the decision is judged by, such as budgets. Changing it counts as changing the policy.
        drawn_from: For a test that is valid wherever it stops, the number and the hash of the examples that it
            could have used. They count as its dataset, however few of them it needed.
        show_heldout: Whether the decision may quote held-out examples.
    """
    lock = read_lock(project)
    # The source of a run id or a pack is its first run.
    is_promoted = lock and (lock.fingerprint in fingerprints(baseline) or baseline.spec.source in lock.runs)
    by_name = {task.name: task for task in tasks}
    pairs = {pair.task: pair for pair in evidence.main_pairs}
    old, new = sides_of(evidence)
    entry = Entry(
        id="",
        time=now(),
        command=command,
        decision="inconclusive",
        candidate=candidate.name,
        baseline=baseline.name,
        candidate_fingerprint=fingerprint(candidate),
        baseline_fingerprint=lock.fingerprint if lock and is_promoted else fingerprint(baseline),
        tasks={
            name: _gated(project, command, by_name.get(name), manifest, old.manifests.get(name), pairs.get(name), terms)
            for name, manifest in new.manifests.items()
        },
        flags=digest([policy.critical, [pair.blocking for pair in evidence.main_pairs if pair.blocking][:1]])[:16],
        address=declared_address(candidate),
    )
    if drawn_from is not None:
        whole = partial(
            replace, n=drawn_from[0], dataset_sha256=drawn_from[1], whole=True, shortened=False, heldout=False
        )
        entry = replace(entry, tasks={name: whole(gated) for name, gated in entry.tasks.items()})
    findings = [*_carried_over(entry, entries(project.store, candidate))]
    for pair in evidence.pairs:
        if lock and command == "gate" and pair.role == "task" and not pair.stopped_early:
            findings += drift(project, lock, by_name[pair.task], pair)
            if is_promoted and baseline.identity.pinned != "verified":
                findings += changed_baseline(project, lock, by_name[pair.task], pair)
    evidence += Evidence(findings=findings) + _heldout_tries(project, entry)
    waivers = waivers_for(entry, read_waivers(project.config.root))
    decision = replace(decide(evidence, policy, waivers=waivers, show_heldout=show_heldout), command=command)
    decision = replace(decision, id=digest([decision, entry.candidate_fingerprint, show_heldout])[:16])
    project.store.add_decision(_completed(entry, decision, show_heldout), decision)
    return decision


def _gated(
    project: Project,
    command: str,
    task: Task | None,
    new: Manifest,
    old: Manifest | None,
    pair: Pair | None,
    terms: object,
) -> GatedTask:
    selection = new.selection
    gated = GatedTask(
        run=new.run_id,
        baseline_run=old.run_id if old else None,
        dataset_sha256=new.dataset_sha256,
        split=selection.split,
        n=len(originals(pair.candidate.outcomes)) if pair else selection.n,
        prompting=new.prompting.sha256,
        baseline_prompting=old.prompting.sha256 if old else None,
        scorers=scorers_of(new.scorers),
        terms=digest([pair and replace(pair.policy, seed=0), terms])[:16],
        work=None,
        whole=selection.limit is None,
    )
    if task is None:
        return gated
    options = project.options
    configured = options.get("task") is not None or options.get("data") is None
    available = sum(task.split in ("all", example.split) for example in task.dataset.examples)
    stopped = selection.n < len(task.examples)
    whole = not stopped and (task.limit is None or task.limit >= available)
    suite_limit = project.suite.limit if project.suite else None
    return replace(
        gated,
        terms=terms_of(task, terms),
        policy=policy_hash(project.config, command, task),
        work={"task": task.name} if configured else _data_options(project),
        overridden=configured and any(options.get(flag) is not None for flag in ("data", "scorer", "max_tokens")),
        whole=whole,
        shortened=stopped or not (whole or (suite_limit and (task.limit or 0) >= suite_limit)),
        smoke=task.spec.smoke,
        heldout=any(example.split == "heldout" for example in task.examples),
    )


def _data_options(project: Project) -> dict[str, Any] | None:
    """What makes the same task of a file again. Values that were passed from Python cannot be stored."""
    data, scorer = project.options.get("data"), project.options.get("scorer")
    if not (isinstance(data, str | Path) and isinstance(scorer, str | None)):
        return None
    reference = str(Path(data).absolute() if Path(data).exists() else data)
    return {"data": reference, "scorer": scorer, "max_tokens": project.options.get("max_tokens")}


def _carried_over(entry: Entry, earlier: list[Entry]) -> list[Reason]:
    """The earlier blocks that this decision cannot lift. They block it if it is only another try at the same test."""
    carried = {}
    for refusal in standing_refusals([*earlier, entry]):
        if refusal.reason.level == "block":
            for reason in _reminder(entry, refusal):
                if reason.level == "block" or finding_key(reason) not in carried:
                    carried[finding_key(reason)] = reason
    return list(carried.values())


def _reminder(entry: Entry, refusal: Refusal) -> Iterator[Reason]:
    old, reason = refusal
    shared = refusal.tasks.keys() & entry.tasks.keys()
    same_test = shared and old.command == entry.command and same_baseline(entry, old) and same_prompts(entry, refusal)
    if not (same_test or (old.command in DEVICE_COMMANDS and entry.command not in DEVICE_COMMANDS)):
        return
    alike = all(
        (entry.tasks[name].split, entry.tasks[name].overridden) == (old.tasks[name].split, old.tasks[name].overridden)
        for name in shared
    )
    message = (
        f"An earlier block by `{old.command}` (decision {old.id}) still stands, so `promote` will refuse this model. "
        f"More or corrected examples, a changed policy or `slmgate waive` can lift it. It found: {reason.message}"
    )
    another_try = same_test and alike and entry.flags == old.flags and shared == refusal.tasks.keys()
    yield replace(reason, level="block" if another_try else "warn", message=message, standing=old.id)


def _heldout_tries(project: Project, entry: Entry) -> Evidence:
    """Each candidate that is tried on a held-out split makes it less held out."""
    if not (names := [name for name, task in entry.tasks.items() if task.heldout]):
        return Evidence()

    def tried(one: Entry) -> set[tuple[str, str | None]]:
        return {
            (one.candidate_fingerprint, t.prompting) for name, t in one.tasks.items() if name == names[0] and t.heldout
        }

    others = set().union(*map(tried, entries(project.store))) - tried(entry)
    message = (
        f"{count(len(others), 'other candidate')} had been tried on the held-out split of {names[0]} before this one. "
        "Each further candidate makes it more likely that a pass is luck."
    )
    notes = [Reason(level="note", rule="heldout-tries", task=names[0], message=message)] if others else []
    return Evidence(findings=notes, figures={"heldout_tries": len(others)})


def _completed(entry: Entry, decision: Decision, show_heldout: bool) -> Entry:
    assert decision.id
    rows = {row.task: row for row in decision.rows if (row.metric, row.slice) == (SCORE, OVERALL)}
    scored = {
        name: replace(task, score=rows[name].candidate, baseline_score=rows[name].baseline)
        for name, task in entry.tasks.items()
        if name in rows
    }
    return replace(
        entry,
        id=decision.id,
        decision=decision.decision,
        tasks=entry.tasks | scored,
        reasons=[reason for reason in decision.reasons if reason.level != "note"],
        open_drop=decision.open_drop,
        proven=decision.proven,
        stopped=decision.stopped is not None,
        shows_heldout=show_heldout and any(task.heldout for task in entry.tasks.values()),
    )
