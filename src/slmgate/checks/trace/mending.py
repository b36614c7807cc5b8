"""`--fix`: writes a mended copy of an artifact. Wrong weights are built again, and everything else is rewritten."""

from __future__ import annotations

import json
import os
import shlex
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from slmgate.backends.checkpoint import Checkpoint, read_json
from slmgate.backends.llamacpp import read_gguf
from slmgate.backends.tensors import GgufFile
from slmgate.building.build import build_from
from slmgate.building.quantize import FILE_TYPES
from slmgate.building.sources import source_hashes, source_paths
from slmgate.checks.trace.inspection import Files, FineTune, is_ollama
from slmgate.checks.trace.packaging import CONTROL, TOKEN_KEYS, USER_DEFINED, packaging_of
from slmgate.config.spec import ModelSpec
from slmgate.errors import MissingExtraError, UsageError
from slmgate.files.digests import TOKENIZER_FILES, gguf_parts, matching
from slmgate.files.writing import replacing
from slmgate.records import digest
from slmgate.results.trace import Cause
from slmgate.runs.model import Model

_IN_THE_PROMPTS = {"template", "lost-system-prompt", "training-prompt", "missing-bos", "double-bos"}
_REWRITTEN = {*_IN_THE_PROMPTS, "stop-token", "context", "cut-prompts", "rope"}
_REBUILT = {"lost-adapter", "other-weights", "tokenizer", "weights", "precision", "quantization"}
_WIDER = {"Q5_K_M": 5, "Q8_0": 8, "F16": 16}
_TEMPLATE = "tokenizer.chat_template"
_MOST_OLLAMA_CONTEXT = 8192


class CannotMendError(Exception):
    """Why nothing was written, as a sentence that says what to do instead."""


@dataclass
class Mended:
    """What was written. `spec` runs it, and is None if its weights are not on this machine."""

    changes: list[str] = field(default_factory=list)
    spec: ModelSpec | None = None


def check_target(path: Path, inputs: Sequence[Files | None], artifact: Files | None) -> None:
    """Refuses a path that would touch what was traced, or that cannot hold the artifact."""
    for own in (part for files in inputs if files for part in source_paths(files)):
        if path.resolve().is_relative_to(own.resolve()) or own.resolve().is_relative_to(path.resolve()):
            raise UsageError(f"--fix {path}: that would change {own}, and the original is never touched.")
    if isinstance(artifact, Checkpoint):
        if path.suffix == ".gguf" or _is_modelfile(path) or (path.exists() and (path.is_file() or any(path.iterdir()))):
            raise UsageError(f"--fix {path}: the artifact is a checkpoint, so name a new or empty folder.")
    elif path.is_dir() or not (path.suffix == ".gguf" or _is_modelfile(path)):
        raise UsageError(f"--fix {path}: name a file that ends in .gguf or, for Ollama, in Modelfile.")


def _is_modelfile(path: Path) -> bool:
    return "modelfile" in path.name.lower() and path.suffix != ".gguf"


def can_mend(cause: Cause) -> bool:
    return cause.kind in _REWRITTEN | _REBUILT and cause.detail != "new-tokens"


def _needs_a_build(cause: Cause) -> bool:
    return cause.kind in _REBUILT and cause.detail != "token-type"


@dataclass(frozen=True)
class Mender:
    """Mends these `causes` in the last `stage`, whose weights are `files`. Builds are kept in `folder`."""

    tuned: FineTune
    stage: Model
    files: Files | None
    causes: Sequence[Cause]
    folder: Path
    llama_cpp: str | Path | None

    def attempts(self, path: Path) -> Iterator[Mended]:
        """Writes `path`. If the quantization did the harm, it writes a wider one each time that it is asked again."""
        if stuck := next((cause for cause in self.causes if not can_mend(cause)), None):
            raise CannotMendError(f"No new file can mend this cause ({stuck.detail or stuck.kind}).")
        if isinstance(self.files, Checkpoint):
            yield self._checkpoint(self.files, path)
            return
        own = read_gguf(self.files).name if self.files else None
        quantizations = [own if own in FILE_TYPES else "Q8_0"]
        if any(cause.kind in ("quantization", "precision") and not cause.detail for cause in self.causes):
            bits = int("".join(filter(str.isdigit, (own or "0").partition("_")[0])) or 0)
            quantizations = [name for name, own_bits in _WIDER.items() if own_bits > bits] or ["F32"]
        for quantization in quantizations:
            yield self._gguf(path, str(quantization))

    def _has(self, *kinds: str) -> bool:
        return any(cause.kind in kinds for cause in self.causes)

    def _built(self, path: Path, format: str, quantization: str) -> Path:
        source, name = self.tuned.files, self.tuned.model.name
        target = self.folder / digest(source_hashes(source))[:12] / f"{quantization}-{format}{path.suffix}"
        target = target.with_suffix(".gguf") if format == "gguf" else target.with_name("merged")
        try:
            return Path(build_from(source, target, format, quantization, llama_cpp=self.llama_cpp).path)
        except MissingExtraError:
            options = ["-q", quantization] if format == "gguf" else ["--format", format]
            command = shlex.join(["slmgate", "build", name, *options, "-o", str(path)])
            raise CannotMendError(
                f'It has to be built again. In your clone of slmgate, run `pip install ".[build]"`. '
                f"Then run this again, or only: {command}"
            ) from None

    def _gguf(self, path: Path, quantization: str) -> Mended:
        mended, weights = Mended(), self.files
        wants_modelfile = _is_modelfile(path) or is_ollama(self.stage)
        target = path.with_suffix(".gguf") if _is_modelfile(path) else path
        if rebuilt := any(map(_needs_a_build, self.causes)):
            weights = self._built(target, "gguf", quantization)
            mended.changes.append(f"built it again from {self.tuned.model.name}, as {quantization}")
        if weights is None and not (is_ollama(self.stage) and _is_modelfile(path)):
            raise CannotMendError(f"The weights of {self.stage.name} are not on this machine. Trace its file instead.")
        if isinstance(weights, Path):
            edits = dict(self._edits(weights, rebuilt))
            # Ollama ignores the file's template, so a Modelfile alone may do.
            if target == path or rebuilt or any(_TEMPLATE not in edit for edit in edits.values()):
                self._copy(weights, target, edits, is_named=target == path)
                weights, mended.changes = target, [*mended.changes, *edits]
            mended.spec = ModelSpec(source=str(weights.absolute()))
        if wants_modelfile:
            self._modelfile(path if _is_modelfile(path) else path.with_suffix(".Modelfile"), path, mended)
        return mended

    def _copy(self, weights: Path, target: Path, edits: dict[str, dict[str, Any]], is_named: bool) -> None:
        if len(gguf_parts(weights)) > 1:
            raise CannotMendError(f"{weights} is split. Join it with `llama-gguf-split --merge`, and trace that.")
        if target.exists() and not is_named:
            raise CannotMendError(f"{target} exists already. Remove it, or name another path.")
        with replacing(target) as draft:
            GgufFile(weights).copy(draft, {key: value for edit in edits.values() for key, value in edit.items()})

    def _edits(self, weights: Path, rebuilt: bool) -> Iterator[tuple[str, dict[str, Any]]]:
        """What is done to the metadata, in words and as its new fields."""
        tuned, source, own = self.tuned, self.tuned.packaging, packaging_of(weights)
        fields = GgufFile(gguf_parts(weights)[0]).fields
        architecture = fields.get("general.architecture")
        if rebuilt or self._has(*_IN_THE_PROMPTS):
            if tuned.template and tuned.template != own.template:
                default = ", with training's system prompt as its default" if tuned.system else ""
                yield f"rewrote the chat template{default}", {_TEMPLATE: tuned.template}
            starts_with_bos = any(source.without_bos(text)[0] for _, text in tuned.prompts)
            adds_bos = bool(source.adds_bos and starts_with_bos)
            if source.bos is not None and (own.bos != source.bos or own.adds_bos not in (None, adds_bos)):
                bos = {f"{TOKEN_KEYS}.bos_token_id": source.bos, f"{TOKEN_KEYS}.add_bos_token": adds_bos}
                yield "set the BOS token as in training", bos
        end = source.eos if tuned.end is None else tuned.end
        if end is not None and own.eos != end and (self._has("stop-token") or (rebuilt and not own.stops_at(end))):
            yield f"made {source.name(end)} the stop token", {f"{TOKEN_KEYS}.eos_token_id": end}
        if split := tuned.used.keys() & own.tokens.keys() - own.added.keys() if self._has("tokenizer") else None:
            kinds = enumerate(fields[f"{TOKEN_KEYS}.token_type"])
            marked = [_token_type(tuned.used[number]) if number in split else kind for number, kind in kinds]
            yield "marked the special tokens as such", {f"{TOKEN_KEYS}.token_type": marked}
        if source.context and own.context and own.context < source.context:
            yield f"set the context to {source.context:,} tokens", {f"{architecture}.context_length": source.context}
        if source.rope_base and own.rope_base != source.rope_base and self._has("rope"):
            yield (
                f"set the RoPE base to {source.rope_base:,.0f}",
                {f"{architecture}.rope.freq_base": float(source.rope_base)},
            )

    def _modelfile(self, file: Path, named: Path, mended: Mended) -> None:
        tuned = self.tuned
        if tuned.frame is None:
            raise CannotMendError("The fine-tune's chat template cannot be written in Ollama's template language.")
        # Ollama penalizes repeated tokens unless it is told not to.
        penalty = (isinstance(tuned.files, Checkpoint) and tuned.files.repetition_penalty) or 1
        template = tuned.frame.go()
        options: dict[str, Any] = {"extra_body": {"options": {"repeat_penalty": penalty}}}
        if mended.spec:
            weights = Path(mended.spec.source)
            start = f"./{weights.name}" if weights.parent == file.absolute().parent else weights
        else:
            start = self.stage.spec.options.get("name") or self.stage.name
        lines = [f"FROM {start}", f'TEMPLATE """{template}"""']
        if tuned.system and '"""' not in f'{tuned.system}""':
            lines.append(f'SYSTEM """{tuned.system}"""')
        lines.append(f"PARAMETER repeat_penalty {penalty}")
        if tuned.end is not None:
            lines.append(f"PARAMETER stop {json.dumps(tuned.packaging.name(tuned.end), ensure_ascii=False)}")
        if self._has("context", "cut-prompts"):
            options["context"] = min(tuned.packaging.context or _MOST_OLLAMA_CONTEXT, _MOST_OLLAMA_CONTEXT)
            lines.append(f"PARAMETER num_ctx {options['context']}")
        if file != named and file.exists() and "FROM ./" + named.name not in file.read_text("utf-8", "replace"):
            raise CannotMendError(f"{file} exists already. Remove it, or name another path.")
        with replacing(file) as draft:
            draft.write_text("\n".join(lines) + "\n", encoding="utf-8", newline="")
        mended.changes.append(
            f"wrote {file} with training's prompt, for `ollama create NAME -f {shlex.quote(str(file))}`"
        )
        if mended.spec:
            with replacing(kept := self.folder / f"{digest(template)[:12]}.gotmpl") as draft:
                draft.write_text(template, encoding="utf-8", newline="")
            mended.spec = ModelSpec(
                source=mended.spec.source, backend="ollama", options={"template": str(kept), **options}
            )

    def _checkpoint(self, artifact: Checkpoint, path: Path) -> Mended:
        """The tokenizer and the settings are the fine-tune's, whatever was wrong with the artifact's."""
        tuned, source, changes, weights = self.tuned, self.tuned.files, [], artifact.base
        if not isinstance(source, Checkpoint) or self._has("quantization") or artifact.adapter:
            raise CannotMendError(f"Only a GGUF or a merged checkpoint can be mended. Export {self.stage.name} again.")
        if any(map(_needs_a_build, self.causes)):
            weights = self._built(path, "safetensors", "F32")
            changes.append(f"merged it again from {tuned.model.name}, in float32")
        path.absolute().parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".slmgate-", dir=path.absolute().parent) as scratch:
            (draft := Path(scratch, "draft")).mkdir()
            replaced = matching(weights, [*TOKENIZER_FILES, "chat_template.*"]) if self.causes else []
            for file in {*matching(weights, ["*"])} - {*replaced}:
                shutil.copyfile(file, draft / file.name)
            if self.causes:
                self._write_settings(source, draft)
                changes.append("gave it the fine-tune's tokenizer, chat template, stop tokens and context")
            os.replace(draft, path)  # noqa: PTH105  An empty folder may be there.
        return Mended(changes, ModelSpec(source=str(path.absolute())))

    def _write_settings(self, source: Checkpoint, folder: Path) -> None:
        def update(name: str, keys: dict[str, Any]) -> None:
            earlier = read_json(folder / name) if (folder / name).exists() else {}
            (folder / name).write_text(json.dumps(earlier | keys, indent=2), encoding="utf-8")

        tuned = self.tuned
        for file in matching(source.tokenizer, TOKENIZER_FILES):
            shutil.copyfile(file, folder / file.name)
        if tuned.template:
            (folder / "chat_template.jinja").write_text(tuned.template, encoding="utf-8", newline="")
        update("generation_config.json", {"eos_token_id": sorted({*tuned.packaging.stops, tuned.end} - {None})})
        positions = ("max_position_embeddings", "rope_theta", "rope_parameters", "rope_scaling")
        if self._has("context", "rope"):
            config = {key: value for key, value in read_json(folder / "config.json").items() if key not in positions}
            (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
            update("config.json", {key: source.config[key] for key in positions if key in source.config})


def _token_type(token: str) -> int:
    """A runtime leaves control tokens out of an answer, so only markup is one."""
    return CONTROL if token.startswith("<|") or "_of_" in token else USER_DEFINED
