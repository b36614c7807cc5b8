"""A caller and two workers on three hosts that share no project folder."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from support.cluster import DaskCluster, runtimes, until
from support.hosts import hosts
from support.stores import stored_generations
from support.tiny_models import saved, tiny_model

pytestmark = pytest.mark.weights

CONFIG = """
defaults:
  transformers: {dtype: float32, concurrency: 4, threads: 1}
tasks:
  written: {data: data.jsonl, decoding: {max_tokens: 4}}
  chosen: {data: data.jsonl, choose: labels}
"""
ROWS = [{"input": f"{f'Passage {n % 3}. ' * 9}Question {n}", "expected": "xy"[n % 2]} for n in range(24)]


def answers(folder):
    found = {key: json.loads(body) for key, body in stored_generations(folder / ".slmgate").items()}
    sums = [total for key in sorted(found) for total in found[key].get("likelihoods", {}).get("log_likelihoods", ())]
    return {key: answer["text"] for key, answer in found.items()}, sums


def test_hosts_with_their_own_copies_give_the_local_run(cli, project, tmp_path_factory):
    pytest.importorskip("distributed", reason="the dask extra is not installed")
    root, local = tmp_path_factory.mktemp("disks"), tmp_path_factory.mktemp("local")
    disks = [root / name for name in ("caller", "first", "second")]
    saved(tiny_model("llama"), local / "model")
    for disk in disks:
        shutil.copytree(local / "model", disk / "model")
    for folder in (local, disks[0]):
        (folder / "slmgate.yaml").write_text(CONFIG)
        (folder / "data.jsonl").write_text("\n".join(map(json.dumps, ROWS)))

    with (
        hosts(disks, project) as (caller, *others),
        closing(DaskCluster(tmp_path_factory.mktemp("dask"), caller)) as cluster,
        ThreadPoolExecutor(1) as pool,
    ):
        workers, loaded = [cluster.worker(host=host) for host in others], set()
        command = ("run", "model", "--cluster", cluster.address)
        spread = pool.submit(cli, *command, "--json", wrapper=caller.wrapper)
        until(lambda: loaded.update(filter(runtimes, workers)) or spread.done(), 300)
        runs = spread.result().json["runs"]
        assert loaded == set(workers)

        saved(tiny_model("llama", seed=1), disks[2] / "model")
        refusal = " ".join(cli(*command, wrapper=caller.wrapper, status=2).stderr.split())
        assert f"On tcp://{others[1].address}:" in refusal
        assert "weights_sha256" in refusal

    assert [run["id"] for run in runs] == [run["id"] for run in cli("run", "model", "--json", cwd=local).json["runs"]]
    (texts, sums), (local_texts, local_sums) = answers(disks[0]), answers(local)
    assert (texts, len(texts), len(sums)) == (local_texts, 48, 48)
    assert sums == pytest.approx(local_sums, abs=1e-3)
    assert not any((disk / ".slmgate").exists() for disk in (project, *disks[1:]))
