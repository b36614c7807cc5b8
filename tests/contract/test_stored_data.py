"""Each `format-N` folder was written by the release that brought that format. It is never written again."""

import json
import shutil
from pathlib import Path

import msgspec
import pytest

import slmgate


@pytest.fixture(params=sorted(Path(__file__).parent.glob("format-*")), ids=lambda folder: folder.name)
def written(request, project):
    """What that release exported of each run."""
    shutil.copytree(request.param, project, dirs_exist_ok=True)
    (project / "store").rename(project / ".slmgate")
    return json.loads((project / "exports.json").read_text(encoding="utf-8"))


def holds(today, then):
    return all(new.items() >= old.items() for new, old in zip(today, then, strict=True))


def test_the_store_opens_whole(written):
    assert [run.id for run in slmgate.list_runs().runs] == list(written)
    for run, rows in written.items():
        assert holds(slmgate.export(run, show_heldout=True), rows)
        assert slmgate.show(run).run.manifest.run_id == run
    assert slmgate.sql("SELECT count(*) AS n FROM outcomes").rows == [{"n": sum(map(len, written.values()))}]


def test_its_outputs_are_reused_and_its_decisions_hold(written):
    assert slmgate.run("new").runs[0].generated == 0
    assert slmgate.promote("new").model == "new"


def test_the_datasets_keep_their_hashes(written):
    assert [(one.version, one.problem) for one in slmgate.data_verify().datasets] == [(1, None), (2, None)]


def test_the_lock_names_the_baseline(written):
    assert slmgate.gate("old").baseline.model == "new"


def test_the_pack_opens_whole(written, project):
    shutil.rmtree(project / ".slmgate")
    assert [run.id for run in slmgate.unpack("runs.slmpack").runs] == list(written)
    assert all(holds(slmgate.export(run, show_heldout=True), rows) for run, rows in written.items())


def contains(today, then):
    """Later releases may add keys at any depth."""
    if isinstance(then, dict):
        return all(key in today and contains(today[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(today) == len(then) and all(map(contains, today, then))
    return today == then


def test_the_ledger_opens_whole(written, project):
    entries = slmgate.decisions().decisions
    assert entries[-1].candidate == "new"
    if (project / "decisions.json").exists():  # Format 1 kept only each ruling.
        shown = msgspec.json.decode(msgspec.json.encode([slmgate.show(entry.id) for entry in entries]))
        assert contains(shown, json.loads((project / "decisions.json").read_text(encoding="utf-8")))
        assert slmgate.promote("new").waivers[0].by == "release team"
