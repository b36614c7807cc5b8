"""A checkpoint to an unquantized GGUF."""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from slmgate.backends.checkpoint import NAMED_TEMPLATES, PROCESSOR_FILES, Checkpoint, read_json
from slmgate.backends.embedded.backend import versions
from slmgate.backends.embedded.process import run_in_worker
from slmgate.building.toolchain import Toolchain, run_tool
from slmgate.errors import UsageError
from slmgate.files.digests import file_sha256, folder_sha256, matching, remembered
from slmgate.progress import log

_GRANITE_LAYERS = {"full_attention": "attention", "linear_attention": "mamba"}


def convert(checkpoint: Checkpoint, kind: str, scratch: Path, toolchain: Toolchain, *flags: str) -> Path:
    """`kind` is f32, f16 or bf16, and `flags` go to llama.cpp's converter."""
    versions("build", "torch", "transformers", "sentencepiece")
    staged, converted = scratch / "model", scratch / "converted.gguf"
    if checkpoint.adapter:
        merge(checkpoint, staged)
    else:
        # The converter runs a checkpoint's custom code for some architectures, so that code is hidden from it.
        staged.mkdir()
        for file in checkpoint.base.iterdir():
            if (file.is_file() and file.suffix != ".py") or file.name == Path(NAMED_TEMPLATES).parent.name:
                (staged / file.name).symlink_to(file.absolute())
    name_layers_as_converter_does(staged / "config.json")
    converter = toolchain.converter()
    log.info("Converting to GGUF.")
    run_tool(
        f"Converting {checkpoint.base}",
        [sys.executable, converter, staged, "--outtype", kind, "--outfile", converted, *flags],
        env={**os.environ, "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"},
    )
    return converted


def write_projector(checkpoint: Checkpoint, model: Path, toolchain: Toolchain) -> None:
    """Writes the image encoder beside the `model`, unless it is there. Without it, the model still serves for text."""
    target = model.with_suffix(".mmproj.gguf")

    def write() -> str:
        with tempfile.TemporaryDirectory(prefix=".slmgate-", dir=model.parent) as scratch:
            convert(checkpoint, "f16", Path(scratch), toolchain, "--mmproj")
            next(Path(scratch).glob("*.gguf")).replace(target)  # Some versions put "mmproj-" before the name.
        return file_sha256(target)

    settings = folder_sha256(checkpoint.processor or checkpoint.base, PROCESSOR_FILES)
    try:
        sha256 = remembered(["projector", checkpoint.hashes(), settings, toolchain.converter_version()], str, write)
        if not target.exists() or file_sha256(target) != sha256:
            write()
    except UsageError as error:
        log.warning("No projector was written, so %s cannot see images. %s", model, error)
        return
    log.info("Its projector is %s. Name that with the model's `mmproj`.", target)


def name_layers_as_converter_does(file: Path) -> None:
    """transformers saves Granite 4's layers under new names. The converter would take them all for Mamba's."""
    if (config := read_json(file)).get("model_type") == "granitemoehybrid" and config.get("layer_types"):
        config["layer_types"] = [_GRANITE_LAYERS.get(name, name) for name in config["layer_types"]]
        file.unlink()  # It may be a link to the user's own.
        file.write_text(json.dumps(config), encoding="utf-8")


def merge(checkpoint: Checkpoint, folder: Path) -> Path:
    """Writes the base with the adapter merged into `folder`, and returns that folder."""
    versions("transformers", "torch", "transformers", "peft")
    log.info("Merging the adapter into its base.")
    run_in_worker("Merging the adapter", save_merged, checkpoint, folder)
    return folder


def save_merged(checkpoint: Checkpoint, folder: Path) -> None:
    from slmgate.backends.embedded.torch_model import load_merged

    model, tokenizer = load_merged(checkpoint)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    for file in matching(checkpoint.processor, PROCESSOR_FILES) if checkpoint.processor else ():
        shutil.copyfile(file, folder / file.name)
    if (vocabulary := checkpoint.tokenizer / "tokenizer.model").exists():
        (folder / vocabulary.name).write_bytes(vocabulary.read_bytes())
