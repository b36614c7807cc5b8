import pytest

from slmgate.config.loading import load_config
from slmgate.errors import ConfigError

WORKING = """\
models:
  prod: {source: prod.jsonl}
tasks:
  route:
    data: route.jsonl
"""


@pytest.fixture
def configure(project, jsonl):
    jsonl("route.jsonl", [{"id": "a", "input": "Pay?", "expected": "no"}])
    jsonl("prod.jsonl", [{"id": "a", "output": "no"}])
    return lambda text: (project / "slmgate.yaml").write_text(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (WORKING + "    sytem: Hi\n", "line 6: tasks.route.sytem: unknown key. Did you mean 'system'?"),
        (WORKING + "    decoding: {max_token: 5}\n", "decoding.max_token: unknown key. Did you mean 'max_tokens'?"),
        (WORKING + "gates: {}\n", "line 6: gates: unknown key. Did you mean 'gate'?"),
        (WORKING + "gate:\n  max_drops: 0.1\n", "line 7: gate.max_drops: unknown key. Did you mean 'max_drop'?"),
        (WORKING + "gate:\n  max_drop: 2\n", "line 7: gate.max_drop: expected `float` <= 1.0"),
        (WORKING + "gate:\n  max_drop: .nan\n", "line 7: gate.max_drop: expected `float`"),
        (WORKING + "gate:\n  min_slice: many\n", "line 7: gate.min_slice: expected `int`, got `str`"),
        (WORKING + "gate:\n  strict: no\n", "line 7: gate.strict: expected `bool`, got `str`"),
        (WORKING + "    data: other.jsonl\n", "line 6: tasks.route.data: the key is repeated"),
        (WORKING + "    prompt: {{ input }}\n", "needs quotes"),
        (WORKING + "    prompt: Route it.\n", "every example would get the same text"),
        (WORKING + "    prompt: '{{ inptu }}'\n", "line 6: tasks.route.prompt: it fails on example 'a'"),
        (WORKING + "    constrain: true\n", "it needs a `schema`"),
        (WORKING + "    scorers: [exatc]\n", "Did you mean 'exact'?"),
        (WORKING + "\tsystem: Hi\n", "line 6: not valid YAML"),
        (WORKING + "defaults: {llama.cpp: {}}\n", "unknown backend. Did you mean 'llamacpp'?"),
        (WORKING.replace("prod.jsonl", "prod.jsonl, unpined: true"), "Did you mean 'unpinned'?"),
        (WORKING.replace("prod.jsonl", "prod.jsonl, tasks: {rout: {}}"), "Did you mean 'route'?"),
    ],
)
def test_a_mistake_is_named_with_its_line(cli, configure, text, message):
    configure(text)
    said = cli("run", "prod", status=2).stderr
    assert "slmgate.yaml" in said
    assert message in said


def test_values_that_yaml_would_retype_stay_as_they_were_typed(configure):
    configure(
        "models:\n  1.10: {source: x, revision: 007}\n  no: {source: y}\n"
        "tasks:\n  t: {data: d, system: 2026-01-01, decoding: {stop: [no, on, 1e3, 12:30], temperature: 0.70}}\n"
        "gate: {baseline: 1.10, critical: [NO], max_drop: 1e-2}\n"
    )
    config = load_config()
    assert list(config.models) == ["1.10", "no"]
    assert config.models["1.10"].options == {"revision": "007"}
    assert config.tasks["t"].system == "2026-01-01"
    assert config.tasks["t"].decoding.stop == ("no", "on", "1e3", "12:30")
    assert config.tasks["t"].decoding.temperature == 0.7
    assert (config.gate.baseline, config.gate.critical, config.gate.max_drop) == ("1.10", ("NO",), 0.01)


def test_anchors_merge_and_endless_ones_are_refused(configure):
    configure("models:\n  a: &a {source: x, threads: 1}\n  b: {<<: *a, threads: 2}\n")
    assert (load_config().models["b"].source, load_config().models["b"].options) == ("x", {"threads": 2})
    configure("x0: &x0 [1]\n" + "".join(f"x{n + 1}: &x{n + 1} [*x{n}, *x{n}]\n" for n in range(40)))
    with pytest.raises(ConfigError, match="more than"):
        load_config()


def test_the_config_is_found_above_and_its_paths_and_store_are_beside_it(cli, configure, project):
    configure(WORKING)
    (below := project / "a/b").mkdir(parents=True)
    assert cli("run", "prod", "--json", cwd=below).json["runs"][0]["metrics"] == {"score": 1}
    assert (project / ".slmgate/store.sqlite").exists()
    cli("run", "prod", env={"SLMGATE_HOME": str(project / "elsewhere")})
    assert (project / "elsewhere/store.sqlite").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_is_the_same(configure, project, encoding):
    text = WORKING + "    system: |\n      Grüße\n      dich\n"
    (project / "slmgate.yaml").write_text(text, encoding=encoding, newline="\r\n")
    assert load_config().tasks["route"].system == "Grüße\ndich\n"
