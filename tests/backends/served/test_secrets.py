import gzip
import json

import pytest
from support.server import Raw, Server, prompt_of

KEY = "sk-4f9Qx7Lm2Zt8Vb1Nc6Hd"
WAYS = {
    "default variable": lambda url: ({"source": url}, {"SLMGATE_API_KEY": KEY}),
    "named variable": lambda url: ({"source": url, "api_key_env": "MINE"}, {"MINE": KEY}),
    "header": lambda url: ({"source": url, "headers": {"X-Api-Key": KEY}}, {}),
    "password": lambda url: ({"source": url.replace("//", f"//me:{KEY}@")}, {}),
    "query": lambda url: ({"source": f"{url}?key={KEY}"}, {}),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_key_is_in_no_store_report_pack_or_message(cli, configure, echoes, project, way):
    def leak(body):
        told = f"{KEY} {json.dumps(server.headers[-1])}"
        return {"q 1": Raw(f"bad key {told}", 401), "q 2": f"I was sent {told}"}.get(prompt_of(body), prompt_of(body))

    echoes(5)
    with Server() as prod, Server(leak) as server:
        keys, env = WAYS[way](server.url)
        configure(models={"prod": {"source": prod.url}, "new": keys}, tasks={"t": {"data": "data.jsonl"}})
        gate = ("gate", "new", "--baseline", "prod", "--allow-unpinned")
        reports = ("--html", "r.html", "--markdown", "r.md", "--junit", "r.xml")
        done = [cli(*gate, *reports, env=env, status=3), cli(*gate, "--json", env=env, status=3)]
        if len(keys) == 1:
            done.append(cli("run", keys["source"], "--allow-unpinned", "--json", env=env, status=3))
    done.append(cli("pack", *done[1].json["candidate"]["runs"], "-o", "r.slmpack"))
    (project / "slmgate.yaml").unlink()
    files = [path.read_bytes() for path in project.rglob("*") if path.is_file()]
    files.append(gzip.decompress((project / "r.slmpack").read_bytes()))
    assert "[redacted]" in done[1].stdout
    assert not any(KEY in one.stdout + one.stderr for one in done)
    assert not any(KEY.encode() in content for content in files)


def test_the_key_reaches_the_server_and_a_missing_one_is_named(cli, configure, echoes):
    echoes(1)
    with Server() as server:
        configure(models={"m": {"source": server.url, "api_key_env": "MINE", "unpinned": True}})
        assert "MINE is not set" in cli("run", "m", "--data", "data.jsonl", status=2).stderr
        cli("run", "m", "--data", "data.jsonl", env={"MINE": KEY})
    assert {name.lower(): value for name, value in server.headers[0].items()}["authorization"] == f"Bearer {KEY}"
