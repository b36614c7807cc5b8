import json

import numpy as np
import pytest
from support.images import outcomes, picture, tiny_projector, tiny_seeing_checkpoint
from support.programs import needs
from support.tiny_gguf import tiny_gguf

import slmgate
from slmgate.backends.checkpoint import Checkpoint
from slmgate.backends.tensors import GgufFile
from slmgate.checks.trace.sight import projector_faults
from slmgate.errors import SlmgateError
from slmgate.runs.workspace import Workspace

pytestmark = pytest.mark.weights

TASK = {"data": "rows.jsonl", "decoding": {"max_tokens": 6}, "logprobs": True}


@pytest.fixture
def rows(project, jsonl):
    for colour in ("red", "blue"):
        (project / f"{colour}.png").write_bytes(picture(colour, size=(40, 24)))
    rows = [{"input": text, "image": f"{colour}.png"} for text in ("What?", "Why?") for colour in ("red", "blue")]
    rows = [row | {"expected": "a"} for row in (*rows, {"input": "No image"})]
    jsonl("rows.jsonl", rows)
    return rows


def own_answers(model, rows, **settings):
    from transformers import AutoProcessor

    processor = AutoProcessor.from_pretrained("tiny", **settings)
    for row in rows:
        image = [{"type": "image", "path": row["image"]}] if "image" in row else []
        messages = [{"role": "user", "content": [*image, {"type": "text", "text": row["input"]}]}]
        inputs = processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt")
        length = inputs["input_ids"].shape[1]
        tokens = model.generate(**inputs, max_new_tokens=6, do_sample=False)[0, length:]
        yield length, processor.decode([token for token in tokens if token != 1])


@pytest.mark.parametrize(
    ("model_type", "keys", "method"),
    [
        *((model_type, {}, "It runs in packed batches") for model_type in ("idefics3", "llava", "smolvlm")),
        ("idefics3", {"engine": "generate"}, "It runs through its own `generate`"),
        ("vipllava", {}, "on images through its own `generate`"),
    ],
)
def test_each_architecture_answers_as_its_own_generate_does(project, configure, rows, caplog, model_type, keys, method):
    from transformers import AutoModelForImageTextToText

    model = AutoModelForImageTextToText.from_pretrained(tiny_seeing_checkpoint(project / "tiny", model_type))
    wanted = list(own_answers(model, rows))
    # Small steps cut the images apart.
    configure(models={"m": {"source": "tiny", "threads": 1, "batch_tokens": 33, **keys}}, tasks={"t": TASK})
    with caplog.at_level("INFO", "slmgate"):
        assert [(one.generations[0].prompt_tokens, one.output) for one in outcomes(slmgate.run("m"))] == wanted
    assert wanted[0] != wanted[1]
    assert method in caplog.text


def test_a_lora_answers_as_its_own_generate_does_and_the_processor_is_pinned(project, configure, rows):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForImageTextToText

    model = AutoModelForImageTextToText.from_pretrained(tiny_seeing_checkpoint(project / "tiny"))
    wanted = {"base": list(own_answers(model, rows))}
    tuned = get_peft_model(model, LoraConfig(target_modules=["v_proj"], lora_alpha=64, init_lora_weights=False))
    tuned.save_pretrained("lora")
    wanted["lora"] = list(own_answers(tuned, rows, do_image_splitting=False))
    models = {"base": {"source": "tiny"}, "lora": {"source": "lora", "processor": {"do_image_splitting": False}}}
    configure(models=models, tasks={"t": TASK}, defaults={"transformers": {"threads": 1}})
    for name, answers in wanted.items():
        assert [(one.generations[0].prompt_tokens, one.output) for one in outcomes(slmgate.run(name))] == answers
        assert answers[0] != answers[1]

    file = project / "tiny/processor_config.json"
    saved = json.loads(file.read_text())
    saved["image_processor"]["image_mean"] = [0, 0, 0]
    file.write_text(json.dumps(saved))
    [run] = slmgate.run("base").runs
    assert (run.generated, run.reused) == (4, 1)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"processor": {"do_splitting": False}}, "has no setting 'do_splitting'"),
        ({"chat_template": "{{ messages[-1].content[-1].text }}"}, "processor fails|leaves the image out"),
    ],
)
def test_a_checkpoint_that_would_not_get_the_image_as_asked_is_refused(project, configure, rows, keys, cause):
    configure(models={"m": {"source": tiny_seeing_checkpoint(project / "tiny"), **keys}}, tasks={"t": TASK})
    with pytest.raises(SlmgateError, match=cause):
        slmgate.run("m")


@needs("llama-server")
def test_a_gguf_sees_through_its_projector_which_is_pinned(project, configure, rows):
    tiny_gguf(project / "m.gguf")
    models = {
        "sees": {"source": "m.gguf", "mmproj": "a,b.gguf"},
        "blind": {"source": "m.gguf", "backend": "llama-server"},
    }
    configure(models=models, tasks={"t": TASK})
    tiny_projector(project / "a,b.gguf")
    red, blue, *_ = (one.generations[0] for one in outcomes(slmgate.run("sees")))
    assert red.logprobs != blue.logprobs
    assert slmgate.run("sees").runs[0].generated == 0
    tiny_projector(project / "a,b.gguf", seed=1)
    assert slmgate.run("sees").runs[0].generated == 5
    with pytest.raises(SlmgateError, match="which the model cannot see"):
        slmgate.run("blind")
    with pytest.raises(SlmgateError, match="never run on the text alone"):
        slmgate.run("m.gguf")


def test_a_missing_projector_and_another_model_s_are_named(project, configure):
    from safetensors.numpy import save_file

    own = GgufFile(tiny_projector(project / "own.gguf")).tensors
    (project / "source").mkdir()
    (project / "source/config.json").write_text("{}")
    save_file({f"tower.{name}": one.rows() for name, one in own.items()}, "source/model.safetensors")
    tiny_projector(project / "other.gguf", seed=1)
    configure(models={name: {"source": "m.gguf", "mmproj": f"{name}.gguf"} for name in ("own", "other")})
    with Workspace() as workspace:
        for name, details in {
            "own": [],
            "other": ["projector"],
            str(tiny_gguf(project / "m.gguf")): ["no-projector"],
        }.items():
            faults = projector_faults(Checkpoint(project / "source"), workspace.model(name), project / "m.gguf")
            assert [fault.detail for fault in faults] == details
        draw = np.random.default_rng(0)
        tuned = {name: one.rows() * draw.normal(1, 0.05, one.rows().shape).astype("f") for name, one in own.items()}
        save_file(tuned, "source/model.safetensors")
        (fault,) = projector_faults(Checkpoint(project / "source"), workspace.model("own"), project / "m.gguf")
        assert fault.detail == "projector"
