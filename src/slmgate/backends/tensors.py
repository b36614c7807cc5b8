"""GGUF and safetensors files, read without a runtime: their headers, and their tensors a few rows at a time.

The `gguf` package's own reader makes two arrays for each token of the vocabulary, which takes seconds, and maps the
whole file. The `safetensors` package cannot give bfloat16 without torch.
"""

from __future__ import annotations

import math
import shutil
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import gguf
import msgspec
import numpy as np
from numpy.typing import NDArray

from slmgate.errors import DataError

Rows = NDArray[np.float32]

_STRING, _ARRAY = 8, 9
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_TYPE_OF = {str: _STRING, bool: 7, int: 4, float: 6}
_FLOATS = ("F32", "F16", "BF16")


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """Where a tensor lies. `kind` is the name of its type, such as `BF16` or `Q4_K`."""

    path: Path
    offset: int
    size_bytes: int
    shape: tuple[int, ...]
    kind: str

    @property
    def readable(self) -> bool:
        """The integers of a quantized checkpoint mean nothing without its method."""
        return self.kind in _FLOATS or self.kind.startswith(("Q", "IQ", "TQ", "MX"))

    def rows(self, start: int = 0, stop: int | None = None) -> Rows:
        """A part of the first axis, as a matrix. A vector's rows have one value each."""
        count = self.shape[0]
        start, stop = min(start, count), count if stop is None else min(stop, count)
        width, row_bytes = math.prod(self.shape[1:]), self.size_bytes // count
        if start == stop:
            return np.empty((0, width), np.float32)
        raw = np.fromfile(self.path, np.uint8, (stop - start) * row_bytes, offset=self.offset + start * row_bytes)
        if self.kind == "BF16":
            values = np.left_shift(raw.view("<u2"), 16, dtype=np.uint32).view(np.float32)
        else:
            values = gguf.dequantize(raw[np.newaxis], gguf.GGMLQuantizationType[self.kind])
        return np.reshape(values, (-1, width))


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def read_safetensors(path: Path) -> dict[str, StoredTensor]:
    """The tensors of one file, by name."""
    try:
        with path.open("rb") as file:
            header = _Header(file)
            entries = msgspec.json.decode(header.text(), type=dict[str, msgspec.Raw])
            entries.pop("__metadata__", None)
            tensors = {}
            for name, written in entries.items():
                entry = msgspec.json.decode(written, type=_Entry)
                begin, end = entry.data_offsets
                tensors[name] = StoredTensor(path, file.tell() + begin, end - begin, entry.shape, entry.dtype)
            header.check_holds(tensors)
    except (ValueError, msgspec.DecodeError) as error:
        raise DataError(f"{path}: not a complete safetensors file; it may be truncated ({error}).") from None
    return tensors


class GgufFile:
    """The header of one GGUF file: `fields` are its metadata, and `tensors` say where the weights lie."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.fields: dict[str, Any] = {}
        self.tensors: dict[str, StoredTensor] = {}
        self._spans: dict[str, tuple[int, int]] = {}
        try:
            with path.open("rb") as file:
                self._read(_Header(file))
        except (ValueError, KeyError, RecursionError) as error:
            raise DataError(f"{path}: not a complete GGUF file; it may be truncated ({error}).") from None

    def _read(self, header: _Header) -> None:
        if header.take(4) != b"GGUF" or header.number("I") not in (2, 3):
            raise ValueError("it does not start as a little-endian GGUF of version 2 or 3 does")
        tensor_count, field_count = header.number("Q"), header.number("Q")
        for _ in range(field_count):
            start, key = header.file.tell(), header.text()
            self.fields[key] = header.value(header.number("I"))
            self._spans[key] = (start, header.file.tell())
        start = header.file.tell()
        listed = [
            (header.text(), header.numbers("Q", header.number("I")), header.number("I"), header.number("Q"))
            for _ in range(tensor_count)
        ]
        self._listing = (start, header.file.tell())
        self._data_offset = self._aligned(header.file.tell())
        for name, sizes, number, offset in listed:
            kind = gguf.GGMLQuantizationType(number)
            block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
            size = math.prod(sizes) * block_bytes // block
            self.tensors[name] = StoredTensor(self.path, self._data_offset + offset, size, (*sizes[::-1],), kind.name)
        header.check_holds(self.tensors)

    def _aligned(self, offset: int) -> int:
        alignment = self.fields.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
        if not isinstance(alignment, int) or alignment < 1:
            raise ValueError(f"its alignment is {alignment!r}")
        return offset + -offset % alignment

    def copy(self, target: Path, changes: Mapping[str, Any]) -> None:
        """Writes the file with some fields changed. The tensors and all other fields are copied byte for byte.

        Args:
            target: The file to write.
            changes: Texts, numbers, truth values or lists of integers, by key. None removes a field.
        """
        kept = [span for key, span in self._spans.items() if key not in changes]
        added = [_encoded(key) + _field(value) for key, value in changes.items() if value is not None]
        with self.path.open("rb") as source, target.open("wb") as file:
            file.write(source.read(16) + struct.pack("<Q", len(kept) + len(added)))
            file.writelines(_between(source, *span) for span in kept)
            file.writelines([*added, _between(source, *self._listing)])
            file.write(bytes(self._aligned(file.tell()) - file.tell()))
            source.seek(self._data_offset)
            shutil.copyfileobj(source, file)


class _Header:
    """Reads the little-endian values of a header. No length in it is trusted beyond the file's size."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self._size = file.seek(0, 2)
        file.seek(0)

    def take(self, count: int) -> bytes:
        if count > self._size or len(data := self.file.read(count)) < count:
            raise ValueError("it ends inside its header")
        return data

    def numbers(self, code: str, count: int) -> list[Any]:
        data = self.take(count * struct.calcsize(code))
        return list(struct.unpack(f"<{count}{code}", data))

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def text(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.text()
        if kind != _ARRAY:
            return self.number(_NUMBERS[kind])
        kind, count = self.number("I"), self.number("Q")
        return self.numbers(_NUMBERS[kind], count) if kind in _NUMBERS else [self.value(kind) for _ in range(count)]

    def check_holds(self, tensors: Mapping[str, StoredTensor]) -> None:
        for name, tensor in tensors.items():
            if tensor.offset + tensor.size_bytes > self._size:
                raise ValueError(f"it ends before the tensor {name} does")


def _between(file: BinaryIO, start: int, end: int) -> bytes:
    file.seek(start)
    return file.read(end - start)


def _encoded(text: str) -> bytes:
    return struct.pack("<Q", len(data := text.encode())) + data


def _field(value: Any) -> bytes:
    if isinstance(value, list):
        return struct.pack(f"<IIQ{len(value)}i", _ARRAY, gguf.GGUFValueType.INT32, len(value), *value)
    kind = _TYPE_OF[type(value)]
    return struct.pack("<I", kind) + (_encoded(value) if kind == _STRING else struct.pack(f"<{_NUMBERS[kind]}", value))
