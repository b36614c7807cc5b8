"""Rows of an Arrow file, or of a folder that the `datasets` library wrote with `save_to_disk`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from slmgate.errors import DataError
from slmgate.files.parquet_rows import batch_rows, pyarrow_module
from slmgate.files.rows import Reading, SourceRow

_FILE_MAGIC = b"ARROW1"


def read(path: Path, reading: Reading) -> Iterator[SourceRow]:
    """A column of class numbers gives the names of its classes, where the file lists them."""
    pyarrow = pyarrow_module("Arrow")
    classes: dict[str, list[str]] = {}

    def batches() -> Iterator[Any]:
        for file in _shards(path) if path.is_dir() else [path]:
            with file.open("rb") as stream:
                if stream.peek(len(_FILE_MAGIC)).startswith(_FILE_MAGIC):
                    reader = pyarrow.ipc.open_file(stream)
                    found = map(reader.get_batch, range(reader.num_record_batches))
                else:
                    found = reader = pyarrow.ipc.open_stream(stream)
                classes.update(_class_names(reader.schema.metadata or {}))
                yield from found

    try:
        for row in batch_rows(path, batches(), reading):
            named = {key: class_name(row.values[key], names) for key, names in classes.items() if key in row.values}
            yield SourceRow(row.line, row.values | named)
    except MemoryError:
        raise DataError(f"{path} is damaged, or it has a batch of rows that does not fit in memory.") from None
    except (pyarrow.ArrowException, OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise DataError(f"{path} is not Arrow data that can be read: {error}") from None


def _shards(folder: Path) -> list[Path]:
    """Other Arrow files in the folder are caches."""
    if not (folder / "state.json").exists():
        splits = sorted(state.parent for state in folder.glob("*/state.json"))
        if len(splits) != 1:
            raise DataError(f"{folder} holds {len(splits)} splits. Name one: {', '.join(map(str, splits))}.")
        [folder] = splits
    state = json.loads((folder / "state.json").read_bytes())
    return [folder / Path(shard["filename"]).name for shard in state["_data_files"]]


def _class_names(metadata: dict[bytes, bytes]) -> dict[str, list[str]]:
    features = json.loads(metadata.get(b"huggingface", b"{}")).get("info", {}).get("features") or {}
    kinds = {key: feature.get("feature", feature) for key, feature in features.items() if isinstance(feature, dict)}
    return {key: kind["names"] for key, kind in kinds.items() if kind.get("_type") == "ClassLabel"}


def class_name(number: Any, names: list[str]) -> Any:
    """The number -1 marks a label that was withheld."""
    if isinstance(number, list):
        return [class_name(item, names) for item in number]
    return None if number is None or number < 0 else names[number]
