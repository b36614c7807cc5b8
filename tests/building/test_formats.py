"""ONNX and MLX: builds of a tiny model, run on the real runtimes."""

import json
import shutil
from importlib.util import find_spec

import numpy as np
import pytest
from support.asking import ask, texts
from support.tiny_models import plain_texts, saved, tiny_model

import slmgate
from slmgate.backends.onnx import OnnxEngine, find_onnx, open_session, read_onnx
from slmgate.errors import UsageError
from slmgate.runs.workspace import Workspace

# Tracing warns of every Python branch. The export is compared with the model instead.
pytestmark = [pytest.mark.weights, pytest.mark.filterwarnings("ignore")]
needs_mlx = pytest.mark.skipif(not find_spec("mlx_lm"), reason="mlx-lm is not installed")

REQUESTS = [ask(f"The same long beginning of every prompt, and then question {n}", max_tokens=6) for n in range(3)]


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama", hidden_size=64, intermediate_size=64, initializer_range=0.1)


@pytest.fixture(scope="module")
def checkpoint(model, tmp_path_factory):
    return saved(model, tmp_path_factory.mktemp("formats") / "tiny")


@pytest.fixture(scope="module")
def exported(checkpoint):
    from slmgate.backends.checkpoint import Checkpoint
    from slmgate.building.onnx_export import export

    export(Checkpoint(checkpoint), folder := checkpoint.with_name("onnx"))
    return folder


def identity_of(source):
    with Workspace({}) as project:
        return project.model(source).identity


def test_an_onnx_export_gives_the_checkpoints_outputs(project, model, exported):
    with Workspace({}) as opened:
        assert opened.model(exported).identity.backend == "onnx"
        assert texts(opened.model(exported).backend, REQUESTS) == plain_texts(model, REQUESTS)


def test_an_int8_build_goes_through_the_device_lane(jsonl, configure, exported):
    jsonl("n.jsonl", [{"input": f"Repeat {n}", "expected": str(n)} for n in range(3)])
    briefly = {"timed_requests": 0, "noise_examples": 0, "context_examples": 0, "sustained_seconds": 0}
    configure(tasks={"n": {"data": "n.jsonl", "decoding": {"max_tokens": 4}}}, device=briefly)
    built = slmgate.build(exported, format="onnx", quantization="int8")
    assert "UINT8" in built.tensor_types and built.bits_per_weight < 16
    decision = slmgate.device(built.path, exported)
    assert decision.doctor.findings == [] and "tokens" in decision.doctor.compared
    assert 0 < decision.divergence[0].kl_mean < 0.01
    assert decision.resources.bits_per_weight == built.bits_per_weight


def test_block_quantization_is_read_from_the_graph(exported, tmp_path):
    from slmgate.building.onnx_quantize import quantize

    quantize(exported / "model.onnx", tmp_path / "q4.onnx", "Q4")
    assert read_onnx(tmp_path / "q4.onnx").tensor_types == {"FLOAT": 1, "Q4": 15}


def test_a_graph_with_the_cache_names_of_transformers_runs_too(model, exported, tmp_path):
    import onnx
    import torch

    folder = shutil.copytree(exported, tmp_path / "renamed")
    graph = onnx.load(folder / "model.onnx", load_external_data=False)

    def renamed(name):
        kind = {"past_key_values": "input", "present": "output"}.get(name.partition(".")[0])
        return f"{kind}.cache.layers.{name.partition('.')[2]}s" if kind else name

    for value in (*graph.graph.input, *graph.graph.output):
        value.name = renamed(value.name)
    for node in graph.graph.node:
        node.input[:], node.output[:] = [*map(renamed, node.input)], [*map(renamed, node.output)]
    onnx.save(graph, folder / "decode.onnx")
    (folder / "model.onnx").rename(folder / "prefill.onnx")
    found = find_onnx(folder)
    engine = OnnxEngine(found, open_session(found.graph, "CPUExecutionProvider", "all", 1))
    logits, _ = engine.forward([7], engine.copy(engine.forward([5, 6, 9], None, 0, 0)[1], 2), 2, 1)
    np.testing.assert_allclose(logits[0], model(torch.tensor([[5, 6, 7]])).logits[0, -1].detach(), atol=1e-3)


def test_other_weights_beside_the_same_graph_are_another_model(project, exported):
    data = shutil.copytree(exported, project / "copy") / "model.onnx.data"
    assert identity_of("copy") == identity_of(exported)
    data.write_bytes(data.read_bytes()[::-1])
    assert identity_of("copy").weights_sha256 != identity_of(exported).weights_sha256


def with_unknown_input(graph):
    import onnx

    loaded = onnx.load(graph, load_external_data=False)
    loaded.graph.input[1].name = "pixel_values"
    onnx.save(loaded, graph)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (with_unknown_input, "model.onnx: .* its input `pixel_values` is unknown"),
        (lambda graph: graph.write_bytes(graph.read_bytes()[:999]), "model.onnx: this is not a whole ONNX file"),
        (lambda graph: graph.write_bytes(b""), "model.onnx: this is not a whole ONNX file"),
        (lambda graph: graph.with_name("model.onnx.data").unlink(), "model.onnx.data: No such file"),
        (lambda graph: shutil.copy(graph, graph.with_name("q4.onnx")), "it holds model.onnx, q4.onnx"),
        (lambda graph: [file.unlink() for file in graph.parent.glob("tokenizer*")], "has no tokenizer"),
    ],
)
def test_a_faulty_onnx_model_is_named_before_it_is_loaded(project, exported, damage, message):
    damage(shutil.copytree(exported, project / "faulty") / "model.onnx")
    with pytest.raises(UsageError, match=message):
        identity_of("faulty")


def test_a_model_that_tracing_would_change_is_not_exported(tmp_path):
    from slmgate.backends.checkpoint import Checkpoint
    from slmgate.building.onnx_export import export

    with pytest.raises(UsageError, match="position embedding changes"):
        export(Checkpoint(saved(tiny_model("phi3:longrope"), tmp_path / "phi")), tmp_path / "onnx")


def test_a_build_never_replaces_a_folder_of_other_files(project, exported):
    (project / "notes").mkdir()
    (project / "notes/todo.txt").write_text("keep me")
    for output, message in (("notes", "did not write"), (exported, "may not hold the source")):
        with pytest.raises(UsageError, match=message):
            slmgate.build(exported, format="onnx", output=output)
    assert (project / "notes/todo.txt").read_text() == "keep me"


def mlx_engine(source):
    from slmgate.backends.mlx import _load as load

    with Workspace({}) as project:
        backend = project.model(source).backend
        return load(backend.files(), backend.identity())


@needs_mlx
def test_an_mlx_folder_gives_the_checkpoints_outputs_and_its_adapter_changes_them(project, model, checkpoint):
    import mlx.core as mx

    from slmgate.building.mlx_convert import convert

    convert(checkpoint, project / "full", "F32")
    assert texts(mlx_engine("full"), REQUESTS) == plain_texts(model, REQUESTS)

    (adapter := project / "adapter").mkdir()
    lora = {"rank": 2, "scale": 20.0, "dropout": 0.0, "keys": ["self_attn.v_proj"]}
    config = {"model": "full", "num_layers": 1, "lora_parameters": lora}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    layer = "model.layers.1.self_attn.v_proj"
    weights = {f"{layer}.lora_a": mx.ones((64, 2)), f"{layer}.lora_b": mx.ones((2, 16))}
    mx.save_safetensors(str(adapter / "adapters.safetensors"), weights)
    assert identity_of("adapter").adapter_sha256
    assert texts(mlx_engine("adapter"), REQUESTS) != plain_texts(model, REQUESTS)


@needs_mlx
def test_a_quantized_mlx_build_is_found_by_its_folder_and_a_cut_one_is_named(project, checkpoint):
    built = slmgate.build(checkpoint, format="mlx")
    assert built.tensor_types == {"F16": 7, "Q4": 14}
    assert 4 < built.bits_per_weight < 7
    assert slmgate.build(checkpoint, format="mlx") == built
    assert identity_of(built.path).backend == "mlx"
    weights = project / built.path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(UsageError, match=r"model\.safetensors: this is not a whole"):
        identity_of(built.path)
