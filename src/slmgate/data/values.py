"""Rows that the caller holds in memory: mappings, a frame, an Arrow table or a Hugging Face dataset."""

import dataclasses
import io
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from slmgate.data.columns import Columns
from slmgate.data.examples import read_examples
from slmgate.data.hashing import content_hash
from slmgate.data.shapes import shaped
from slmgate.errors import DataError
from slmgate.files.rows import SourceRow, class_name
from slmgate.records import Dataset

Rows = list[dict[str, Any]]


def plain_rows(data: Any, name: str) -> Rows:
    """A copy of the rows, with the values that a JSON Lines export would hold. `name` starts an error message."""
    rows = []
    for number, row in enumerate(records(data, name), 1):
        if not (isinstance(row, Mapping) or dataclasses.is_dataclass(row) or hasattr(row, "model_dump")):
            wanted = "a mapping, such as {'input': ..., 'expected': ...}"
            raise DataError(f"{name}, row {number}: a row must be {wanted}, not {row!r:.40}.")
        try:
            rows.append(msgspec.json.decode(msgspec.json.encode(row, enc_hook=_json_value)))
        except (TypeError, ValueError, OSError, RecursionError) as error:
            raise DataError(f"{name}, row {number}: {error}.") from None
    if not rows:
        raise DataError(f"{name} holds no examples.")
    return rows


def records(data: Any, name: str) -> Any:
    """The rows of a table, or the items of anything else that can be iterated."""
    if hasattr(data, "iterrows"):  # pandas
        if data.columns.has_duplicates:
            raise DataError(f"{name}: two columns are named {data.columns[data.columns.duplicated()][0]!r}.")
        has_own_index = any(level is not None and level not in data.columns for level in data.index.names)
        return (data.reset_index() if has_own_index else data).to_dict("records")
    if hasattr(data, "collect_schema"):  # Polars, lazy or not
        return data.lazy().collect().to_dicts()
    if hasattr(data, "to_pylist"):  # Arrow
        return data.to_pylist()
    if isinstance(data, Mapping):
        keys = ", ".join(map(repr, list(data)[:5]))
        raise DataError(f"{name} is a mapping with the keys {keys}. Give a list of rows, a frame, or one split.")
    if hasattr(data, "with_format"):  # Hugging Face
        return _with_label_names(data)
    if not (isinstance(data, Iterable) or hasattr(data, "__getitem__")) or isinstance(data, bytes):
        raise DataError(f"{name} must be a path, a list of mappings, a frame or a dataset, not {data!r:.40}.")
    return data


def dataset_of(rows: Rows, name: str, columns: Columns) -> Dataset:
    """The dataset that a JSON Lines file of these rows would be."""
    source = Path(name)
    numbered = (SourceRow(number, dict(row)) for number, row in enumerate(rows, 1))
    try:
        read = [example for _, example in read_examples(source, shaped(source, numbered, columns), columns)]
    except DataError as error:
        message = (
            str(error)
            .replace(f"{source}, line ", f"{name}, row ", 1)
            .replace("already used on line", "already used in row")
        )
        raise DataError(message) from None
    examples = [msgspec.structs.replace(example, split="dev") for example in read]
    return Dataset(name, None, content_hash(examples), examples)


def _with_label_names(dataset: Any) -> Iterator[dict[str, Any]]:
    """A `ClassLabel` column holds numbers, and a model answers with the names."""
    kinds = {key: getattr(kind, "feature", kind) for key, kind in (dataset.features or {}).items()}
    classes = {key: kind.names for key, kind in kinds.items() if hasattr(kind, "int2str")}
    for key, kind in (dataset.features or {}).items():
        if type(kind).__name__ == "Image":  # Decoding would lose the file's own bytes.
            dataset = dataset.cast_column(key, dataclasses.replace(kind, decode=False))
    for row in dataset.with_format(None):
        yield row | {key: class_name(row[key], names) for key, names in classes.items()}


def _json_value(value: Any) -> Any:
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "getexif"):  # Pillow
        value.save(file := io.BytesIO(), "PNG", exif=value.getexif())
        return {"bytes": file.getvalue()}
    for method in ("tolist", "model_dump", "isoformat"):
        if hasattr(value, method):
            return getattr(value, method)()
    if isinstance(value, str | Path):
        return str(value)
    raise TypeError(f"a value of type {type(value).__name__} cannot be stored as JSON")
