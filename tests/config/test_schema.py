import json
from pathlib import Path

import jsonschema_rs
import pytest
import yaml

from slmgate.config.loading import load_config

PUBLISHED = Path(__file__).parents[2] / "slmgate.schema.json"
EXAMPLE = """
models:
  prod: {source: models/v6.Q4_K_M.gguf}
  candidate: {source: checkpoints/v7, dtype: bfloat16, training_data: train.jsonl}
  served: {source: "http://127.0.0.1:8000/v1", name: support-3b, weights: checkpoints/v7, concurrency: 32}
  recorded: {source: outputs/v5.jsonl}
  tuned: {base: checkpoints/v7, adapter: adapters/v8}
  reworded: {source: models/v6.Q4_K_M.gguf, backend: llamacpp, tasks: {tickets: {system: Route it.}}}
defaults:
  llamacpp: {context: 4096}
tasks:
  tickets:
    data: tickets@3
    prompt: "Ticket: {{ input }}"
    fewshot: shots.jsonl
    decoding: {max_tokens: 64}
    schema: ticket.schema.json
    constrain: true
    scorers: [{type: fields, fields: {queue: exact, order_id: exact, total: number}}]
    gate: {max_drop: 0.05}
  sums: {data: sums.jsonl, scorers: [number]}
suites:
  fast: {tasks: [smoke, tickets], limit: 300}
  full: {tasks: [smoke, tickets], split: all, canary: [hellaswag, arc_easy]}
gate: {baseline: prod, critical: ["lang:de", "tier:*"], floors: {schema_valid: 0.995}}
device:
"""


@pytest.fixture(scope="module")
def validator():
    return jsonschema_rs.validator_for(json.loads(PUBLISHED.read_bytes()))


def test_the_published_schema_is_current(cli):
    current = json.loads(cli("schema").stdout) == json.loads(PUBLISHED.read_bytes())
    assert current, f"run: slmgate schema > {PUBLISHED.name}"


def test_it_accepts_what_slmgate_accepts(validator, project):
    (project / "slmgate.yaml").write_text(EXAMPLE)
    assert len(load_config().models) == 6
    validator.validate(yaml.safe_load(EXAMPLE))


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("suites:", "suits:"),
        ("dtype:", "dtpye:"),
        ("context: 4096", "context: wide"),
        ("backend: llamacpp", "backend: llamacpp, dtype: bfloat16"),
        ("{source: outputs/v5.jsonl}", "{}"),
        ("{system:", "{data:"),
        ("[number]", "[numbers]"),
        ("type: fields", "type: exact"),
        ("max_drop: 0.05", "max_drop: 5"),
    ],
)
def test_it_rejects_a_mistake(validator, right, wrong):
    assert not validator.is_valid(yaml.safe_load(EXAMPLE.replace(right, wrong)))
