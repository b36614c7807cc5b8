"""What a model's files say beside its weights, and the faults that show in them: tokens, BOS, stops and context."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slmgate.backends.checkpoint import Checkpoint, read_json
from slmgate.backends.tensors import GgufFile
from slmgate.files.digests import gguf_parts
from slmgate.results.trace import Cause

TOKEN_KEYS = "tokenizer.ggml"
_UNKNOWN, CONTROL, USER_DEFINED = 2, 3, 4  # GGUF's types of the tokens that are matched whole
# llama.cpp stops at a token with one of these names, whatever the file says.
STOPS_BY_NAME = re.compile(
    r"<\|(eot_id|eom_id|eot|im_end|end|return|call|endoftext|end_of_text)\|>|<(end_of_turn|end_of_utterance|eos|turn\|)>"
)
_MOST_RENAMED = 0.01


@dataclass(frozen=True, kw_only=True)
class Packaging:
    """`added` are the tokens that are matched whole in a text, by id. What the files leave open is None."""

    is_gguf: bool
    template: str | None
    tokens: Mapping[int, str]
    added: Mapping[int, str]
    bos: int | None
    eos: int | None
    stops: frozenset[int]
    adds_bos: bool | None
    context: int | None
    rope_base: float | None
    other_special: Mapping[str, str]

    @property
    def special_tokens(self) -> dict[str, str]:
        """The variables of its chat template."""
        named = {"bos_token": self.bos, "eos_token": self.eos}
        return {
            **self.other_special,
            **{key: self.tokens[n] for key, n in named.items() if n is not None and n in self.tokens},
        }

    def stops_at(self, token: int) -> bool:
        return token in self.stops or (self.is_gguf and bool(STOPS_BY_NAME.fullmatch(self.tokens.get(token, ""))))

    def leading_token(self, text: str) -> int | None:
        """The added token with which a text starts."""
        found = (number for number, token in self.added.items() if token.strip() and text.lstrip().startswith(token))
        return max(found, key=lambda number: len(self.added[number]), default=None)

    def without_bos(self, text: str) -> tuple[int, str]:
        """How many BOS tokens a text starts with, and the rest of it."""
        bos, count = self.special_tokens.get("bos_token"), 0
        while bos and text.startswith(bos):
            text, count = text.removeprefix(bos), count + 1
        return count, text

    def before_bos(self, text: str) -> str:
        """A prompt as it is before the tokenizer adds its BOS."""
        return self.without_bos(text)[1] if self.adds_bos else text

    def name(self, token: int | None) -> str:
        return "no token" if token is None else self.tokens.get(token) or f"token {token}"


def packaging_of(files: Checkpoint | Path) -> Packaging:
    return _of_gguf(files) if isinstance(files, Path) else _of_checkpoint(files)


def _known(tokens: list[Any]) -> frozenset[int]:
    return frozenset(token for token in tokens if isinstance(token, int))


def _of_gguf(path: Path) -> Packaging:
    fields = GgufFile(gguf_parts(path)[0]).fields
    architecture, tokens = fields.get("general.architecture"), dict(enumerate(fields.get(f"{TOKEN_KEYS}.tokens", ())))
    kinds = dict(enumerate(fields.get(f"{TOKEN_KEYS}.token_type", ())))
    ids = {name: fields.get(f"{TOKEN_KEYS}.{name}_token_id") for name in ("bos", "eos", "eot", "eom")}
    stops = [ids["eos"], ids["eot"], ids["eom"], *fields.get(f"{TOKEN_KEYS}.eos_token_ids", ())]
    return Packaging(
        is_gguf=True,
        template=fields.get("tokenizer.chat_template"),
        tokens=tokens,
        added={
            number: token for number, token in tokens.items() if kinds.get(number) in (_UNKNOWN, CONTROL, USER_DEFINED)
        },
        bos=ids["bos"],
        eos=ids["eos"],
        stops=_known(stops),
        adds_bos=fields.get(f"{TOKEN_KEYS}.add_bos_token"),
        context=fields.get(f"{architecture}.context_length"),
        rope_base=fields.get(f"{architecture}.rope.freq_base"),
        other_special={},
    )


def _of_checkpoint(checkpoint: Checkpoint) -> Packaging:
    def read(folder: Path, name: str) -> dict[str, Any]:
        return read_json(folder / name) if (folder / name).exists() else {}

    rules = read(checkpoint.tokenizer, "tokenizer.json")
    settings = read(checkpoint.tokenizer, "special_tokens_map.json") | read(
        checkpoint.tokenizer, "tokenizer_config.json"
    )
    added = {int(number): token["content"] for number, token in settings.get("added_tokens_decoder", {}).items()}
    added |= {token["id"]: token["content"] for token in rules.get("added_tokens", ())}
    vocabulary = rules.get("model", {}).get("vocab", {})
    tokens = {number: token for token, number in vocabulary.items()} if isinstance(vocabulary, dict) else {}
    ids = {token: number for number, token in (tokens | added).items()}
    written = {key: token.get("content") if isinstance(token, dict) else token for key, token in settings.items()}
    special = {key: token for key, token in written.items() if key.endswith("_token") and isinstance(token, str)}
    config = checkpoint.config.get("text_config") or checkpoint.config
    ends = (read(checkpoint.base, "generation_config.json") or config).get("eos_token_id")
    eos = ids.get(special.get("eos_token", ""))
    rope = config.get("rope_parameters") or config
    return Packaging(
        is_gguf=False,
        template=checkpoint.chat_template,
        tokens=tokens | added,
        added=added,
        bos=ids.get(special.get("bos_token", "")),
        eos=eos,
        stops=_known([eos, *(ends if isinstance(ends, list) else [ends])]),
        adds_bos=checkpoint.added_bos is not None,
        context=checkpoint.trained_context,
        rope_base=rope.get("full_attention", rope).get("rope_theta"),
        other_special=special,
    )


def packaging_faults(
    source: Packaging, artifact: Packaging, used: Mapping[int, str], end: int | None
) -> Iterator[Cause]:
    """What the artifact's files have wrong, whatever the prompt.

    Args:
        source: The fine-tune's files.
        artifact: Those of the export.
        used: The added tokens that the prompts and answers use.
        end: The token that ended an answer in training.
    """
    yield from _vocabulary(source, artifact, used)
    if end is not None and (not artifact.stops_at(end) or (end == source.eos and end not in artifact.stops)):
        message = (
            f"An answer ended with {source.name(end)} in training, but its stop token is {artifact.name(artifact.eos)}."
        )
        yield Cause(kind="stop-token", message=f"{message} A runtime that goes by that writes on after the answer.")
    elif source.stops and artifact.eos not in {*source.stops, end, None}:
        message = f"It stops at {artifact.name(artifact.eos)}, where the fine-tune stops at {source.name(source.eos)}."
        yield Cause(kind="stop-token", message=message)
    if source.context and artifact.context and artifact.context < source.context:
        message = f"Its context holds {artifact.context:,} tokens, and the fine-tune's {source.context:,}."
        yield Cause(kind="context", detail="files", message=message)
    if source.rope_base and artifact.rope_base and abs(artifact.rope_base / source.rope_base - 1) > 1e-3:
        message = f"Its RoPE base is {artifact.rope_base:,.0f}, and the fine-tune's {source.rope_base:,.0f}."
        yield Cause(kind="rope", message=f"{message} So it misjudges the position of every token.")


def _vocabulary(source: Packaging, artifact: Packaging, used: Mapping[int, str]) -> Iterator[Cause]:
    if not artifact.tokens:
        return

    def is_renamed(number: int) -> bool:
        """The converter writes the spaces in an added token as they are."""
        return source.tokens[number].replace("▁", " ") != artifact.tokens.get(number, "").replace("▁", " ")

    shared = source.tokens.keys() & artifact.tokens.keys()
    if len(renamed := [*filter(is_renamed, shared)]) > _MOST_RENAMED * len(shared):
        message = f"It has another vocabulary: {len(renamed):,} of {len(shared):,} ids stand for other tokens."
        yield Cause(kind="tokenizer", detail="vocabulary", message=message)
    elif lacking := [used[number] for number in used if is_renamed(number)]:
        message = f"Its vocabulary lacks {', '.join(lacking[:5])}, which the fine-tune's prompts or answers use."
        yield Cause(kind="tokenizer", detail="vocabulary", message=message)
    elif split := [used[number] for number in used if number not in artifact.added and number != artifact.eos]:
        message = f"It marks {', '.join(split[:5])} as ordinary text, so a prompt's special tokens are cut into pieces."
        yield Cause(kind="tokenizer", detail="token-type", message=message)


def bos_faults(source: Packaging, artifact: Packaging, trained: str, served: str) -> Iterator[Cause]:
    """Compares the starts of two prompts that are otherwise equal. A runtime adds no BOS to one that has it."""
    before, written = source.without_bos(trained)[0], artifact.without_bos(served)[0]
    after = max(written, int(artifact.is_gguf and bool(artifact.adds_bos)))
    bos = artifact.name(artifact.bos)
    if before and after and source.name(source.bos) != bos:
        yield Cause(
            kind="missing-bos", message=f"Its prompts start with {bos}, and not with {source.name(source.bos)}."
        )
    elif after > max(before, 1):
        yield Cause(kind="double-bos", message=f"Its prompts start with {after} BOS tokens, {bos}, where one belongs.")
    elif before and not after and artifact.adds_bos is not None:
        message = f"Its prompts lack the BOS token, {source.name(source.bos)}, with which they started in training."
        yield Cause(kind="missing-bos", message=message)
    elif after and not before and source.adds_bos is False:
        message = f"It puts the BOS token {bos} before each prompt, and training had none."
        yield Cause(kind="template", detail="extra-bos", message=message)
