"""A waiver accepts one finding of one candidate, up to the drop that was seen."""

import json
import shutil

import pytest
from support.scores import rules
from support.server import Server, prompt_of

import slmgate
from slmgate.errors import ConfigError, UsageError

WHY = {"reason": "German is served by another model.", "by": "release team"}


@pytest.fixture(autouse=True)
def german_drop(team):
    """`bad` loses 10 points in German, which blocks there and not overall."""
    team.record("prod")
    team.record("bad", range(12))
    team.write(gate={"baseline": "prod", "critical": ["lang:*"], "slices": {"overall": {"max_drop": 0.3}}})


def test_it_turns_the_block_into_a_warning_in_every_report_and_the_lock(cli, project):
    slmgate.gate("bad")
    waiver = cli("waive", "bad", "--slice", "lang:de", "--reason", WHY["reason"], "--by", WHY["by"], "--json").json
    assert (waiver["rule"], waiver["slice"], waiver["drop"]) == ("critical-regression", "lang:de", 0.1)
    shutil.rmtree(project / ".slmgate")  # The committed file is all that CI has.
    printed = cli("gate", "bad", "--html", "r.html", "--markdown", "r.md", "--junit", "r.xml").stdout
    for report in (" ".join(printed.split()), *(path.read_text() for path in project.glob("r.*"))):
        assert "release team" in report and "served by another model" in report
    cli("promote", "bad")
    assert json.loads((project / "slmgate.lock").read_text())["waivers"] == [waiver]


def test_it_allows_the_promotion_without_another_gate_until_it_is_withdrawn(project):
    slmgate.gate("bad")
    slmgate.waive("bad", slice="lang:de", **WHY)
    slmgate.gate("bad")
    (project / "slmgate-ledger/waivers").rename(project / "withdrawn")
    with pytest.raises(UsageError, match=r"failed +t: drop"):
        slmgate.promote("bad")
    (project / "withdrawn").rename(project / "slmgate-ledger/waivers")
    assert slmgate.promote("bad").decision == "warn"


def test_the_next_model_gets_no_waiver(team):
    slmgate.gate("bad")
    slmgate.waive("bad", slice="lang:de", **WHY)
    slmgate.promote("bad")
    team.record("good", range(42))
    assert slmgate.gate("good").decision == "block"


def test_a_larger_drop_or_another_finding_blocks_again(team):
    wrong = set(range(12))
    with Server(lambda body: "no" if int(prompt_of(body).split()[-1]) in wrong else "yes") as server:
        team.write(models=team.config["models"] | {"live": {"source": server.url, "unpinned": True}})
        slmgate.gate("live")
        slmgate.waive("live", slice="lang:de", **WHY)
        assert slmgate.gate("live").decision == "warn"
        wrong.update(range(120, 132))
        assert {reason.slice for reason in slmgate.gate("live").reasons if reason.level == "block"} == {"lang:en"}
        wrong.add(12)
        assert "lang:de" in {reason.slice for reason in slmgate.gate("live").reasons if reason.level == "block"}


def test_a_floor_is_waived_by_its_rule(team):
    team.write(gate={"baseline": "prod", "max_drop": 0.2, "floors": {"score": 0.99}})
    assert rules(slmgate.gate("bad"), "block") == {"floor"}
    slmgate.waive("bad", rule="floor", **WHY)
    assert slmgate.gate("bad").decision == "warn"


def test_what_cannot_be_waived_is_refused_by_name(team, project):
    team.write(gate={"baseline": "prod", "critical": ["lang:*"]})
    team.record("bad", range(100))
    slmgate.gate("bad", early_stop=True)
    for model, arguments, said in [
        ("good", {"slice": "lang:de"}, "No block stands"),
        ("bad", {"slice": "lang:fr"}, "(?s)No block against bad fits.*--check drop"),
        ("bad", {}, "Say which requirement"),
        ("bad", {"slice": "lang:de", "reason": " "}, "needs a --reason"),
    ]:
        with pytest.raises(UsageError, match=said):
            slmgate.waive(model, **WHY | arguments)
    slmgate.gate("bad")
    with pytest.raises(UsageError, match="Several requirements fit"):
        slmgate.waive("bad", rule="critical-regression", **WHY)
    (project / "slmgate.waivers.json").write_text("<<<<<<< HEAD")
    with pytest.raises(ConfigError, match=r"slmgate\.waivers\.json cannot be read"):
        slmgate.gate("bad")
