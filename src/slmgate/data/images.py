"""Finds a row's images, in each form in which datasets hold them."""

import base64
import hashlib
import os
import re
from collections.abc import Collection, Iterator, Sequence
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
from slmgate.files.rows import column_name
from slmgate.records import Example, Message

IMAGE_KEYS = ("image", "images")
_SAMPLE = 200
_PLACEHOLDER = re.compile(r"\n?<image>\n?")
_URL = re.compile(r"(https?|s3|gs|hf)://", re.IGNORECASE)
_PICTURES = "jpe?g|jfif|png|webp|gif|bmp|tiff?|heic|avif"
_SUFFIX = re.compile(rf"\.({_PICTURES}|pdf|svg)$", re.IGNORECASE)
_PICTURE_PATH = re.compile(rf"[^<>\n]{{1,1000}}\.({_PICTURES})", re.IGNORECASE)
_TAGGED_PATH = re.compile(r"<img>(.+?)</img>")  # Qwen-VL's form
_IMAGE_COLUMN = re.compile("image|img|photo|picture|screenshot", re.IGNORECASE)
_FURTHER_IMAGE = re.compile(r"(image|img)_?\d+")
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


def refuse_unread_images(name: str, examples: Sequence[Example], exempt: Collection[str]) -> None:
    """Raises if a column that is not `exempt` holds images that the model would not get. `name` starts the message."""
    for key in sorted({key for one in examples for key in one.extra if column_name(key) not in exempt}):
        having = [example for example in examples if example.extra.get(key)]
        is_named = bool(_IMAGE_COLUMN.search(key))
        if not (is_named or 2 * sum(_is_picture(one.extra[key]) for one in having[:_SAMPLE]) > len(having[:_SAMPLE])):
            continue
        for example in having:
            value = example.extra[key]
            # Beside an image that is sent, a column such as `image_path` only says where it came from.
            is_another = isinstance(value, dict) or _FURTHER_IMAGE.fullmatch(column_name(key))
            if column_name(key) in IMAGE_KEYS or (listed_images(value) and (is_another or not image_key(example))):
                raise DataError(
                    f"{name}, example {example.id!r}: its `{key}` was not read as an image, so the model would "
                    "answer without it. Give the path of an image file in a column `image` or `images`, and publish an "
                    f"older dataset again. To leave it out on purpose, give the task `columns: {{ignore: [{key}]}}`."
                )


def _is_picture(cell: Any) -> bool:
    """Whether a cell is plainly an image, whatever its column is called. Any address or PDF may be a mere source."""
    written = _written(next(iter(as_list(cell)), None))
    return isinstance(written, str) and bool(_PICTURE_PATH.fullmatch(written) or _is_encoded_picture(written))


def _is_encoded_picture(written: str) -> bool:
    return written.startswith("data:image/") or bool(re.match(r"(data:,)?(/9j/|iVBORw0K|R0lGOD|UklGR)", written))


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
    """The hash of each image in a row of any shape, whose paths start at `folder`. A table's row is a list of cells."""
    if isinstance(row, list):
        cells = (cell for cell in row if isinstance(cell, str))
        row = [*row, *({"image": cell} for cell in cells if " " not in cell or cell.startswith("["))]
    return [_sha256(image, folder) for image in _images_at_any_depth(row, folder)]


def _images_at_any_depth(value: Any, folder: Path, key: str = "") -> Iterator[Any]:
    """Outside a column of images, a text counts only if there is such a file."""
    if column_name(key) in (*IMAGE_KEYS, "file_name") and (listed := listed_images(value)):
        yield from listed
    elif is_image(value):
        yield from [value] if _written(value) else []
    elif isinstance(value, list):
        for inner in value:
            yield from _images_at_any_depth(inner, folder, key)
    elif isinstance(value, dict):
        if isinstance(value.get("bytes"), str) and _is_picture(value):
            yield value
        else:
            for name, inner in value.items():
                yield from _images_at_any_depth(inner, folder, str(name))
    elif isinstance(value, str):
        if _is_encoded_picture(value):
            yield value
        else:
            is_path = _IMAGE_COLUMN.search(key) or _PICTURE_PATH.fullmatch(value)
            paths = [value] if is_path else _TAGGED_PATH.findall(value)
            yield from (path for path in paths if os.path.isfile(folder / path))  # noqa: PTH113 (Path's can raise)
