"""A checkpoint to an unquantized GGUF."""

import os
import sys
from pathlib import Path

from slmgate.backends.checkpoint import Checkpoint
from slmgate.backends.embedded.hardware import versions
from slmgate.backends.embedded.process import run_in_worker
from slmgate.devices.building.toolchain import Toolchain, run_tool
from slmgate.progress import log


def convert(checkpoint: Checkpoint, kind: str, scratch: Path, toolchain: Toolchain) -> Path:
    """`kind` is f32, f16 or bf16."""
    versions("build", "torch", "transformers", "sentencepiece")
    staged, converted = scratch / "model", scratch / "converted.gguf"
    if checkpoint.adapter:
        merge(checkpoint, staged)
    else:
        # The converter runs a checkpoint's custom code for some architectures, so that code is hidden from it.
        staged.mkdir()
        for file in checkpoint.base.iterdir():
            if file.is_file() and file.suffix != ".py":
                (staged / file.name).symlink_to(file.absolute())
    converter = toolchain.converter()
    log.info("Converting to GGUF.")
    run_tool(
        f"Converting {checkpoint.base}",
        [sys.executable, converter, staged, "--outtype", kind, "--outfile", converted],
        env={**os.environ, "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"},
    )
    return converted


def merge(checkpoint: Checkpoint, folder: Path) -> Path:
    """Writes the base with the adapter merged into `folder`, and returns that folder."""
    versions("transformers", "torch", "transformers", "peft")
    log.info("Merging the adapter into its base.")
    run_in_worker("Merging the adapter", save_merged, checkpoint, folder)
    return folder


def save_merged(checkpoint: Checkpoint, folder: Path) -> None:
    from slmgate.backends.embedded.torch_model import load_checkpoint

    # In 16 bits, the sum would round away much of a small adapter.
    model, tokenizer = load_checkpoint(checkpoint, dtype="float32", trust_remote_code=False)
    tokenizer.chat_template = checkpoint.chat_template
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if (vocabulary := checkpoint.tokenizer / "tokenizer.model").exists():
        (folder / vocabulary.name).write_bytes(vocabulary.read_bytes())
