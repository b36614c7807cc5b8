"""Finds a row's images, in each form in which datasets hold them."""

import base64
import hashlib
import os
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from slmgate.data.chat import as_list, text_of
from slmgate.data.columns import from_cell
from slmgate.errors import DataError
from slmgate.files.images import (
    FOLDER,
    bytes_of,
    image_part,
    images_in,
    is_image,
    keep_images,
    known,
    look_in,
    name_of,
    parts_in,
    read_image,
    with_urls,
)
from slmgate.files.rows import SourceRow, column_name
from slmgate.records import Example, Message

IMAGE_KEYS = ("image", "images")
_PLACEHOLDER = re.compile(r"\n?<image>\n?")
_URL = re.compile(r"(https?|s3|gs|hf)://", re.IGNORECASE)
_SUFFIX = re.compile(r"\.(jpe?g|png|webp|gif|bmp|tiff?|heic|avif|pdf|svg)$", re.IGNORECASE)
# A data URL, or how the formats start in base64.
_ENCODED = re.compile(r"data:[^,]*,|(?=/9j/|iVBORw0K|R0lGOD|UklGR|SUkqA|TU0AK|Qk[\w+/]{60})")


def is_image_file(path: Path) -> bool:
    return bool(_SUFFIX.search(path.name))


def listed_images(cell: Any) -> list[Any]:
    """What a column of images holds. A text that names no image, such as `nginx:1.27`, gives nothing."""
    values = [value for value in as_list(from_cell(cell)) if value]
    return values if all(map(_names_image, values)) else []


def _names_image(value: Any) -> bool:
    if isinstance(value, str):
        return bool(_ENCODED.match(value) or _URL.match(value) or _SUFFIX.search(value.strip()))
    return isinstance(value, dict) and bool(value.keys() & {"bytes", "path", "url", "src"} or name_of(value))


def with_image_parts(asked: str | list[Message], listed: list[Any], folder: Path) -> str | list[Message]:
    """The input with each image as a part that names it. Raises ValueError with the cause.

    Args:
        asked: A text or messages.
        listed: The images of the row's own column. They fill the input's `<image>` marks and empty image parts, or
            else stand before the user's first text.
        folder: Where paths start.
    """
    if not listed and (isinstance(asked, str) or not any(map(_has_images, asked))):
        return asked
    turns: list[Message] = [{"role": "user", "content": asked}] if isinstance(asked, str) else list(map(dict, asked))
    for turn in turns:
        beside = [{"type": "image", "image": one} for one in turn.pop("images", None) or ()]  # Ollama's form
        if beside or (listed and "<image>" in str(turn.get("content"))):
            turn["content"] = [*beside, *_split(turn.get("content"))]
    places = sum(is_image(part) and _written(part) is None for part in parts_in(turns))
    if listed and not any(map(is_image, parts_in(turns))):
        first = next((turn for turn in turns if turn["role"] == "user"), turns[-1])
        first["content"] = [*({"type": "image"} for _ in listed), *_split(first.get("content"))]
    elif places != len(listed):
        raise ValueError(f"the input has places for {places} images, and the row lists {len(listed)}.")
    waiting = iter(listed)
    for turn in turns:
        if isinstance(parts := turn.get("content"), list):
            turn["content"] = [_named(_written(p) or next(waiting), folder) if is_image(p) else p for p in parts]
    return turns


def _has_images(turn: Message) -> bool:
    return bool(turn.get("images")) or any(map(is_image, parts_in([turn])))


def _split(content: Any) -> Iterator[Any]:
    """A turn's content as parts, with an empty image part for each mark."""
    for part in as_list(content or []):
        if not isinstance(text := part.get("text") if isinstance(part, dict) else part, str):
            yield part
            continue
        for place, piece in enumerate(_PLACEHOLDER.split(text)):
            if place:
                yield {"type": "image"}
            if piece.strip():
                yield {"type": "text", "text": piece}


def _written(value: Any) -> Any:
    """The path, URL or base64 in a part or in a cell of Hugging Face's. A part that has a name stays as it is."""
    if not isinstance(value, dict) or name_of(value):
        return value
    keys = ("bytes", "data", "base64", "image_url", "image", "source", "url", "src", "path", "value", "file_id")
    if (key := next((key for key in keys if value.get(key)), None)) in ("bytes", "data", "base64"):
        return f"data:,{value[key]}" if not str(value[key]).startswith("data:") else value[key]
    return _written(value[key]) if key else None


def _source(written: Any, folder: Path) -> Path | bytes:
    if not isinstance(written, str):
        raise ValueError("it is neither a path, a data URL nor bytes")
    if encoded := _ENCODED.match(written):
        return base64.b64decode(written[encoded.end() :] + "==")
    if _URL.match(written):
        raise ValueError("slmgate fetches no URL, since what it gives can change. Download it, and give its path")
    path = unquote(urlsplit(written).path) if written.startswith("file://") else written.strip()
    return folder / path.replace("\\", "/")


def _named(value: Any, folder: Path) -> dict[str, str]:
    written = _written(value)
    try:
        if name := name_of(written):
            look_in(folder / FOLDER)
            read_image(name)
        return image_part(name or known(_source(written, folder)))
    except (ValueError, DataError) as error:
        raise ValueError(_unusable(written, error)) from None


def _unusable(written: Any, error: Exception) -> str:
    """A URL's query may hold a key."""
    shown = "in this row" if _ENCODED.match(str(written)) else repr(str(written).partition("?")[0][:200])
    return f"the image {shown} cannot be used: {str(error).rstrip('.')}."


def _sha256(value: Any, folder: Path) -> str:
    if name := name_of(written := _written(value)):
        return name.partition(".")[0]
    try:
        return hashlib.sha256(bytes_of(_source(written, folder))).hexdigest()
    except ValueError as error:
        raise ValueError(_unusable(written, error)) from None


def as_columns(asked: str | list[Message], sheet: Path) -> dict[str, Any]:
    """The columns of a `sheet` for an input. Its images are copied into a folder beside it, for people to open."""
    if isinstance(asked, str) or not (names := images_in(asked)):
        return {"input": asked}
    keep_images(names, folder := sheet.with_name(f"{sheet.name}.images"))
    last = parts_in(asked)[-1]
    words = [] if is_image(last) else [last]
    if len(names) == 1 and asked == [{"role": "user", "content": [image_part(names[0]), *words]}]:
        return {"input": text_of({"content": words}), "image": f"{folder.name}/{names[0]}"}
    return {"input": with_urls(asked, lambda name: f"{folder.name}/{name}")}


def image_key(example: Example) -> str:
    """The hashes of an example's images, or "" if it has none. An older release holds data URLs and addresses."""
    if isinstance(example.input, str):
        return ""
    parts = [part for part in parts_in(example.input) if is_image(part)]
    return " ".join(str(_written(part)) if is_address(part) else _sha256(part, Path()) for part in parts)


def is_address(part: Any) -> bool:
    """Whether a part only says where an image is, so that its bytes could change unnoticed."""
    return is_image(part) and not name_of(part) and not _ENCODED.match(str(_written(part)))


def hashes_in(row: Any, folder: Path) -> list[str]:
    """The hash of each image in a row of training data, in any shape. A table's row is a list of cells."""
    if isinstance(row, list):
        cells = (cell for cell in row if isinstance(cell, str))
        row = [*row, *({"image": cell} for cell in cells if " " not in cell or cell.startswith("["))]
    return [_sha256(image, folder) for image in _images_at_any_depth(row)]


def _images_at_any_depth(value: Any) -> Iterator[Any]:
    if is_image(value):
        yield from [value] if _written(value) else []
    elif isinstance(value, list):
        for inner in value:
            yield from _images_at_any_depth(inner)
    elif isinstance(value, dict):
        for key, inner in value.items():
            is_column = column_name(key) in (*IMAGE_KEYS, "file_name")
            yield from listed_images(inner) if is_column else _images_at_any_depth(inner)


# Hugging Face's image folders

_SPLITS = ("train", "validation", "valid", "val", "dev", "eval", "test")
_SYSTEM_FILE = re.compile(r"\.|__MACOSX$|Thumbs\.db$|desktop\.ini$")


def metadata_file(folder: Path) -> Path | None:
    """The table of an image folder."""
    return next(filter(Path.is_file, (folder / f"metadata.{kind}" for kind in ("jsonl", "csv", "parquet"))), None)


def with_image_column(row: SourceRow) -> SourceRow:
    """A row of that table. Its `text` is what the image says, unless the row has another gold."""
    names = {"file_name": "image", "file_names": "images"}
    if row.values.keys() <= {"id", "file_name", "text"}:
        names["text"] = "expected"
    return SourceRow(row.line, {names.get(key, key): value for key, value in row.values.items()}, row.typed, row.item)


def is_image_folder(path: Path) -> bool:
    """Whether a folder has such a table, or holds nothing but images."""
    if metadata_file(path):
        return True
    files = _files_in(path)
    first = next(files, None)
    return first is not None and all(map(is_image_file, chain([first], files)))


def image_rows(folder: Path) -> Iterator[SourceRow]:
    """A row for each image in a folder without a table. Where there are several subfolders, each names a class."""
    files = sorted(file.relative_to(folder) for file in _files_in(folder))
    classes = {file.parent.name for file in files}
    if splits := sorted({file.parts[0] for file in files if file.parts[0].lower() in _SPLITS}):
        raise DataError(f"{folder} holds splits. Name one: {', '.join(str(folder / split) for split in splits)}.")
    if len({len(file.parts) for file in files}) > 1:
        raise DataError(f"{folder} has images at several depths. Put each image in a folder named after its class.")
    for number, file in enumerate(files, 1):
        gold = {"expected": file.parent.name} if len(classes) > 1 else {}
        yield SourceRow(number, {"id": file.as_posix(), "image": str(folder.absolute() / file), **gold})


def _files_in(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not _SYSTEM_FILE.match(name)]
        yield from (Path(parent, name) for name in names if not _SYSTEM_FILE.match(name))
