"""Splits UTF-8 text into normalized words and hashes every run of them, all in NumPy."""

import functools
import unicodedata
from dataclasses import dataclass

import numpy as np
import regex
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]
Positions = NDArray[np.intp]

# The kinds of gap before a word: punctuation, a colon or line break in a field, a field boundary, a row boundary.
SPACE, PAUSE, FIELD, ROW = range(4)
FIELD_SEPARATOR = "\x1e"

_GAPS = {":": PAUSE, "\r": PAUSE, "\t": FIELD, FIELD_SEPARATOR: FIELD, "\n": ROW}
_ASCII = bytes(ord(c.lower()) if c.isalnum() else _GAPS.get(c, SPACE) for c in map(chr, range(128)))
_FOLD_BYTES = _ASCII + bytes(range(128, 256))
_IGNORED = regex.compile(r"[\p{Cf}\u0300-\u036f\u3099\u309a\p{Variation_Selector}--\u200b]", regex.V1)
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\u30fc]")
_NOT_WORD = regex.compile(r"[^\p{L}\p{N}\p{M}:]")

_MIX = np.uint64(0x9E3779B97F4A7C15)
_BASE = 0xD6E8FEB86659FD93
_KEEP_BYTES = np.array([2 ** (8 * size) - 1 for size in range(9)], np.uint64)
_HASHED_WORD_BYTES = 256
_NEAR_BYTES = 32


class _Folded(dict[int, str]):
    """Removes case, accents and width from each character. A Chinese or Japanese character counts as one word."""

    def __missing__(self, code: int) -> str:
        folded = chr(code)
        if code > 127:
            folded = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", folded).casefold())
            folded = _UNSPACED.sub(r" \g<0> ", _NOT_WORD.sub(" ", _IGNORED.sub("", folded)))
        self[code] = folded
        return folded


_FOLD_CHARACTERS = _Folded()


def _fold(data: bytes) -> bytes:
    """Only non-ASCII stretches are processed in Python."""
    if not data.isascii():
        wide = np.flatnonzero(np.frombuffer(data, np.uint8) > 127)
        last = np.append(np.diff(wide) > _NEAR_BYTES, True)
        pieces: list[bytes] = []
        done = 0
        for start, end in zip(wide[np.roll(last, 1)].tolist(), (wide[last] + 1).tolist(), strict=True):
            pieces += data[done:start], data[start:end].decode(errors="replace").translate(_FOLD_CHARACTERS).encode()
            done = end
        data = b"".join([*pieces, data[done:]])
    return data.translate(_FOLD_BYTES)


@functools.lru_cache(maxsize=2)
def _powers(bits: int) -> tuple[Hashes, Hashes]:
    """The powers of the base and of its inverse, modulo 2**64."""
    rising, falling = (np.cumprod(np.full(2**bits, base, np.uint64)) for base in (_BASE, pow(_BASE, -1, 2**64)))
    return rising.view(np.uint64), falling.view(np.uint64)


def _word_hashes(text: bytes, starts: Positions, lengths: Positions) -> Hashes:
    """Reads eight bytes of every word at once, then the next eight of the few that are longer."""
    eights: Hashes = np.ndarray(len(text) - 7, "<u8", text, strides=(1,))
    hashes = _mixed(eights[starts] & _KEEP_BYTES.take(lengths, mode="clip"))
    longer = np.flatnonzero(lengths > 8)
    for offset in range(8, _HASHED_WORD_BYTES, 8):
        if not len(longer):
            break
        left = lengths[longer] - offset
        hashes[longer] = _mixed(
            hashes[longer] + (eights[starts[longer] + offset] & _KEEP_BYTES.take(left, mode="clip"))
        )
        longer = longer[left > 8]
    return hashes


def _mixed(values: Hashes) -> Hashes:
    values *= _MIX
    values ^= values >> np.uint64(29)
    return values


@dataclass(frozen=True)
class Words:
    """`gaps` has one more entry than there are words: what lies before each, and after the last."""

    text: bytes
    starts: Positions
    gaps: NDArray[np.uint8]
    row_starts: Positions
    sums: Hashes
    unwind: Hashes

    @classmethod
    def of(cls, data: bytes) -> "Words":
        text = bytes([FIELD]) + _fold(data) + bytes([FIELD] * 8)
        codes = np.frombuffer(text, np.uint8)
        in_word = codes > ROW
        edges = np.flatnonzero(in_word[1:] != in_word[:-1])
        starts = edges[::2] + 1
        marks = np.flatnonzero(codes - np.uint8(PAUSE) < ROW)
        before, kinds = np.searchsorted(starts, marks), codes[marks]
        gaps = np.zeros(len(starts) + 1, np.uint8)
        np.maximum.at(gaps, before, kinds)

        # With the running sum of word * base**position, any run's hash is one subtraction and one product.
        wind, unwind = _powers(max(18, len(starts).bit_length()))
        hashes = _word_hashes(text, starts, edges[1::2] - edges[::2])
        hashes *= wind[: len(hashes)]
        sums = np.zeros(len(hashes) + 1, np.uint64)
        np.cumsum(hashes, out=sums[1:])
        return cls(text, starts, gaps, before[kinds == ROW], sums, unwind)

    def __len__(self) -> int:
        return len(self.starts)

    def every_run(self, length: int) -> Hashes:
        """The hash of the `length` words from each position."""
        runs = self.sums[length:] - self.sums[:-length]
        runs *= self.unwind[: len(runs)]
        return runs

    def runs(self, first: Positions, length: int | Positions) -> Hashes:
        runs: Hashes = (self.sums[first + length] - self.sums[first]) * self.unwind[first]
        return runs

    def rows(self, positions: Positions) -> Positions:
        return np.searchsorted(self.row_starts, positions, "right")

    def spell(self, first: int, length: int) -> str:
        end = self.starts[first + length] if first + length < len(self) else None
        words = regex.split(rb"[\x00-\x03]+", self.text[self.starts[first] : end])
        return unicodedata.normalize("NFC", b" ".join(words).decode().strip())
