"""What can blind an export: a projector that is missing, or that is another model's."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from slmgate.backends.checkpoint import Checkpoint, locate
from slmgate.backends.served.settings import is_url
from slmgate.backends.tensors import GgufFile, Rows, StoredTensor, read_safetensors
from slmgate.files.digests import matching
from slmgate.results.trace import Cause
from slmgate.runs.model import Model

_SAMPLED_VALUES = 256
# Rounding to 8 bits costs a cosine about 2e-5. Models of one family, which share a start, differ by 1e-3 or more.
_SAME, _RELATED = 1 - 2e-4, 0.9
_PRECISE_KINDS = ("F32", "F16", "BF16", "Q8_0")


def projector_faults(source: Checkpoint | Path, stage: Model, files: Checkpoint | Path | None) -> Iterator[Cause]:
    """For a `stage` that is shown images. A running server and a runtime's own flags may hold any projector."""
    options = stage.spec.options
    if not isinstance(files, Path) or is_url(stage.spec.source) or options.get("flags"):
        return
    if not options.get("mmproj"):
        yield Cause(kind="images", detail="no-projector", message="It has no projector, so it cannot see the images.")
    elif isinstance(source, Checkpoint) and not source.config.get("quantization_config"):
        projector = locate(options["mmproj"], stage.place, options.get("revision"))
        found, total = _matrices_from(source, projector)
        if 2 * found < total:
            message = (
                f"{projector.name} is another model's projector: {found} of its {total} matrices are the fine-tune's."
            )
            yield Cause(kind="images", detail="projector", message=message)


def _matrices_from(source: Checkpoint, projector: Path) -> tuple[int, int]:
    """How many of a projector's matrices start as one of the checkpoint's does, and how many it has.

    Names differ by architecture, and converters split or transpose a few, so only most of them can be found.
    """
    by_width: dict[int, list[Rows]] = defaultdict(list)
    for file in matching(source.base, ["*.safetensors"]):
        for tensor in filter(_is_matrix, read_safetensors(file).values()):
            thirds = (third * tensor.shape[0] // 3 for third in range(3))  # Attention's three matrices may be one.
            by_width[tensor.shape[1]] += [_start(tensor, row) for row in thirds]
    matrices = list(filter(_is_matrix, GgufFile(projector).tensors.values())) if by_width else []

    def is_known(tensor: StoredTensor) -> bool:
        least = _SAME if tensor.kind in _PRECISE_KINDS and not source.adapter else _RELATED
        start = _start(tensor, 0)
        return any(one @ start > least for one in by_width[tensor.shape[1]])

    return sum(map(is_known, matrices)), len(matrices)


def _is_matrix(tensor: StoredTensor) -> bool:
    return len(tensor.shape) == 2 and tensor.readable


def _start(tensor: StoredTensor, row: int) -> Rows:
    values = tensor.rows(row, row + 1)[0, :_SAMPLED_VALUES]
    direction: Rows = values / (np.linalg.norm(values) or np.float32(1))
    return direction
