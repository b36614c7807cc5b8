"""The weights of real merges and conversions of tiny models, against their adapters."""

import copy
import shutil
import struct
import tracemalloc

import numpy as np
import pytest
from support.exports import FAMILIES, base_model, chat_tokenizer, edit_json, quantized, save, with_lora

from slmgate.backends.checkpoint import Checkpoint
from slmgate.backends.tensors import GgufFile, read_safetensors
from slmgate.checks.trace.weights import compare_weights
from slmgate.errors import DataError

pytestmark = pytest.mark.weights


def compared(adapter, artifact, base=None, used=None):
    base = base or adapter.with_name(adapter.name.replace("lora", "base"))
    artifact = Checkpoint(artifact) if artifact.is_dir() else artifact
    return compare_weights(Checkpoint(base, adapter), artifact, None, used or {}, set(used or ()))


def details(check):
    return [fault.detail or fault.kind for fault in check.faults]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("kind", ["F16", "Q8_0", "Q4_0"])
def test_a_clean_export_keeps_its_update_in_every_tensor(exports, tmp_path, family, kind):
    check = compared(exports / f"{family}-lora", quantized(exports / f"{family}.gguf", tmp_path / "m.gguf", kind))
    assert (check.faults, check.notes, check.found.unmatched, check.found.compared) == ([], [], [], 1)
    assert [group.group for group in check.found.groups] == ["attention", "feed-forward"]
    for group in (check.found, *check.found.groups):
        assert group.kept == pytest.approx(1, abs=4 * group.error + 0.001)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_wrong_scale_is_measured_in_each_family(exports, tmp_path, family):
    adapter = shutil.copytree(exports / f"{family}-lora", tmp_path / "lora")
    edit_json(adapter / "adapter_config.json", lora_alpha=32)
    artifact = quantized(exports / f"{family}.gguf", tmp_path / "m.gguf", "Q8_0")
    check = compared(adapter, artifact, exports / f"{family}-base")
    assert (details(check), check.found.kept) == (["scale"], pytest.approx(0.5, abs=0.01))


@pytest.mark.parametrize("kind", ["F16", "Q4_0"])
def test_the_base_alone_is_a_lost_adapter(exports, tmp_path, kind):
    check = compared(exports / "llama-lora", quantized(exports / "llama-base.gguf", tmp_path / "m.gguf", kind))
    assert (details(check), check.found.kept) == (["lost-adapter"], pytest.approx(0, abs=0.05))


def test_a_converter_that_misreads_the_layers_is_found_out(exports):
    assert details(compared(exports / "granitemoehybrid-lora", exports / "garbled.gguf")) == ["damaged"]


def test_what_the_converter_transforms_draws_no_fault(exports):
    hybrid = compared(exports / "hybrid-lora", exports / "hybrid.gguf")
    assert not hybrid.faults and 0 < hybrid.found.compared < 1 and "could not be matched" in hybrid.notes[0]
    gemma = compare_weights(Checkpoint(exports / "gemma3_text-base"), exports / "gemma-in-float16.gguf", None, {}, ())
    assert not gemma.faults and not gemma.found.unmatched


@pytest.fixture
def merge(tmp_path):
    """Saves a base and an adapter, and compares them with a merge that `change` may spoil."""

    def run(change=lambda tuned: None, model=None, tokenizer=None, used=None, dtype="float32", **keys):
        import torch

        base = save(model := model or base_model(), tmp_path / "base")
        if tokenizer:
            model.resize_token_embeddings(len(tokenizer))
        (tuned := with_lora(model, base, **keys)).save_pretrained(tmp_path / "lora", save_embedding_layers=False)
        with torch.no_grad():
            merged = (change(tuned) or tuned).merge_and_unload().to(getattr(torch, dtype))
        return compared(tmp_path / "lora", save(merged, tmp_path / "merged"), used=used)

    return run


@pytest.mark.parametrize(
    "keys",
    [
        {"use_rslora": True},
        {"use_dora": True},
        {
            "target_modules": ["q_proj", "v_proj"],
            "rank_pattern": {"q_proj": 2},
            "alpha_pattern": {"1.self_attn.v_proj": 3},
        },
        {"target_modules": ["q_proj", "embed_tokens", "lm_head"]},
        {"modules_to_save": ["embed_tokens", "lm_head", "norm"]},
        {"trainable_token_indices": [3, 7]},
    ],
)
def test_each_kind_of_adapter_is_merged_as_peft_merges_it(merge, keys):
    check = merge(**keys)
    assert (check.faults, check.notes, check.found.kept) == ([], [], pytest.approx(1, abs=1e-3))
    assert check.found.noise < 1e-5


def test_a_merge_in_bfloat16_is_a_loss_to_rounding_and_no_wrong_scale(merge):
    check = merge(size=0.0003, dtype="bfloat16")
    assert (check.faults, check.rounded_in) == ([], "bfloat16")
    assert 0.3 < check.found.kept < 0.8 and "bfloat16 rounded away" in check.notes[0]


def spoiling(pattern, spoil):
    def change(tuned):
        for name, parameter in tuned.named_parameters():
            if pattern in name:
                spoil(parameter)

    return change


def nudge(size):
    return lambda parameter: parameter.add_(size * parameter.new_empty(parameter.shape).normal_())


SAVED = {"modules_to_save": ["embed_tokens", "lm_head"]}


@pytest.mark.parametrize(
    ("change", "keys", "detail"),
    [
        (spoiling("lora_B", nudge(0.005)), {}, "checkpoint"),
        (spoiling("mlp.up_proj.lora_B", lambda parameter: parameter.zero_()), {}, "lost-adapter"),
        (spoiling("norm", nudge(0.02)), {}, "base"),
        (spoiling("up_proj.weight", nudge(0.002)), {"target_modules": ["q_proj"]}, "base"),
        (spoiling("embed_tokens.modules_to_save", nudge(0.01)), SAVED, "embedding"),
        (spoiling("lm_head.modules_to_save", nudge(0.01)), SAVED, "output"),
        (spoiling("0.self_attn.q_proj.lora_B", lambda parameter: parameter.fill_(float("inf"))), {}, "damaged"),
    ],
)
def test_a_spoilt_merge_is_named(merge, change, keys, detail):
    assert details(merge(change, **keys)) == [detail]


@pytest.mark.parametrize(("grid", "rounds_the_sum"), [("nf4", True), ("fp4", True), ("nf4", False)])
def test_a_merge_into_a_base_in_four_bits_is_a_fault_only_if_it_rounds_the_adapter_away(merge, grid, rounds_the_sum):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    def round_layers(parameters):
        for name, parameter in parameters:
            if parameter.ndim == 2 and "proj" in name and "lora" not in name:
                parameter.copy_(dequantize_4bit(*quantize_4bit(parameter.data, quant_type=grid, blocksize=64)))

    def change(tuned):
        round_layers(tuned.named_parameters())
        if rounds_the_sum:
            tuned.merge_adapter()
            round_layers(tuned.named_parameters())
            spoiling("lora_B", lambda parameter: parameter.zero_())(tuned)

    check = merge(change, size=0.005)
    assert details(check) == (["four-bit-merge"] if rounds_the_sum else [])
    assert grid.upper() in (check.faults[0].message if rounds_the_sum else check.notes[0])


@pytest.mark.parametrize(("keys", "found"), [({}, ["new-tokens"]), (SAVED, [])])
def test_a_new_token_needs_a_trained_embedding(merge, keys, found):
    assert details(merge(tokenizer=chat_tokenizer("<|new|>"), used={264: "<|new|>"}, **keys)) == found


def test_a_full_fine_tune_is_compared_with_or_without_its_base(tmp_path):
    import torch

    def trained(model, steps):
        model = copy.deepcopy(model)
        torch.manual_seed(5)
        with torch.no_grad():
            for _ in range(steps):
                spoiling("", nudge(0.002))(model)
        return Checkpoint(save(model, tmp_path / f"step-{steps}"))

    start = base_model()
    base, early, last = (trained(start, steps) for steps in (0, 2, 4))
    found = {
        (name, known): compare_weights(last, artifact, base.base if known else None, {}, ())
        for name, artifact in {"base": base, "early": early, "last": last}.items()
        for known in (True, False)
    }
    assert {key: details(check) for key, check in found.items() if check.faults} == {
        ("base", True): ["lost-adapter"],
        ("base", False): ["checkpoint"],
        ("early", True): ["checkpoint"],
        ("early", False): ["checkpoint"],
    }
    assert (found["early", True].found.kept, found["last", False].found.kept) == (pytest.approx(0.5, abs=0.02), None)


def test_what_cannot_be_matched_is_said_and_never_counted_as_agreeing(exports, merge, tmp_path):
    GgufFile(exports / "llama.gguf").copy(tmp_path / "new.gguf", {"general.architecture": "tomorrow"})
    check = compared(exports / "llama-lora", tmp_path / "new.gguf")
    assert (check.found.kept, check.faults) == (None, []) and "does not know the architecture" in check.notes[0]
    # Under another name, the converter's order of the queries and keys is not undone.
    GgufFile(exports / "llama.gguf").copy(
        tmp_path / "olmo.gguf", {"general.architecture": "olmo2", "olmo2.block_count": 2}
    )
    check = compared(exports / "llama-lora", tmp_path / "olmo.gguf")
    assert not check.faults and 0.5 < check.found.compared < 0.9 and "could not be matched" in check.notes[0]
    assert "layers.0.self_attn.q_proj.weight" in check.found.unmatched
    assert "init_lora_weights" in merge(init_lora_weights="pissa").notes[0]


def test_a_model_of_another_size_is_another_base(exports, tmp_path):
    other = save(base_model(intermediate_size=96), tmp_path / "other")
    assert "is 64 × 96, and not 64 × 128" in compared(exports / "llama-lora", other).faults[0].message


def test_memory_stays_below_that_of_one_tensor(tmp_path):
    folder = save(base_model(vocab_size=200_000, tie_word_embeddings=True), tmp_path / "wide")
    tracemalloc.start()
    check = compare_weights(Checkpoint(folder), Checkpoint(folder), folder, {}, ())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert check.found.tensors == 20 and peak < 200_000 * 64 * 4 / 2


def test_the_readers_agree_with_those_of_the_formats_makers(exports, tmp_path):
    import gguf
    import safetensors.torch

    GgufFile(quantized(exports / "qwen2.gguf", tmp_path / "a.gguf", "Q4_0")).copy(
        tmp_path / "b.gguf", {"x.text": "é", "x.flag": False, "x.rate": 0.5, "tokenizer.ggml.token_type": [1, 3]}
    )
    ours, theirs = GgufFile(tmp_path / "b.gguf"), gguf.GGUFReader(tmp_path / "b.gguf")
    assert ours.fields == {key: field.contents() for key, field in theirs.fields.items() if "GGUF." not in key}
    assert [ours.fields[f"x.{key}"] for key in ("text", "flag", "rate")] == ["é", False, 0.5]
    for tensor in gguf.GGUFReader(tmp_path / "a.gguf").tensors:
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
        assert np.array_equal(ours.tensors[tensor.name].rows(1, 9).squeeze(), values[1:9])
    file = save(base_model().bfloat16(), tmp_path / "half") / "model.safetensors"
    for name, tensor in safetensors.torch.load_file(file).items():
        assert np.array_equal(read_safetensors(file)[name].rows().squeeze(), tensor.float())


@pytest.mark.parametrize(("name", "read"), [("llama.gguf", GgufFile), ("llama/model.safetensors", read_safetensors)])
def test_a_damaged_file_is_refused_by_name(exports, tmp_path, name, read):
    whole, huge = (exports / name).read_bytes(), struct.pack("<Q", 2**62)
    for damaged in (b"", whole[:20], whole[:900], whole[:-70], huge + whole[8:], whole[:16] + huge + whole[24:]):
        (tmp_path / "damaged").write_bytes(damaged)
        with pytest.raises(DataError, match="damaged: not a complete"):
            read(tmp_path / "damaged")
