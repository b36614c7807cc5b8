"""Plants faults in real exports of fine-tunes of the small model, and asks `trace` to name and to mend each.

python -m benchmarks.trace [clean] [faults] [times] [CASE...] keeps its models and its store in benchmarks/.work/trace,
so a second run is quick. Two cases need Ollama on the PATH.
"""

import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import yaml

import slmgate
from benchmarks import fine_tunes
from benchmarks.fine_tunes import changed_adapter, merged
from benchmarks.tools import SLMGATE, SMALL_MODEL, WORK, row, table, timed
from slmgate.backends.tensors import GgufFile

OTHER_TEMPLATE = "{% for m in messages %}### {{ m.role }}:\n{{ m.content }}\n\n{% endfor %}### assistant:\n"
CHATML = "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"


def export(source, quantization="Q8_0"):
    name = f"{Path(source).name}.{quantization}.gguf"
    if not Path(name).exists():
        slmgate.build(
            source if quantization == "F16" else export(source, "F16"), quantization=quantization, output=name
        )
    return name


def lora():
    return fine_tunes.chat_lora("lora")


def alpaca_lora():
    return fine_tunes.alpaca_lora("alpaca-lora")


def token_lora():
    return fine_tunes.token_lora("token-lora")


def full():
    return fine_tunes.full_fine_tune("full")


def sound(quantization="Q8_0"):
    return export(merged("merged", lora()), quantization)


def edited(name, change):
    """The sound export with other metadata. `change` is given the fields that it has."""
    if not Path(name).exists():
        (file := GgufFile(Path(sound()))).copy(Path(name), change(file.fields))
    return name


def chats(artifact, source="lora", **options):
    return {"models": [source, artifact], "data": "chats.jsonl", **options}


def tokens(artifact, source=token_lora):
    return {"models": [source(), artifact], "data": "tokens.jsonl"}


def alpaca(data):
    return {"models": [alpaca_lora(), export(merged("alpaca", alpaca_lora()))], "data": data}


def untrained_lora():
    return changed_adapter("untrained-lora", token_lora(), ["embed_tokens", "lm_head"])


def with_plain_tokens(fields):
    return {"tokenizer.ggml.token_type": [1] * 3 + fields["tokenizer.ggml.token_type"][3:]}


TEMPLATE = "tokenizer.chat_template"
# Each case gives the arguments of its trace, and is followed by the cause that is right.
FAULTS = {
    "lost-adapter": (lambda: chats(export(SMALL_MODEL, "Q4_K_M")), "lost-adapter"),
    "doubled-alpha": (
        lambda: chats(export(merged("doubled", changed_adapter("lora-doubled", lora(), lora_alpha=32)), "Q4_K_M")),
        "other-weights: scale",
    ),
    "earlier-step": (lambda: chats(export(merged("early", "lora-early"), "Q4_K_M")), "other-weights: checkpoint"),
    "earlier-full-step": (lambda: chats(export("full-early"), full()), "other-weights: checkpoint"),
    "other-base": (
        lambda: chats(export(merged("other-base", lora(), fine_tunes.OTHER_BASE), "Q4_K_M")),
        "other-weights: base",
    ),
    "qlora-in-4-bits": (
        lambda: chats(export(merged("in-4-bits", lora(), four_bits=True), "Q4_K_M")),
        "other-weights: four-bit-merge",
    ),
    "lost-output-layer": (lambda: tokens(export(merged("tied", token_lora(), tied=True))), "other-weights: output"),
    "lost-embedding": (
        lambda: tokens(merged("old-embedding", changed_adapter("no-embedding-lora", token_lora(), ["embed_tokens"]))),
        "other-weights: embedding",
    ),
    "untrained-token": (
        lambda: tokens(merged("untrained", untrained_lora()), untrained_lora),
        "other-weights: new-tokens",
    ),
    "other-template": (lambda: chats(edited("template.gguf", lambda _: {TEMPLATE: OTHER_TEMPLATE})), "template"),
    "second-bos": (
        lambda: chats(edited("bos.gguf", lambda fields: {TEMPLATE: "{{ bos_token }}" + fields[TEMPLATE]})),
        "double-bos",
    ),
    "other-stop-token": (
        lambda: chats(edited("stop.gguf", lambda _: {"tokenizer.ggml.eos_token_id": 0})),
        "stop-token",
    ),
    "special-tokens-as-text": (lambda: chats(edited("plain.gguf", with_plain_tokens)), "tokenizer: token-type"),
    "short-context": (lambda: chats(edited("context.gguf", lambda _: {"llama.context_length": 32})), "context: files"),
    "default-rope-base": (lambda: chats(edited("rope.gguf", lambda _: {"llama.rope.freq_base": 1e4})), "rope"),
    "system-prompt-not-served": (
        lambda: chats(sound(), data="served.jsonl", training_data="chats.jsonl"),
        "training-prompt: system",
    ),
    "trained-on-rendered-text": (lambda: alpaca("text.jsonl"), "training-prompt: form"),
    "trained-on-alpaca-rows": (lambda: alpaca("alpaca.jsonl"), "training-prompt: form"),
    "ternary-weights": (lambda: chats(sound("TQ2_0")), "quantization"),
    "ollama-template": (lambda: chats("ollama"), "lost-system-prompt"),
    "ollama-cuts-prompts": (lambda: chats("cutting-ollama"), "cut-prompts"),
}
CLEAN = {
    "LoRA of all projections": lambda: (lora(), merged("merged", lora()), {"data": "chats.jsonl"}),
    "rsLoRA of queries and values": lambda: (alpaca_lora(), merged("alpaca", alpaca_lora()), {}),
    "full fine-tune": lambda: (full(), full(), {"data": "chats.jsonl", "base": SMALL_MODEL}),
}


def shown(kept):
    return "" if kept is None else f"{kept:z.3f}"


def clean():
    table("fine-tune", "export", "faults", "kept", "standard error", "noise, %")
    for name, case in CLEAN.items():
        source, checkpoint, options = case()
        for quantization in ("F16", "Q8_0", "Q4_K_M"):
            stage = slmgate.trace(source, export(checkpoint, quantization), answers=False, **options).stages[-1]
            faults = ", ".join(cause.kind for cause in stage.causes) or "none"
            row(name, quantization, faults, shown(stage.kept), f"{stage.weights.error:.4f}", 100 * stage.weights.noise)


def faults(names):
    table("planted", "named as", "right", "kept", "mended", "trace of the mended one")
    for name in names:
        case, right = FAULTS[name]
        options = case()
        models = options.pop("models")
        with tempfile.TemporaryDirectory(dir=".") as scratch:
            path = Path(scratch, "fixed" if Path(models[-1]).is_dir() else "fixed.gguf")
            found = slmgate.trace(*models, fix=path, **options)
        named = [": ".join(filter(None, [cause.kind, cause.detail])) for cause in found.stages[-1].causes]
        fixed = ["; ".join(found.fixed.changes), found.fixed.outcome] if found.fixed else ["no", ""]
        row(
            name,
            ", ".join(named) or "nothing",
            "yes" if right in named[:1] else "NO",
            shown(found.stages[-1].kept),
            *fixed,
        )


def times():
    """Whole processes, with an empty store and an empty cache of hashes."""
    table("trace", "outcome", "seconds", "CPU seconds", "peak MB")
    wrong = export(merged("early", "lora-early"), "Q4_K_M")
    for name, arguments in {"a fault in the weights": [wrong, "--no-answers"], "a sound Q8_0": [sound()]}.items():
        with tempfile.TemporaryDirectory() as scratch:
            command = [SLMGATE, "trace", lora(), *arguments, "--data", "chats.jsonl", "--json"]
            cost = timed(command, ".", SLMGATE_HOME=f"{scratch}/store", SLMGATE_CACHE=f"{scratch}/cache")
        row(name, cost.json["outcome"], *cost[:2], round(cost.peak_mb))


def main(names):
    fine_tunes.write_data()
    Path("chatml.txt").write_text(CHATML)
    Path("bare.txt").write_text("{{ .Prompt }}")
    served = {"source": sound(), "backend": "ollama", "template": "bare.txt"}
    cutting = served | {"template": "chatml.txt", "context": 32, "extra_body": {"truncate": True}}
    Path("slmgate.yaml").write_text(yaml.safe_dump({"models": {"ollama": served, "cutting-ollama": cutting}}))
    if "clean" in names:
        clean()
    if planted := [name for name in FAULTS if "faults" in names or name in names]:
        faults(planted)
    if "times" in names:
        times()


if __name__ == "__main__":
    (folder := WORK / "trace").mkdir(parents=True, exist_ok=True)
    with chdir(folder):
        main(sys.argv[1:] or ["clean", "faults", "times"])
