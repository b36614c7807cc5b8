"""The builds of a sweep: their names, their files, and the usual cures for one that is blocked."""

from collections.abc import Iterator
from contextlib import closing
from functools import cached_property
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from slmgate.building.build import build_from
from slmgate.building.imatrix import make_imatrix
from slmgate.building.quantize import FILE_TYPES, TENSOR_TYPES, known_type
from slmgate.building.sources import Source, find_source
from slmgate.data.training import FIELD_SEPARATOR, chunks, training_files
from slmgate.errors import UsageError
from slmgate.records import digest
from slmgate.results.build import Build
from slmgate.runs.doctor import render
from slmgate.runs.model import Model
from slmgate.runs.sources import find_model
from slmgate.runs.workspace import Workspace

T = TypeVar("T")

_PROMPT_OPTIONS = ("chat_template", "template_args", "context")
_EIGHT_BITS = "Q8_0"
_TRAINING_BYTES, _MOST_TEXTS = 2**16, 256


class Variant(NamedTuple):
    """A build's name taken apart, such as `Q4_0` or `Q4_0:output=Q8_0,imatrix`."""

    quantization: str
    output: str | None = None
    embedding: str | None = None
    imatrix: bool = False

    @classmethod
    def parse(cls, name: str) -> "Variant":
        kind, _, extras = name.partition(":")
        variant = cls(known_type(kind, FILE_TYPES))
        for extra in filter(None, extras.split(",")):
            layer, _, own = extra.partition("=")
            if extra == "imatrix":
                variant = variant._replace(imatrix=True)
            elif layer == "output":
                variant = variant._replace(output=known_type(own, TENSOR_TYPES))
            elif layer == "embedding":
                variant = variant._replace(embedding=known_type(own, TENSOR_TYPES))
            else:
                raise UsageError(
                    f"{name}: after the colon, list output=TYPE, embedding=TYPE or imatrix, separated by commas."
                )
        return variant

    @property
    def name(self) -> str:
        layers = [f"{layer}={own}" for layer, own in (("output", self.output), ("embedding", self.embedding)) if own]
        extras = ",".join([*layers, *(["imatrix"] if self.imatrix else [])])
        return f"{self.quantization}:{extras}" if extras else self.quantization


class Ladder:
    """Builds the variants of one checkpoint from its F16 file. A given `imatrix` is used for all of them."""

    def __init__(
        self,
        project: Workspace,
        checkpoint: str | Path,
        folder: Path,
        imatrix: Path | None,
        llama_cpp: str | Path | None,
    ) -> None:
        self._project, self._folder, self._imatrix, self._llama_cpp = project, folder, imatrix, llama_cpp
        self._stem = Path(checkpoint).absolute().name.removesuffix(".gguf")
        _, self._spec, self._place = find_model(project.config, str(checkpoint))
        self._full = Path(self._build(find_source(self._spec, self._place), "F16", Variant("F16"), None).path)

    @cached_property
    def full(self) -> Model:
        return self.open("F16", str(self._full))

    def build(self, name: str) -> Build:
        variant = Variant.parse(name)
        return self._build(self._full, name, variant, self._imatrix or (self._own_imatrix if variant.imatrix else None))

    def open(self, name: str, path: str) -> Model:
        """A build inherits its checkpoint's prompts and training data from the config."""
        source = self._spec
        _, spec, place = find_model(self._project.config, path)
        prompts = {key: value for key, value in source.options.items() if key in _PROMPT_OPTIONS}
        spec = replace(spec, tasks=source.tasks, training_data=source.training_data, options=prompts | spec.options)
        return self._project.open_model(name, spec, self._place if source.tasks or source.training_data else place)

    def cures(self, name: str) -> Iterator[str]:
        """The usual cures for a blocked build, the smallest first. An importance matrix adds nothing to the size."""
        plain = Variant.parse(name)
        wider = plain._replace(output=plain.output or _EIGHT_BITS, embedding=plain.embedding or _EIGHT_BITS)
        can_weigh = not self._imatrix and bool(self._texts)
        cures = [plain._replace(imatrix=True), wider, wider._replace(imatrix=True)] if can_weigh else [wider]
        return (cure.name for cure in dict.fromkeys(cures) if cure != plain)

    def _build(self, source: Source, name: str, variant: Variant, imatrix: Path | None) -> Build:
        return build_from(
            source,
            self._folder / f"{self._stem}.{name.translate(str.maketrans(':,=', '..-'))}.gguf",
            "gguf",
            variant.quantization,
            llama_cpp=self._llama_cpp,
            imatrix=imatrix,
            output_type=variant.output,
            embedding_type=variant.embedding,
        )

    @cached_property
    def _own_imatrix(self) -> Path:
        if not self._texts:
            raise UsageError("An importance matrix needs the model's `training_data`, or dev examples in the work.")
        key = digest([self.full.identity.weights_sha256, self._texts])[:12]
        if not (path := self._folder / f"{self._stem}.imatrix-{key}.gguf").exists():
            make_imatrix(self._full, self._texts, path)
        return path

    @cached_property
    def _texts(self) -> list[str]:
        """The training data, or else the dev examples with the F16 answers. Held-out examples are never used."""
        if files := training_files(self._place.path(written) for written in self._spec.training_data):
            starts = [start.text() for file in files for start in islice(chunks(file, _TRAINING_BYTES), 1)]
            rows = [start.decode(errors="ignore").split("\n") for start in starts]
            return [row.replace(FIELD_SEPARATOR, "\n").replace("\r", "\n") for row in _in_turn(rows)]
        model, tasks = self.full, self._project.tasks
        dev = [model.requests(task, [one for one in task.examples if one.split == "dev"]) for task in tasks]
        requests = _in_turn([[r for r in own if r.kind == "generate" and not r.repeat] for own in dev])
        with closing(model):
            prompts, answers = render(model, requests), model.generate(requests)
        return [f"{prompt.text}{answer.text}" for prompt, answer in zip(prompts, answers, strict=True)]


def _in_turn(groups: list[list[T]]) -> list[T]:
    """One of each group in turn, so that each is part of a limited sample."""
    return list(islice(filter(None, chain.from_iterable(zip_longest(*groups))), _MOST_TEXTS))
