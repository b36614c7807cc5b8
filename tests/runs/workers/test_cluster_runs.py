"""Real weights on a real scheduler with two worker processes."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from support.checkpoints import variant
from support.cluster import DaskCluster, runtimes, until
from support.stores import stored_generations

import slmgate
from slmgate.runs.workspace import Workspace

pytestmark = pytest.mark.weights

CAPITALS = {
    "France": "Paris", "Italy": "Rome", "Spain": "Madrid", "Japan": "Tokyo", "Peru": "Lima", "Kenya": "Nairobi",
    "Norway": "Oslo", "Egypt": "Cairo", "Bhutan": "Thimphu", "Palau": "Ngerulmud", "Cuba": "Havana", "Mali": "Bamako",
}  # fmt: skip
CONFIG = """
models:
  small: {{source: {small}}}
  other: {{source: other}}
defaults:
  transformers: {{dtype: float32, concurrency: 2, chat_template: plain}}
tasks:
  capitals: {{data: capitals.csv, scorers: [{{type: check, match: substr}}], decoding: {{max_tokens: 4}}}}
"""


@pytest.fixture(scope="module")
def config(small_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("capitals")
    rows = [f"The capital of {country} is called,{city}" for country, city in CAPITALS.items()]
    (folder / "capitals.csv").write_text("\n".join(["input,expected", *rows]))
    variant(small_model, folder / "other", changes={"rms_norm_eps": 10.0})
    (folder / "slmgate.yaml").write_text(CONFIG.format(small=small_model))
    return folder / "slmgate.yaml"


@pytest.fixture(scope="module")
def local(config):
    (run,) = slmgate.run("small", task="capitals", config=config).runs
    assert 0 < run.metrics["score"] < 1
    return {"id": run.id, "metrics": run.metrics, "outputs": outputs(config.parent / ".slmgate")}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    pytest.importorskip("distributed", reason="the dask extra is not installed")
    with closing(DaskCluster(tmp_path_factory.mktemp("dask"))) as started:
        started.pair = [started.worker(), started.worker()]
        yield started


@pytest.fixture
def watched(cli, project, config, cluster):
    """Runs a command on the cluster and a fresh store. `.loads` has each worker's runtime processes over that time."""

    def run(*arguments, midway=None):
        loads = [set() for _ in cluster.pair]

        def look():
            for seen, worker in zip(loads, cluster.pair, strict=True):
                seen |= runtimes(worker)
                assert len(runtimes(worker)) <= 1
            return command.done() or (midway and all(loads) and outputs(project))

        options = ("--task", "capitals", "--config", config, "--cluster", cluster.address, "--json")
        with ThreadPoolExecutor(1) as pool:
            command = pool.submit(cli, *arguments, *options, env={"SLMGATE_HOME": str(project)})
            until(look, 300)
            if midway:
                midway()
        command.result().loads = loads
        until(lambda: not any(map(runtimes, cluster.pair)))
        return command.result()

    return run


def outputs(store):
    return {key: json.loads(body)["text"] for key, body in stored_generations(store).items()}


def test_two_workers_give_the_local_run(local, watched, project):
    done = watched("run", "small")
    (run,) = done.json["runs"]
    assert {"id": run["id"], "metrics": run["metrics"], "outputs": outputs(project)} == local
    assert (run["generated"], run["errors"]) == (len(CAPITALS), 0)
    assert [len(seen) for seen in done.loads] == [1, 1]

    again = watched("run", "small")
    assert (again.json["runs"][0]["reused"], again.loads) == (len(CAPITALS), [set(), set()])


def test_checkpoints_run_side_by_side(local, watched):
    done = watched("run", "small", "other")
    small, other = done.json["runs"]
    assert (small["id"], small["metrics"]) == (local["id"], local["metrics"])
    assert other["metrics"]["score"] < small["metrics"]["score"]
    assert [(run["generated"], run["reused"]) for run in (small, other)] == [(len(CAPITALS), 0)] * 2
    assert sum(map(len, done.loads)) < 4


def test_prompts_and_probabilities_come_from_a_worker(config, cluster):
    with Workspace({"task": "capitals", "config": config, "cluster": cluster.address}) as opened:
        model, (task,) = opened.model("small"), opened.tasks
        prompt = model.backend.render(model.requests(task, task.examples)[0])
        tokens = model.backend.tokenize(f"{prompt.text} Paris")
        assert model.backend.log_probabilities(tokens, prompt.token_count).argmax() == tokens[-1]
        assert sorted(len(runtimes(worker)) for worker in cluster.pair) == [0, 1]
    until(lambda: not any(map(runtimes, cluster.pair)))


def test_a_worker_killed_midway_costs_nothing(local, watched, project, cluster):
    def kill():
        cluster.kill(cluster.pair[0])
        assert 0 < len(outputs(project)) < len(CAPITALS)

    done = watched("run", "small", midway=kill)
    (run,) = done.json["runs"]
    assert {"id": run["id"], "metrics": run["metrics"], "outputs": outputs(project)} == local
    assert "Its batch will be run again" in done.stderr
