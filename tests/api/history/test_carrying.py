"""Exports and packs."""

import csv
import gzip
import json

import pytest

import slmgate

AWKWARD = ["=1+1", " padded ", "", "007", "a\r\nb", "null", "\x1b[2J", "Grüße"]


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_an_export_reads_back_as_the_same_outputs_and_scores(cli, jsonl, project, suffix):
    jsonl(
        "data.jsonl",
        [
            {"id": f"{text}{n}".strip(), "input": str(n), "expected": "007"}
            for n, text in enumerate(["=", "0", *"abcdef"])
        ],
    )
    ids = [json.loads(line)["id"] for line in (project / "data.jsonl").read_text().splitlines()]
    jsonl("m.jsonl", [{"id": id, "output": text} for id, text in zip(ids, AWKWARD, strict=True)])
    (run,) = slmgate.run("m.jsonl", data="data.jsonl").runs
    cli("export", run.id, "-o", f"out.{suffix}")
    (again,) = slmgate.run(f"out.{suffix}", data="data.jsonl").runs
    assert [row["output"] for row in slmgate.export(again.id)] == AWKWARD
    compared = slmgate.compare(run.id, f"out.{suffix}")
    assert (compared.rows[0].n, compared.rows[0].missing, compared.changed) == (8, 0, [])
    if suffix == "csv":
        with (project / "out.csv").open(encoding="utf-8-sig", newline="") as file:
            assert not any(cell.startswith("=") for row in csv.reader(file) for cell in row)


@pytest.fixture
def packed(checkpoints, project, monkeypatch):
    """The first checkpoint's run as a pack, and then an empty store and no trace of its model."""
    slmgate.pack(slmgate.run("v1").runs[0].id, output="v1.slmpack")
    (project / "v1.jsonl").unlink()
    monkeypatch.setenv("SLMGATE_HOME", str(project / "fresh"))
    return project / "v1.slmpack"


def test_a_pack_is_a_baseline_on_a_fresh_machine_and_merges_once(cli, packed):
    assert cli("gate", "v7", "--baseline", packed, "--json", status=1).json["baseline"]["model"] == "v1"
    cli("unpack", packed)
    assert [run.model for run in slmgate.list_runs().runs] == ["v1", "v7"]


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda text: text[: len(text) // 2], "is damaged"),
        (lambda text: text.replace(b'"format":1', b'"format":99'), "Upgrade slmgate"),
        (lambda text: text.replace(b"EUR", b"USD", 1), "checksum"),
        (lambda text: text.replace(b'"run":{"id":"', b'"run":{"id":"../../'), "not the hash of its manifest"),
    ],
)
def test_a_damaged_pack_merges_nothing(cli, packed, damage, said):
    packed.write_bytes(gzip.compress(damage(gzip.decompress(packed.read_bytes()))))
    assert said in cli("unpack", packed, status=2).stderr
    assert slmgate.list_runs().runs == []


def test_names_in_a_pack_are_never_paths(cli, packed, project):
    text = gzip.decompress(packed.read_bytes()).replace(b'"model":"v1","task":"t"', b'"model":"../out","task":"../out"')
    packed.write_bytes(gzip.compress(text))
    before = set(project.iterdir())
    assert cli("unpack", packed, "--json").json["runs"][0]["model"] == "../out"
    assert set(project.iterdir()) - before == {project / "fresh"}
