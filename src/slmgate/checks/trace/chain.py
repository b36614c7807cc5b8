"""From one built artifact to the chain of models that led to it."""

import os
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from slmgate.backends.checkpoint import Checkpoint
from slmgate.backends.served.settings import is_url
from slmgate.building.build import build_from
from slmgate.building.formats import FORMATS
from slmgate.building.records import content_sha256, read_record, record_path
from slmgate.building.sources import Source, find_source, source_hashes, source_paths
from slmgate.config.spec import ModelSpec
from slmgate.errors import DataError, UsageError
from slmgate.progress import log
from slmgate.records import digest
from slmgate.results.build import Build
from slmgate.runs.model import Model
from slmgate.runs.sources import find_model
from slmgate.runs.workspace import Workspace
from slmgate.settings import Place

_UNQUANTIZED = ("F32", "F16", "BF16")
_NAME_THE_STAGES = "Name the stages in order instead: slmgate trace FIRST ... LAST"


class _Link(NamedTuple):
    name: str
    source: Source


def earlier_stages(project: Workspace, artifact: Model, llama_cpp: str | Path | None) -> list[Model]:
    """The models before `artifact`, by its build records. Stages that `build` did not keep are built again."""
    spec, served = artifact.spec, artifact.traits.served
    written = spec.options.get("weights") or ("" if is_url(spec.source) else spec.source)
    if not written or not (record := _record_of(path := artifact.place.path(written))):
        raise UsageError(
            f"{artifact.name} has no record from `slmgate build`, so its chain is unknown. {_NAME_THE_STAGES}"
        )
    links = _Lineage(project.config.store_folder / "trace", llama_cpp).before(record)
    links += [_Link(_shown(path), path)] if served else []
    return [_opened(project, link, artifact) for link in links]


class _Lineage(NamedTuple):
    folder: Path
    llama_cpp: str | Path | None

    def before(self, record: Build) -> list[_Link]:
        if record.sha256 != content_sha256(Path(record.path)):
            log.warning("%s was changed after it was built. The last step includes that change.", record.path)
        name, source = _source_of(record)
        if not isinstance(source, Checkpoint):
            earlier = _record_of(source_paths(source)[0])
            return [*(self.before(earlier) if earlier and earlier.origin else ()), _Link(name, source)]
        links, recipe = [_Link(name, source)], record.recipe
        folder = self.folder / digest(source_hashes(source))[:12]
        if source.adapter and recipe.file_format != "safetensors":
            source = Checkpoint(self._built(source, folder / "merged", "safetensors"))
            links.append(_Link("merged (rebuilt)", source))
        if recipe.quantization not in _UNQUANTIZED:
            kind = FORMATS[recipe.file_format]
            path = folder / f"{kind.unquantized}-{recipe.file_format}{kind.suffix}"
            links.append(_Link(f"{kind.unquantized} (rebuilt)", self._built(source, path, recipe.file_format)))
        return links

    def _built(self, source: Checkpoint, path: Path, format: str) -> Path:
        return Path(build_from(source, path, format, FORMATS[format].unquantized, llama_cpp=self.llama_cpp).path)


def _record_of(path: Path) -> Build | None:
    return read_record(path.parent if path.suffix == ".onnx" and path.is_file() else path)


def _source_of(record: Build) -> tuple[str, Source]:
    """The name and the files of a build's source, which must still be what the build read."""
    file = record_path(Path(record.path))
    if (origin := record.origin) is None:
        raise UsageError(f"{file} does not say where the source is. Run the same `slmgate build` again to add that.")

    def found(written: str) -> str:
        if not written.startswith("."):
            return written
        if not (path := Path(os.path.normpath(file.parent.resolve() / written))).exists():
            raise DataError(f"{file}: the build's source, {path}, is no longer there. {_NAME_THE_STAGES}")
        return str(path)

    options = {"adapter": origin.adapter and found(origin.adapter), "revision": origin.revision}
    backend = "onnx" if origin.source.endswith(".onnx") else None
    source = find_source(ModelSpec(source=found(origin.source), backend=backend, options=options), Place())
    name = _shown(Path(found(origin.adapter or origin.source)))
    if any(getattr(record.recipe, key) != value for key, value in source_hashes(source).items()):
        raise DataError(f"{name} has changed since {Path(record.path).name} was built from it. {_NAME_THE_STAGES}")
    return name, source


def _shown(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _opened(project: Workspace, link: _Link, artifact: Model) -> Model:
    """An earlier stage gets the artifact's prompts, but keeps its own chat template if it has one."""
    first, *adapter = source_paths(link.source)[: 2 if isinstance(link.source, Checkpoint) else 1]
    _, spec, _ = find_model(project.config, str(first))
    lacks_template = isinstance(link.source, Checkpoint) and link.source.chat_template is None
    taken = ("template_args", "chat_template") if lacks_template else ("template_args",)
    options = spec.options | {key: artifact.spec.options[key] for key in taken if key in artifact.spec.options}
    options |= {"adapter": str(adapter[0])} if adapter else {}
    return project.open_model(link.name, replace(spec, tasks=artifact.spec.tasks, options=options), artifact.place)
