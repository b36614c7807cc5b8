"""Builds the model that ships."""

import tempfile
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from slmgate.building.formats import FORMATS, Format
from slmgate.building.records import content_sha256, read_record, write_record
from slmgate.building.sources import Source, origin_of, source_hashes, source_paths
from slmgate.building.toolchain import find_toolchain
from slmgate.errors import DataError, UsageError
from slmgate.files.digests import file_sha256
from slmgate.results.build import Build, Recipe


def build_from(
    source: Source,
    path: Path,
    format: str,
    quantization: str,
    *,
    llama_cpp: str | Path | None = None,
    imatrix: Path | None = None,
    output_type: str | None = None,
    embedding_type: str | None = None,
) -> Build:
    """As `build`, for a source that has been found and names that have been checked."""
    writer = FORMATS[format](find_toolchain(llama_cpp), imatrix)
    if not isinstance(source, writer.sources):
        raise UsageError(f"{source_paths(source)[0]} cannot be built into {format}. Build from its checkpoint.")
    _check_output(path, source, writer)
    recipe = Recipe(
        quantization=quantization,
        **source_hashes(source),
        imatrix_sha256=file_sha256(imatrix) if imatrix else None,
        output_type=output_type,
        embedding_type=embedding_type,
        tools=writer.tools(source),
        file_format=format,
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    origin, earlier = origin_of(source, path.parent), _intact_build(path)
    if earlier and earlier.recipe == recipe:
        if earlier.origin != origin:
            write_record(earlier := replace(earlier, origin=origin))
        return earlier
    if path.is_dir() and any(path.iterdir()) and not earlier:
        raise UsageError(f"{path}: the folder holds files that `build` did not write. Name another output.")
    with tempfile.TemporaryDirectory(prefix=".slmgate-", dir=path.parent) as scratch:
        writer.write(source, recipe, draft := Path(scratch) / f"draft{writer.suffix}")
        if path.is_dir():
            path.rename(Path(scratch) / "replaced")
        draft.replace(path)
    built = Build(
        path=str(path),
        sha256=content_sha256(path),
        size_bytes=sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path])),
        **writer.describe(path),
        recipe=recipe,
        origin=origin,
    )
    write_record(built)
    return built


def _check_output(path: Path, source: Source, writer: Format) -> None:
    holds_source = any(part.resolve().is_relative_to(path.resolve()) for part in source_paths(source))
    if writer.suffix and (path.suffix != writer.suffix or holds_source):
        raise UsageError(f"{path}: the output must end in {writer.suffix}, and may not be the source.")
    if not writer.suffix and (path.is_file() or path.suffix == ".gguf" or holds_source):
        raise UsageError(f"{path}: the output must be a folder, and may not hold the source.")


def _intact_build(path: Path) -> Build | None:
    """The build at `path`, if nothing in it was changed or added."""
    with suppress(DataError):
        earlier = read_record(path)
        has_folders = path.is_dir() and any(entry.is_dir() for entry in path.iterdir())
        if earlier and not has_folders and earlier.sha256 == content_sha256(path):
            return earlier
    return None
