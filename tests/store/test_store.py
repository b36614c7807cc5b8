import os
import resource
import shutil
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from support.server import Server
from support.stores import is_sound, stored_generations

N = 2000
GATE = ("gate", "new.jsonl", "--baseline", "old.jsonl", "--data", "data.jsonl", "--json")


@pytest.fixture
def store(project, echoes, jsonl):
    echoes(N)
    jsonl("old.jsonl", [{"id": f"e{i}", "output": f"q {i}" if i else "no"} for i in range(N)])
    jsonl("new.jsonl", [{"id": f"e{i}", "output": f"q {i}"} for i in range(N)])
    return project / ".slmgate"


def test_four_gates_at_once_on_a_new_store(cli, store):
    with Server() as server, ThreadPoolExecutor(4) as threads:
        served = ("gate", server.url, *GATE[2:], "--allow-unpinned")
        decisions = [done.json for done in threads.map(lambda arguments: cli(*arguments), [GATE, GATE, GATE, served])]
    assert decisions[0] == decisions[1] == decisions[2]
    assert decisions[3]["rows"] == decisions[0]["rows"]
    assert len(stored_generations(store)) == 3 * N
    assert is_sound(store)


@pytest.mark.parametrize("room", [0, 40_000, 900_000])
def test_a_disk_that_fills_up_loses_nothing_stored(cli, store, room):
    def cap():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    assert "cannot be used" in cli(*GATE, status=3, preexec_fn=cap, env={"PYTHONDONTWRITEBYTECODE": "1"}).stderr
    kept = stored_generations(store)
    assert cli(*GATE).json["decision"] == "pass"
    assert kept.items() <= stored_generations(store).items()
    assert is_sound(store)


def test_a_read_only_store(cli, store):
    cli("run", "old.jsonl", "--data", "data.jsonl")
    before = (store / "store.sqlite").read_bytes()
    for path in (*store.iterdir(), store):
        path.chmod(0o555)
    # Root writes whatever the mode says, unless it gives up that right.
    unprivileged = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"] if os.geteuid() == 0 else []
    if unprivileged and (not shutil.which("setpriv") or subprocess.run([*unprivileged, "true"]).returncode):
        pytest.skip("root cannot give up its right to write here")
    said = cli(*GATE, status=3, wrapper=unprivileged).stderr
    assert "cannot be used" in said
    assert (store / "store.sqlite").read_bytes() == before


@pytest.mark.parametrize(
    "damage",
    [
        lambda b: b"not a database" * 99,
        lambda b: b[: len(b) // 2],
        lambda b: b.replace(b'{"text":"q 7"}', b'{"text":"q 7"{'),
    ],
)
def test_a_corrupt_store_is_named_and_left_as_it_is(cli, store, damage):
    cli(*GATE)
    file = store / "store.sqlite"
    file.write_bytes(damaged := damage(file.read_bytes()))
    assert f"The store {file} cannot be used" in cli(*GATE, status=3).stderr
    assert file.read_bytes() == damaged


def test_a_store_from_a_newer_version_is_left_as_it_is(cli, store):
    cli(*GATE)
    with closing(sqlite3.connect(store / "store.sqlite")) as db:
        db.execute("PRAGMA user_version = 99")
    before = (store / "store.sqlite").read_bytes()
    assert "Upgrade slmgate" in cli(*GATE, status=3).stderr
    assert (store / "store.sqlite").read_bytes() == before
