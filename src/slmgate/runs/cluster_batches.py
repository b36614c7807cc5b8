"""Cuts requests into batches for a cluster, so that prompts with the same beginning stay together."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import msgspec
from rapidfuzz.distance import Prefix

from slmgate.records import Request

_WORTH_SHARING = 64  # Characters. A shorter common beginning saves too little to matter.


class Batch(NamedTuple):
    """The places of some requests. Batches with the same `prefix` number share a beginning that others lack."""

    places: list[int]
    prefix: int


def batches(requests: Sequence[Request], size: int) -> Iterator[Batch]:
    """Sorts the prompts, and ends each batch where two neighbours have the least in common.

    Args:
        requests: Requests of any kind.
        size: The most requests in a batch. All batches but the last are more than half full.
    """
    prompts = list(map(_prompt, requests))
    order = sorted(range(len(requests)), key=prompts.__getitem__)
    common = [Prefix.similarity(prompts[a], prompts[b]) for a, b in pairwise(order)]
    by_all = min(common, default=0)
    # For each place in `order`, how much it shares with the one before it, beyond what all prompts share.
    shared = [0, *((length - by_all) // _WORTH_SHARING for length in common), 0]
    start = prefix = 0
    while start < len(order):
        ends = range(start + size, start + size // 2, -1)
        end = len(order) if ends[0] >= len(order) else min(ends, key=shared.__getitem__)
        prefix += not shared[start]
        yield Batch(order[start:end], prefix)
        start = end


def _prompt(request: Request) -> str:
    """The parts of a prompt, in about the order in which a model reads them."""
    first = request.continuations[0] if request.continuations else None
    parts = [first.messages, first.context] if first else [request.tools, request.messages]
    return msgspec.json.encode(parts).decode()
