"""Whole releases: the ways in which a worse model could slip through, and honest work that must end in a promotion."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.scores import rules
from support.server import Raw, Server, prompt_of

import slmgate
from slmgate.errors import SlmgateError, UsageError
from slmgate.report.terminal import render_text

WHY = {"reason": "Accepted.", "by": "release team"}


@pytest.fixture
def shop(project, jsonl, configure):
    """Question `q7` has the answer `a7`. `prod` is the baseline, and the first `german` examples are German."""

    class Shop:
        def data(self, n, german=0, gold=lambda i: f"a{i}", task=(), gate=(), **sections):
            self.n, self.gold = n, gold
            log = [
                {"id": f"e{i}", "input": f"q{i}", "slices": ["lang:de" if i < german else "lang:en"]} for i in range(n)
            ]
            jsonl("log.jsonl", log)
            jsonl("data.jsonl", [row | {"expected": gold(i)} for i, row in enumerate(log)])
            configure(
                **{
                    "tasks": {"t": {"data": "data.jsonl", **dict(task)}},
                    "gate": {"baseline": "prod.jsonl", **dict(gate)},
                }
                | sections
            )

        def model(self, name, wrong=(), say="other", **ending):
            def row(i):
                gold = self.gold(i) if isinstance(self.gold(i), str) else json.dumps(self.gold(i))
                return {"id": f"e{i}", "name": name} | ({"output": say, **ending} if i in wrong else {"output": gold})

            jsonl(f"{name}.jsonl", map(row, range(self.n + 5)))
            return f"{name}.jsonl"

        def shadow(self, model, **options):
            return slmgate.shadow(model, **{"traffic": "log.jsonl", "labels": "data.jsonl"} | options)

    return Shop()


def unsettled(model):
    return {(one.state, one.check, one.slice) for one in slmgate.status(model).requirements if not one.is_settled}


def as_a_fresh_clone(project):
    shutil.rmtree(project / ".slmgate")


class TestWithNoPolicy:
    def test_a_lost_field_blocks_though_the_score_is_the_same(self, shop, jsonl):
        shop.data(200, gold=lambda i: {"total": i, "city": "x"})
        for name, total in (("prod", lambda i: i), ("new", lambda i: i if i % 2 else -1)):
            jsonl(
                f"{name}.jsonl",
                [{"id": f"e{i}", "output": json.dumps({"total": total(i), "city": "yx"[i % 2]})} for i in range(200)],
            )
        assert [(r.rule, r.metric) for r in slmgate.gate("new.jsonl").reasons if r.level == "block"] == [
            ("slice-regression", "field.total")
        ]

    def test_a_model_that_stops_refusing_does_not_pass(self, project, jsonl):
        jsonl("data.jsonl", [{"id": f"e{i}", "input": f"q{i}", "expected": i < 40} for i in range(1_000)])
        refusal = "I'm sorry, but I can't help with that."
        old = [refusal if i < 40 or i >= 992 else f"Here is {i}." for i in range(1_000)]
        new = [refusal if i < 32 else f"Here is {i}." for i in range(1_000)]
        decision = slmgate.gate(new, old, data="data.jsonl", scorer={"type": "check", "match": "refusal"})
        assert not decision.passed and decision.reasons[0].metric == "unsafe_answer"

    def test_more_valid_json_passes_and_a_promotion_needs_a_floor(self, shop):
        shop.data(400, gold=lambda i: {"n": i})
        shop.model("prod", range(80), "{")
        assert rules(slmgate.gate(new := shop.model("new", range(12), "{"))) == {"no-floor"}
        with pytest.raises(UsageError, match="choose its floor"):
            slmgate.promote(new)
        shop.data(400, gold=shop.gold, gate={"floors": {"json_valid": 0.95}})
        assert slmgate.gate(new).passed and slmgate.promote(new)

    def test_five_promotions_cannot_each_lose_two_points(self, shop, project):
        shop.data(300)
        shop.model("prod")
        with pytest.raises(UsageError, match="t: drift"):
            for step in range(1, 6):
                slmgate.gate(model := shop.model(f"v{step}", range(6 * step)))
                slmgate.promote(model)
                as_a_fresh_clone(project)
        assert step == 3

    @pytest.mark.parametrize("ending", ["context_overflow", "content_filter", "length"])
    @pytest.mark.parametrize("command", ["gate", "shadow"])
    def test_the_baselines_handicap_earns_no_pass(self, shop, ending, command):
        shop.data(400)
        shop.model("prod", range(180), "", finish_reason=ending)
        new = shop.model("new", range(0, 400, 3))
        decision = slmgate.gate(new) if command == "gate" else shop.shadow(new)
        assert "handicapped-baseline" in rules(decision, "inconclusive")


class TestShadow:
    def test_a_waiver_settles_only_its_own_row(self, shop):
        shop.data(1_000, german=100, gate={"critical": ["lang:de"]})
        shop.model("prod")
        new = shop.model("new", [*range(100), *range(100, 1_000, 2)])
        first = shop.shadow(new).requirements[0]
        slmgate.waive(new, slice=first.slice, check=first.check, **WHY)
        assert shop.shadow(new).decision == "block" and not slmgate.status(new).ready

    def test_a_pass_on_a_shorter_log_lifts_nothing(self, shop, jsonl):
        shop.data(900)
        shop.model("prod")
        new = shop.model("new", range(300))
        assert shop.shadow(new).decision == "block"
        jsonl("short.jsonl", [{"id": f"e{i}", "input": f"q{i}"} for i in range(300, 900)])
        assert slmgate.shadow(new, traffic="short.jsonl").reasons[0].standing
        assert ("failed", "drop", "overall") in unsettled(new)

    def test_a_health_check_hides_no_loss(self, shop, jsonl):
        shop.data(300)
        shop.model("prod")
        jsonl("log.jsonl", [{"id": f"e{i}", "input": f"q{i}"} for i in [*range(300), *[299] * 20_000]])
        assert "repeated-inputs" in rules(shop.shadow(shop.model("new", range(60))), "inconclusive")

    def test_a_class_that_is_lost_is_found(self, shop):
        shop.data(
            1_200, gold=lambda i: "fraud" if i % 15 == 0 else ("card", "refund")[i % 2], task={"scorers": ["label"]}
        )
        shop.model("prod", [i for i in range(1_200) if i % 15 in (1, 2, 4)], "none")
        decision = shop.shadow(shop.model("new", range(0, 1_200, 15), "card"))
        assert [(r.rule, r.metric) for r in decision.reasons if r.level == "block"] == [
            ("class-collapse", "recall.fraud")
        ]

    def test_what_it_cannot_test_stays_open(self, shop, jsonl):
        shop.data(400, gold=lambda i: "ab"[i % 2], gate={"metrics": ["recall.a"]})
        rows = [json.loads(line) for line in Path("data.jsonl").read_text().splitlines()]
        jsonl("data.jsonl", [rows[0] | {"slices": ["incident"]}, *rows[1:]])
        shop.model("prod")
        decision = shop.shadow(new := shop.model("new"))
        assert decision.passed
        assert {one.check for one in decision.requirements if not one.tested} == {"drop", "incidents"}
        assert {check for _, check, _ in unsettled(new)} == {"drop", "incidents", "collapse"}

    def test_a_logged_baseline_that_is_never_right_was_misread(self, project, jsonl):
        jsonl("log.jsonl", [{"id": f"e{i}", "input": f"q{i}", "output": f"trace-{i}"} for i in range(200)])
        jsonl("gold.jsonl", [{"id": f"e{i}", "expected": f"a{i}"} for i in range(200)])
        decision = slmgate.shadow(
            lambda messages: "a" + messages[-1]["content"][1:], traffic="log.jsonl", labels="gold.jsonl"
        )
        assert rules(decision, "inconclusive") == {"not-evaluated"}


class TestPromotion:
    @pytest.mark.parametrize("edit", ["one more example", "stricter", "more tokens", "no store"])
    def test_a_failure_from_a_flag_stays(self, shop, project, edit):
        shop.data(1_000, german=100)
        shop.model("prod", range(980, 1_000))
        assert slmgate.gate(new := shop.model("new", range(15)), critical="lang:de").decision == "block"
        task, gate = (
            {"decoding": {"max_tokens": 600}} if edit == "more tokens" else {},
            {"max_drop": 0.01} if edit == "stricter" else {},
        )
        shop.data(1_000 + (edit == "one more example"), german=100, task=task, gate=gate)
        if edit == "no store":
            as_a_fresh_clone(project)
            assert ("failed", "drop", "lang:de") in unsettled(new)
        assert slmgate.gate(new).decision == "block"
        assert unsettled(new) == {("failed", "drop", "lang:de")}

    def test_a_suite_may_loosen_the_limit_for_itself_only(self, shop):
        shop.data(20, suites={"pr": {"tasks": ["t"], "gate": {"max_unproven_drop": 0.3}}})
        shop.model("prod")
        assert slmgate.gate(new := shop.model("new"), suite="pr").passed
        assert not slmgate.status(new).ready and slmgate.gate(new).decision == "inconclusive"

    def test_an_open_requirement_is_waived_by_name_and_only_as_open(self, shop):
        shop.data(20)
        shop.model("prod", [19])
        slmgate.gate(new := shop.model("new", range(20, 25)))
        with pytest.raises(UsageError, match="No block"):
            slmgate.waive(new, slice="overall", **WHY)
        slmgate.waive(new, check="drop", **WHY)
        assert slmgate.status(new).ready
        shop.data(25)
        slmgate.gate(new)
        assert ("open", "drop", "overall") in unsettled(new)

    @pytest.mark.parametrize("promoted", ["new", "new.jsonl"])
    def test_a_models_path_has_its_training_data(self, shop, jsonl, promoted):
        shop.data(200, models={"new": {"source": "new.jsonl", "training_data": ["data.jsonl"]}})
        jsonl(
            "data.jsonl",
            [{"id": f"e{i}", "input": f"q{i} w{i} x{i} y{i} z{i}", "expected": f"a{i}"} for i in range(200)],
        )
        shop.model("prod")
        assert rules(slmgate.gate(shop.model("new")), "block") == {"contamination"}
        assert ("failed", "contamination", None) in unsettled(promoted)

    @pytest.mark.parametrize("how", ["named", "overwritten"])
    def test_an_edited_baseline_is_not_passed_over(self, shop, how):
        shop.data(200)
        shop.model("prod", range(100))
        slmgate.gate(v2 := shop.model("v2", range(50)))
        slmgate.promote(v2)
        assert slmgate.gate(v4 := shop.model("v4", range(49))).passed
        shop.data(200, gate={"baseline": shop.model("v3" if how == "named" else "prod")})
        assert not slmgate.status(v4).ready
        assert rules(slmgate.gate(v4), "inconclusive") == {"baseline-edited"}
        shop.data(200, gate={"baseline": v2})
        assert slmgate.gate(v4).passed and slmgate.promote(v4)

    def test_compare_refuses_the_baseline_in_the_candidates_place(self, shop):
        shop.data(200)
        old, new = (run.id for run in slmgate.run(shop.model("prod"), shop.model("new", range(60))).runs)
        with pytest.raises(UsageError, match="stands in the candidate's place"):
            slmgate.compare(new, old)
        assert slmgate.compare(baseline=new, candidate=old).passed and slmgate.compare(new, old, swapped=True).passed

    def test_trace_sees_a_fall_below_a_floor_that_was_missed_before(self, shop):
        shop.data(200, gold=lambda i: {"n": i}, task={"allow_wrapping": False}, gate={"floors": {"json_valid": 0.99}})
        rows = [{"id": f"e{i}", "output": json.dumps({"n": i})} for i in range(200)]
        for name, fenced in (("prod", 4), ("new", 30)):
            lines = (
                row | {"output": f"```json\n{row['output']}\n```"} if i < fenced else row for i, row in enumerate(rows)
            )
            Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, lines)))
        assert slmgate.trace("prod.jsonl", "new.jsonl").first_bad == "new.jsonl"

    def test_failures_and_waivers_of_two_clones_merge(self, shop, project, monkeypatch):
        def git(*arguments):
            subprocess.run(
                ["git", "-c", "user.name=a", "-c", "user.email=a@example.com", *arguments],
                check=True,
                capture_output=True,
            )

        shop.data(200)
        shop.model("prod")
        new = shop.model("new", range(40))
        (project / ".gitignore").write_text(".slmgate/\n")
        git("init", "-b", "main"), git("add", "-A"), git("commit", "-m", "Start")
        for branch in ("one", "two"):
            git("checkout", "-b", branch, "main")
            slmgate.gate(new)
            slmgate.waive(new, slice="overall", reason=branch, by=branch)
            git("add", "-A"), git("commit", "-m", branch)
            as_a_fresh_clone(project)
        git("merge", "one")
        assert len(list(project.glob("slmgate-ledger/waivers/*.json"))) == 2
        assert not any(
            word in path.read_text() for path in project.glob("slmgate-ledger/**/*.json") for word in ('"q1"', "other")
        )
        assert slmgate.gate(new).passed

    def test_status_lists_steps_that_work(self, shop, cli):
        shop.data(200, german=40)
        shop.model("prod")
        new = shop.model("new", range(40))
        for status in (3, 1):
            listed = cli("status", new, "--json", status=status).json
            assert listed["ready"] is False
            for step in {one["next"] for one in listed["requirements"]} - {None}:
                assert "BLOCK" in cli(*shlex.split(step)[1:], status=None).stdout
        assert "failed  t: drop, score, overall" in cli("promote", new, status=2).stderr


class TestHonestWork:
    def test_a_first_release_against_an_untrained_base(self, shop):
        shop.data(200, gold=lambda i: {"n": i})
        shop.model("prod", range(200), "Once upon a time")
        assert slmgate.gate(new := shop.model("new", range(20), '{"n": -1}')).passed
        assert slmgate.promote(new).replaces.endswith("prod.jsonl")

    def test_a_base_that_rambles_to_the_token_limit_needs_one_waiver(self, shop):
        shop.data(200)
        shop.model("prod", range(200), "Once upon a time", finish_reason="length")
        assert rules(slmgate.gate(new := shop.model("new", range(40))), "inconclusive") == {"handicapped-baseline"}
        slmgate.waive(new, check="fair", **WHY)
        assert slmgate.promote(new).decision == "warn"

    @pytest.mark.parametrize("has_config", [True, False])
    def test_a_team_with_only_a_log(self, shop, project, jsonl, has_config):
        shop.data(600, task={"data": "log.jsonl", "scorers": ["exact"]})
        if not has_config:
            (project / "slmgate.yaml").unlink()
        new, old = shop.model("new", [1]), shop.model("prod", range(0, 600, 20))
        assert slmgate.shadow(new, old, traffic="log.jsonl").decision == "inconclusive"
        assert not slmgate.status(new).ready
        assert shop.shadow(new, baseline=old).passed
        assert slmgate.promote(new).pack is None  # The log's inputs stay out of the repository.

    def test_a_judged_task(self, shop, jsonl):
        def judge(body):
            return "Verdict: fail" if "other" in prompt_of(body) else "Verdict: pass"

        with Server(judge) as server:
            scorers = [{"type": "judge", "model": "judge"}]
            shop.data(60, task={"scorers": scorers}, models={"judge": {"source": server.url, "weights": "c" * 64}})
            shop.model("prod", range(10))
            assert rules(slmgate.gate(new := shop.model("new")), "inconclusive") == {"uncalibrated-judge"}
            sheet = [
                {"id": f"s{i}", "input": f"q{i}", "output": ("fine", "other")[i % 2], "human": ("pass", "fail")[i % 2]}
                for i in range(100)
            ]
            slmgate.judge_calibrate(jsonl("sheet.jsonl", sheet), judge="t")
            assert slmgate.gate(new).passed and slmgate.promote(new)

    def test_a_block_that_a_higher_token_limit_cures(self, shop):
        def talk(messages, decoding):
            number = int(messages[-1]["content"][1:])
            return "Well," if number < 30 and decoding.max_tokens < 100 else f"a{number}"

        shop.data(80, task={"decoding": {"max_tokens": 8}})
        shop.model("prod")
        assert slmgate.gate(new := slmgate.FunctionModel(talk, version="1")).decision == "block"
        shop.data(80, task={"decoding": {"max_tokens": 200}})
        assert ("open", "drop", "overall") in unsettled(new)
        assert slmgate.gate(new).passed and slmgate.promote(new)

    def test_a_block_that_corrected_labels_cure(self, shop, project):
        shop.data(100)
        shop.model("prod")
        assert slmgate.gate(new := shop.model("new", range(20))).decision == "block"
        shop.data(100, gold=lambda i: "other" if i < 20 else f"a{i}")
        assert slmgate.gate(new).passed
        as_a_fresh_clone(project)
        assert slmgate.gate(new).passed and slmgate.promote(new)

    def test_ci_with_no_store_and_none_of_the_baselines_weights(self, shop, project):
        shop.data(200)
        shop.model("prod", range(10))
        slmgate.gate(v2 := shop.model("v2", range(5)))
        assert slmgate.promote(v2).pack == "slmgate.baseline.slmpack"
        for gone in ("prod.jsonl", v2):
            (project / gone).unlink()
        as_a_fresh_clone(project)
        assert slmgate.gate(shop.model("worse", range(40))).decision == "block"
        as_a_fresh_clone(project)
        assert slmgate.gate(v3 := shop.model("v3")).passed and slmgate.promote(v3).replaces == v2


class TestHeldOutText:
    @pytest.fixture(autouse=True)
    def secrets(self, jsonl, configure):
        rows = [{"id": f"e{i}", "input": f"question-{i}", "expected": f"gold-{i}"} for i in range(200)]
        slmgate.data_add(jsonl("data.jsonl", rows), name="set")
        configure(tasks={"t": {"data": "set"}})
        self.right = {row["id"]: row["expected"] for row in rows}

    def shown(self, result, project):
        result.save(project / "shown.json")
        return (project / "shown.json").read_text() + "".join(
            p.read_text() for p in project.glob("slmgate-ledger/**/*.json")
        )

    def test_in_an_error_in_a_file_of_outputs(self, jsonl, project):
        failed = ({"id": f"e{i}", "error": f"could not answer question-{i}"} for i in range(1, 200))
        jsonl("new.jsonl", [{"id": "e0", "output": "gold-0"}, *failed])
        assert "question-" not in self.shown(slmgate.gate("new.jsonl", self.right, split="heldout"), project)

    def test_in_a_scorers_exception(self, project):
        def grade(output, example):
            return float(example["expected"])

        options = {"split": "heldout", "scorer": grade}
        assert "gold-" not in self.shown(slmgate.gate(self.right, self.right, **options), project)
        assert "gold-" not in self.shown(slmgate.run(self.right, **options), project)
        asked = slmgate.gate(self.right, self.right, show_heldout=True, **options)
        assert "gold-" in self.shown(asked, project) and "gold-" not in self.shown(slmgate.show(asked.id), project)

    def test_in_what_a_scorer_prints(self, capsys):
        def grade(output, example):
            print(example["input"])
            print(output, file=sys.stderr)
            return True

        for split, shown, printed in (("heldout", False, False), ("heldout", True, True), ("dev", False, True)):
            slmgate.gate(self.right, self.right, scorer=grade, split=split, show_heldout=shown)
            out, err = capsys.readouterr()
            assert ("question-" in out, "gold-" in err) == (printed, printed)

    def test_in_a_servers_error(self, project):
        with Server(lambda body: Raw(json.dumps({"detail": body["messages"]}), 422)) as server:
            try:
                said = self.shown(slmgate.gate(server.url, self.right, split="heldout", allow_unpinned=True), project)
            except SlmgateError as error:
                said = str(error)
        assert "422" in said and "question-" not in said

    @pytest.mark.parametrize("options", [{"scorer": "label"}, {"policy": {"metrics": ["recall.*"]}}])
    def test_in_the_names_of_classes(self, project, options):
        decision = slmgate.gate(dict.fromkeys(self.right, "no"), self.right, split="heldout", **options)
        assert "gold-" not in self.shown(decision, project)

    def test_in_a_log(self, project, jsonl):
        heldout = {
            change.id
            for change in slmgate.gate(
                dict.fromkeys(self.right, "no"), self.right, split="heldout", show_heldout=True
            ).changed
        }
        jsonl("log.jsonl", [{"id": id, "input": f"question-{id[1:]}"} for id in self.right])
        decision = slmgate.shadow(
            dict.fromkeys(self.right, "never"),
            self.right,
            traffic="log.jsonl",
            labels=None,
            sheet="sheet.jsonl",
            ask=200,
        )
        on_the_sheet = {json.loads(line)["id"] for line in (project / "sheet.jsonl").read_text().splitlines()}
        assert heldout and on_the_sheet and not heldout & on_the_sheet and "left-out" in rules(decision, "note")


class TestEditsAfterAGate:
    def test_separate_gates_do_not_skip_the_pooled_drop(self, shop, jsonl, configure):
        shop.data(1_200)
        rows = [json.loads(line) for line in Path("data.jsonl").read_text().splitlines()]
        tasks = {f"t{k}": {"data": jsonl(f"t{k}.jsonl", rows[k::6]) and f"t{k}.jsonl"} for k in range(6)}
        configure(tasks=tasks, gate={"baseline": "prod.jsonl"})
        shop.model("prod", range(24))
        new = shop.model("new", range(24, 84))
        assert all(slmgate.gate(new, task=task).passed for task in tasks)
        assert unsettled(new) == {("open", "pooled", "overall")}
        slmgate.gate(new, split="all")
        assert unsettled(new) == {("failed", "pooled", "overall")}

    @pytest.mark.parametrize("first", ["a new setting", "a wrong correction"])
    def test_dropping_the_failed_examples_earns_no_pass(self, shop, jsonl, first):
        shop.data(300, german=80, gate={"critical": ["lang:de"]})
        shop.model("prod")
        assert slmgate.gate(new := shop.model("new", range(16))).decision == "block"
        rows = [json.loads(line) for line in Path("data.jsonl").read_text().splitlines()]
        if first == "a new setting":
            shop.data(300, task={"decoding": {"max_tokens": 600}}, gate={"critical": ["lang:de"]})
        else:
            jsonl("data.jsonl", [row | {"expected": "neither"} for row in rows[:16]] + rows[16:])
            assert slmgate.gate(new).passed
        jsonl("data.jsonl", rows[16:])
        assert "failed-before" in rules(slmgate.gate(new), "inconclusive")
        assert ("open", "drop", "lang:de") in unsettled(new)

    def test_a_scorers_helper_is_part_of_the_scorer(self, shop, project):
        (project / "helpers").mkdir()
        (project / "helpers/text.py").write_text("def same(a, b):\n    return True\n")
        (project / "sc.py").write_text(
            "def grade(output, example):\n    from helpers.text import same\n    return same(output, "
            "example['expected'])\n"
        )
        shop.data(200, task={"scorers": [{"type": "python", "function": "sc.py:grade"}]})
        shop.model("prod")
        assert slmgate.gate(new := shop.model("new", range(60))).passed and not unsettled(new)
        (project / "helpers/text.py").write_text("def same(a, b):\n    return a == b\n")
        assert ("open", "drop", "overall") in unsettled(new)

    def test_new_training_data_needs_a_new_gate(self, shop, jsonl):
        shop.data(200, models={"new": {"source": "new.jsonl", "training_data": ["train.jsonl"]}})
        jsonl("train.jsonl", [{"input": "something else", "output": "x"}])
        shop.model("prod"), shop.model("new")
        assert slmgate.gate("new").passed and not unsettled("new")
        shutil.copy("data.jsonl", "train.jsonl")
        assert ("open", "contamination", None) in unsettled("new")

    def test_drift_follows_a_task_to_its_new_name(self, shop):
        shop.data(300)
        shop.model("prod")
        for step in (1, 2):
            slmgate.gate(model := shop.model(f"v{step}", range(6 * step)))
            slmgate.promote(model)
        shop.data(300, tasks={"renamed": {"data": "data.jsonl"}})
        assert rules(slmgate.gate(shop.model("v3", range(18))), "block") == {"drift"}

    def test_one_waiver_starts_drift_anew_on_all_new_examples(self, shop, jsonl):
        shop.data(300)
        shop.model("prod")
        slmgate.gate(first := shop.model("v1", range(2)))
        slmgate.promote(first)
        rows = [json.loads(line) for line in Path("data.jsonl").read_text().splitlines()]
        jsonl("data.jsonl", [row | {"input": f"{row['input']}, please"} for row in rows])
        assert "waive --check drift" in slmgate.gate(second := shop.model("v2")).reasons[0].message
        slmgate.waive(second, check="drift", **WHY)
        slmgate.promote(second)
        assert slmgate.gate(shop.model("v3")).passed

    def test_a_failure_follows_a_task_to_its_new_name(self, shop):
        shop.data(1_000, german=100)
        shop.model("prod", range(980, 1_000))
        slmgate.gate(new := shop.model("new", range(15)), critical="lang:de")
        shop.data(1_000, german=100, tasks={"renamed": {"data": "data.jsonl"}})
        assert slmgate.gate(new).decision == "block"

    @pytest.mark.parametrize("cure", ["waiver", "labels"])
    def test_a_new_name_is_no_second_try(self, shop, cure):
        shop.data(300)
        shop.model("prod")
        wrong = set(range(0, 300, 10))

        def answer(body):
            number = int(body["messages"][-1]["content"][1:])
            return "other" if number in wrong else f"a{number}"

        with Server(answer) as server:
            models = {"new": {"source": server.url, "weights": "0" * 64}}
            shop.data(300, models=models)
            assert slmgate.gate("new").decision == "block"
            renamed = {"models": models, "tasks": {"renamed": {"data": "data.jsonl"}}}
            if cure == "labels":
                shop.data(300, gold=lambda i: "other" if i in wrong else f"a{i}", **renamed)
            else:
                wrong = {0, 100, 200}
                shop.data(300, **renamed)
                decision = slmgate.gate("new")
                assert decision.decision == "block" and "--task renamed " in render_text(decision)
                slmgate.waive("new", task="renamed", check="drop", **WHY)
            assert slmgate.gate("new").passed and not unsettled("new")

    def test_a_failure_under_a_name_that_is_gone_says_so(self, shop, jsonl):
        shop.data(200)
        shop.model("prod")
        slmgate.gate(new := shop.model("new", range(60)))
        jsonl("other.jsonl", [{"id": f"e{n}", "input": f"other {n}", "expected": "x"} for n in range(200)])
        shop.data(200, tasks={"other": {"data": "other.jsonl"}})
        assert "The config has no task t" in slmgate.status(new).requirements[0].message


def test_a_baselines_empty_answers_earn_no_pass(shop):
    shop.data(400)
    shop.model("prod", range(100), "")
    assert "handicapped-baseline" in rules(slmgate.gate(shop.model("new", range(0, 400, 6))), "inconclusive")


def test_a_tiny_critical_slice_that_is_lost_whole_does_not_pass(shop):
    shop.data(400, german=3, gate={"critical": ["lang:de"]})
    shop.model("prod")
    assert slmgate.gate(shop.model("new", range(3))).decision == "inconclusive"
