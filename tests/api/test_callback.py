"""The callback in a real Trainer, on a tiny random model."""

import logging
import random
import runpy
import sys
from pathlib import Path

import pytest
from support.tiny_models import tiny_model, tiny_tokenizer
from support.training import make_trainer

import slmgate
from slmgate.data.loading import load_dataset
from slmgate.errors import DataError, UsageError

pytestmark = pytest.mark.weights

QUICK = {"max_tokens": 2, "policy": {"critical": ["lang:de"]}}


def trained(trainer, resume=None, **arguments):
    callback = slmgate.GateCallback(trainer, **QUICK | arguments)
    trainer.add_callback(callback)
    trainer.train(resume)
    return callback


def logged(trainer, key):
    return {entry["step"]: entry[key] for entry in trainer.state.log_history if key in entry}


def scripted(trainer, shares):
    """A baseline, and a scorer under which the model gets this share of the German examples right at each step."""

    def grade(output, example):
        number = int(example["id"][1:])
        return output == "baseline" or number % 2 == 0 or number < 200 * shares[trainer.state.global_step]

    return {"baseline": lambda messages: "baseline", "scorer": grade}


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_loss_is_the_same_with_and_without_the_callback(rows, checkpointing):
    import torch

    arguments = {"eval_strategy": "steps", "eval_steps": 3, "gradient_checkpointing": checkpointing}
    (plain := make_trainer(**arguments)).train()
    trainer = make_trainer(**arguments)
    callback = trained(trainer, data=rows[:8], every=2, scorer=lambda o, e: (random.random() + torch.rand(1)) < 3)
    assert [gated.step for gated in callback.history] == [2, 3, 4, 6]
    assert logged(trainer, "loss") == logged(plain, "loss")
    assert len(set(logged(plain, "loss").values())) == 6
    assert len({gated.decision.candidate.runs[0] for gated in callback.history}) == 4
    assert len({gated.decision.baseline.runs[0] for gated in callback.history}) == 1


def test_trls_own_metrics_are_the_same_with_and_without_the_callback(rows):
    import datasets
    import trl
    from huggingface_hub import constants

    assert constants.HF_HUB_DISABLE_TELEMETRY

    def sft_trainer():
        texts = datasets.Dataset.from_dict({"text": ["one text", "another text", "a third"]})
        steps = {"max_steps": 4, "logging_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 1e-2}
        quiet = {"save_strategy": "no", "use_cpu": True, "bf16": False, "disable_tqdm": True, "report_to": "none"}
        settings = trl.SFTConfig("out", **steps, **quiet)
        return trl.SFTTrainer(tiny_model("llama"), settings, train_dataset=texts, processing_class=tiny_tokenizer())

    (plain := sft_trainer()).train()
    callback = trained(trainer := sft_trainer(), data=rows[:8], every=1)
    assert [gated.step for gated in callback.history] == list(logged(trainer, "eval_gate/passed")) == [1, 2, 3, 4]
    for metric in ("loss", "entropy", "mean_token_accuracy"):
        assert logged(trainer, metric) == logged(plain, metric) != {}


def test_it_names_the_slice_stops_and_keeps_the_best_step(rows, project, caplog, mlflow):
    trainer = make_trainer(max_steps=9, report_to="mlflow")
    shares = [1, 0.2, 1, 0.99, 0.2, 0.2]
    with caplog.at_level(logging.WARNING, "slmgate"):
        callback = trained(trainer, data=rows, every=1, stop_after=2, **scripted(trainer, shares))
    assert [gated.decision.passed for gated in callback.history] == [False, True, True, False, False]
    assert trainer.state.global_step == 5
    assert any("step 4" in message and "lang:de" in message for message in caplog.messages)
    assert (callback.best.step, Path(callback.best.checkpoint)) == (2, Path("out/passing-2"))
    assert [path.parent.name for path in project.glob("out/passing-*/adapter_model.safetensors")] == ["passing-2"]
    assert logged(trainer, "eval_gate/data/lang.de/score/candidate") == dict(enumerate(shares[1:], 1))
    (run,) = mlflow.search_runs(search_all_experiments=True, output_format="list")
    assert run.data.metrics["eval_gate/data/lang.de/score/delta"] == pytest.approx(-0.8)
    assert slmgate.decisions().decisions == []


def test_the_baseline_runs_once_and_the_held_out_split_never(rows, jsonl):
    slmgate.data_add(jsonl("data.jsonl", rows[:40]), name="words", heldout=0.5)
    dev = {example.id for example in load_dataset("words", Path()).examples if example.split == "dev"}
    asked, graded = [], set()
    options = {"data": "words", "every": 3, "scorer": lambda output, example: graded.add(example["id"]) or 1}
    texts = [row["input"] for row in rows[:40] if row["id"] not in dev]
    trained(make_trainer(texts), baseline=lambda messages: asked.append(messages) or "", **options)
    assert (len(asked), graded) == (len(dev), dev)
    assert 0 < len(dev) < 40
    with pytest.raises(UsageError, match="only the dev split"):
        slmgate.GateCallback(make_trainer(), data="words", split="all")


def test_overlap_stops_the_training_before_the_first_step(rows):
    trainer = make_trainer(["other", "user\nword 1</s>assistant"])
    with pytest.raises(DataError, match=r"e1\. The first is in the training set, row 2"):
        trained(trainer, data=rows[:8])
    assert trainer.state.global_step == 0
    assert trained(make_trainer(["word 1"], max_steps=1), data=rows[:8], training_data=[]).history


def test_a_resumed_training_keeps_its_baseline(rows, project):
    arguments = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2}
    first = trained(make_trainer(**arguments), data=rows[:8])
    second = trained(make_trainer(**arguments), "out/checkpoint-2", data=rows[:8])
    assert second.history[0].decision.baseline == first.history[0].decision.baseline
    (project / "out/slmgate.json").unlink()
    with pytest.raises(UsageError, match="Name a `baseline`"):
        trained(make_trainer(**arguments), "out/checkpoint-2", data=rows[:8])


def test_only_the_main_process_gates(rows, project, monkeypatch):
    trainer = make_trainer(max_steps=1)
    monkeypatch.setattr(trainer, "is_world_process_zero", lambda: False)
    trainer.add_callback(callback := slmgate.GateCallback(trainer, data=rows))
    callback.on_train_begin(trainer.args, trainer.state, trainer.control)
    assert not (project / ".slmgate").exists()


def test_a_short_form_of_the_example(shared, project, monkeypatch):
    import pandas

    for name in ("train", "test"):
        table = pandas.read_csv(shared / f"data/banking77/{name}.csv")
        table.groupby("category").head(2).to_csv(project / f"{name}.csv", index=False)
    monkeypatch.setattr(sys, "argv", ["finetune.py", str(project), "1"])
    (gated,) = runpy.run_path(str(Path(__file__).parents[2] / "examples/finetune.py"))["gate"].history
    assert {row.slice: row.n for row in gated.decision.rows}["category:age_limit"] == 2
    assert gated.decision.candidate.manifests["data"].model.adapter_sha256
