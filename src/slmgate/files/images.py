"""Images by content. A message holds only an image's name, which is the hash of its bytes with a suffix.

The bytes stay in files, and are read when a model is asked.
"""

import base64
import hashlib
import io
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from slmgate.errors import DataError
from slmgate.files.digests import remembered
from slmgate.files.writing import replacing
from slmgate.limits import MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS
from slmgate.records import Message, Request, as_text

FOLDER = "images"
NAME = re.compile(r"[0-9a-f]{64}\.(jpeg|png|webp|gif|bmp|tiff)")
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_ORIENTATION = 0x0112
_ON_ITS_SIDE = (5, 6, 7, 8)
_THUMBNAIL_PIXELS = (320, 320)

# Where this process has seen images. Each read checks the hash, so a wrong file is never used.
_files: dict[str, Path] = {}
_folders: dict[Path, None] = {}


def look_in(folder: Path) -> None:
    """Makes the images that are kept in this `folder` readable by name."""
    _folders[folder.absolute()] = None


def known(source: Path | bytes) -> str:
    """The name of an image in a file or in memory. Raises ValueError, with the cause, for one that cannot be used."""
    data = bytes_of(source)
    sha256 = hashlib.sha256(data).hexdigest()
    name = f"{sha256}.{remembered(['image format', sha256], str, lambda: _checked_format(data))}"
    if isinstance(source, Path):
        _files[name] = source.absolute()
    else:
        _files[name] = Path(_scratch().name, name)
        _files[name].write_bytes(data)
    return name


def bytes_of(source: Path | bytes) -> bytes:
    """Raises ValueError for a file that is missing or too large."""
    if isinstance(source, bytes):
        return source
    try:
        if not source.is_file():
            raise ValueError("there is no such file")
        if source.stat().st_size > MAX_IMAGE_BYTES:
            raise ValueError(f"it has more than {MAX_IMAGE_BYTES:,} bytes")
        return source.read_bytes()
    except OSError as error:
        raise ValueError(error.strerror) from None


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="slmgate-images-")


def _checked_format(data: bytes) -> str:
    from PIL import Image, ImageOps

    too_large = f"it has more than {MAX_IMAGE_PIXELS:,} pixels. Scale it down"
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        kind = "jpeg" if image.format == "MPO" else str(image.format).lower()  # A phone's photo with its preview.
        is_too_large = image.width * image.height > MAX_IMAGE_PIXELS
        has_pages = kind != "jpeg" and getattr(image, "is_animated", False)
        if not is_too_large:
            ImageOps.exif_transpose(image).load()
    except Image.DecompressionBombError:
        raise ValueError(too_large) from None
    except Exception:  # A decoder can fail in any way on damaged bytes.
        raise ValueError(f"it is damaged, or in none of the formats {', '.join(_FORMATS)}") from None
    if is_too_large or has_pages:
        raise ValueError(too_large if is_too_large else "it has several pages or frames. Save each as an image")
    if image.mode.partition(";")[0] in ("I", "F", "LAB"):  # Processors clip these to one colour.
        raise ValueError("it has 16 or 32 bits for a channel, or Lab colours. Save it as 8-bit RGB or grey")
    return kind


def read_image(name: str, folders: Sequence[Path] = ()) -> bytes:
    """The bytes of the image with this `name`, from these `folders` or else from wherever it has been seen."""
    paths = [None if folders else _files.get(name), *(folder / name for folder in folders or _folders)]
    for path in filter(None, paths) if NAME.fullmatch(name) else ():
        with suppress(ValueError):
            if name.startswith(hashlib.sha256(data := bytes_of(path)).hexdigest()):
                return data
    raise DataError(f"The image {_files.get(name, name)} is missing, or has changed since it was read.")


def keep_images(names: Iterable[str], folder: Path) -> None:
    """Copies each of the named images that the `folder` lacks into it."""
    for name in names:
        if not (folder / name).exists():
            with replacing(folder / name) as draft:
                draft.write_bytes(read_image(name))


def image_part(name: str) -> dict[str, str]:
    return {"type": "image", "name": name}


def name_of(part: object) -> str | None:
    """The name of the image that a part of a message stands for."""
    name = part.get("name") if isinstance(part, dict) and part.get("type") == "image" else None
    return name if isinstance(name, str) and NAME.fullmatch(name) else None


def parts_in(asked: str | list[Message]) -> list[Any]:
    """The parts of the messages that have any."""
    turns = () if isinstance(asked, str) else asked
    return [part for turn in turns if isinstance(turn.get("content"), list) for part in turn["content"]]


def images_in(*inputs: str | list[Message]) -> list[str]:
    """The names of the images in these inputs, in their order."""
    return [name for asked in inputs for part in parts_in(asked) if (name := name_of(part))]


def content_text(turn: Message) -> str:
    """A turn's content as a person would read it, with the start of each image's name in its place."""
    if not images_in([turn]):
        return as_text(turn.get("content") or "")
    return "\n".join(f"[image {name[:8]}]" if (name := name_of(part)) else _text(part) for part in turn["content"])


def _text(part: object) -> str:
    return as_text(part.get("text", part) if isinstance(part, dict) else part)


def is_image(part: object) -> bool:
    """Whether a part of a message is an image, by name or in any API's form."""
    return isinstance(part, dict) and part.get("type") in ("image", "image_url", "input_image")


def shows_images(request: Request) -> bool:
    return any(map(is_image, parts_in(request.messages)))


def with_images(request: Request) -> Request:
    """The request as a backend gets it: each image is upright, and in a data URL."""
    return replace(request, messages=with_urls(request.messages, data_url)) if images_in(request.messages) else request


def without_images(request: Request) -> Request:
    """The request's text alone, to compare with."""
    turns = [
        turn | {"content": [part for part in parts if not is_image(part)] or "."}
        if (parts := parts_in([turn]))
        else turn
        for turn in request.messages
    ]
    return replace(request, messages=turns)


def with_urls(messages: list[Message], url_of: Callable[[str], str]) -> list[Message]:
    """The `messages` with each image as a part of OpenAI's form. `url_of` gives the URL for an image's name."""

    def whole(part: object) -> object:
        return {"type": "image_url", "image_url": {"url": url_of(name)}} if (name := name_of(part)) else part

    return [
        turn | {"content": list(map(whole, turn["content"]))} if isinstance(turn.get("content"), list) else turn
        for turn in messages
    ]


def data_url(name: str) -> str:
    """An upright JPEG or PNG keeps its bytes. Runtimes differ on other formats, and most ignore EXIF rotation."""
    from PIL import Image, ImageOps

    data, kind = read_image(name), "jpeg" if name.endswith(".jpeg") else "png"
    image = Image.open(io.BytesIO(data), formats=_FORMATS)
    if not name.endswith(kind) or image.getexif().get(_ORIENTATION, 1) != 1:
        upright, file = ImageOps.exif_transpose(image), io.BytesIO()
        (upright.convert("RGB") if upright.mode in ("CMYK", "YCbCr") else upright).save(file, kind, quality=95)
        data = file.getvalue()
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


@cache
def size_of(name: str) -> tuple[int, int] | None:
    """An image's width and height when it is upright, if it is on this machine."""
    from PIL import Image

    with suppress(DataError):
        image = Image.open(io.BytesIO(read_image(name)), formats=_FORMATS)
        return (image.height, image.width) if image.getexif().get(_ORIENTATION) in _ON_ITS_SIDE else image.size
    return None


def thumbnails(asked: str | list[Message]) -> Iterator[str]:
    """A small data URL for each of an input's images that is on this machine."""
    for name in images_in(asked):
        from PIL import Image, ImageOps

        with suppress(DataError):
            image = ImageOps.exif_transpose(Image.open(io.BytesIO(read_image(name)), formats=_FORMATS)).convert("RGBA")
            image.thumbnail(_THUMBNAIL_PIXELS)
            image.save(file := io.BytesIO(), "webp", quality=50)
            yield f"data:image/webp;base64,{base64.b64encode(file.getvalue()).decode()}"
