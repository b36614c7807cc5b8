"""How much of a fine-tune's update an artifact kept, and what went wrong if that is not all of it.

With D the update and R the artifact minus the fine-tune, the share is `1 + sum(R * D) / sum(D * D)`. A quantizer's
noise averages out of it, but a coarse one also shrinks every weight. So the part of D along the weights is left out.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from slmgate.backends.checkpoint import Checkpoint
from slmgate.backends.tensors import Rows
from slmgate.checks.trace.layouts import (
    EMBEDDING,
    OUTPUT,
    Tensor,
    UnreadableError,
    Weights,
    laid_out_as,
    padded,
    weights_of,
)
from slmgate.results.trace import Cause, Kept, WeightsFound

_VALUES_AT_A_TIME = 2**16  # They stay in the processor's cache.
_SAMPLED_VALUES = 2**12  # of each such part, for the figures that need no precision
_SIGMAS, _TOLERANCE = 5, 0.02
_LAYERS = ("attention", "feed-forward", "norms")
_ENDS = {EMBEDDING: "embedding", OUTPUT: "output layer"}

# The most noise of each type, as a share of the largest weight among 32. An importance matrix adds some, on purpose.
_NOISE = {"F32": 0.0, "F16": 0.0, "BF16": 0.0, "Q8_0": 0.0026, "Q6_K": 0.016, "Q3_K": 0.13}
_NOISE |= dict.fromkeys(("Q5_0", "Q5_1", "Q5_K"), 0.032)
_NOISE |= dict.fromkeys(("Q4_0", "Q4_1", "Q4_K", "IQ4_NL", "IQ4_XS"), 0.064)
# The values to which bitsandbytes rounds, as shares of the largest weight among 64.
_FP4 = np.array([1 / 192, 1 / 6, 1 / 4, 1 / 3, 1 / 2, 2 / 3, 1])
_GRIDS = {
    "NF4": np.array([-1e4, -6962, -5251, -3949, -2844, -1848, -911, 0, 796, 1609, 2461, 3379, 4407, 5626, 7230, 1e4])
    / 1e4,
    "FP4": np.array([*-_FP4[::-1], 0, *_FP4]),
}


def _bfloat16(values: Rows) -> Rows:
    bits = values.view(np.uint32)
    rounded: Rows = ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)
    return rounded


_ROUNDINGS: dict[str, Callable[[Rows], Rows]] = {
    "float32": lambda values: values,
    "float16": lambda values: values.astype(np.float16).astype(np.float32),
    "bfloat16": _bfloat16,
}


@dataclass
class _Sums:
    """Products over one tensor of its weights `w`, its update `d` and the artifact's residual `r`."""

    name: str
    is_vector: bool
    of: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))

    @property
    def group(self) -> str:
        if self.is_vector:
            return "norms"
        return _ENDS.get(self.name) or ("attention" if "attn" in self.name else "feed-forward")

    @property
    def _along(self) -> float:
        """How much of the weights is in the update. One that only rescales them is measured as it is."""
        along = _ratio(self.of["wd"], self.of["ww"])
        return along if along * self.of["wd"] < self.of["dd"] / 2 else 0.0

    @property
    def update(self) -> float:
        return self.of["dd"] - self._along * self.of["wd"]

    @property
    def kept(self) -> float:
        return 1 + _ratio(self.of["rd"] - self._along * self.of["rw"], self.update)

    @property
    def error(self) -> float:
        """The standard error of `kept`. The noise is not the same for all weights, so each is taken by its own."""
        lost = self.kept - 1
        spread = self.of["rdrd"] - 2 * lost * self.of["rddd"] + lost**2 * self.of["dddd"]
        return _ratio(math.sqrt(max(spread, 0)), self.update)

    @property
    def unexplained(self) -> float:
        """The part of the residual that no multiple of the update accounts for."""
        return self.of["rr"] - _ratio(self.of["rd"] ** 2, self.of["dd"])

    @property
    def differs(self) -> bool:
        """Whether the artifact differs in a way that neither the update nor its type explains."""
        return not self.unexplained <= self.of["noise"] + 1e-4 * self.of["rr"]

    def kept_by(self, rounding: str) -> float:
        """What a correct merge keeps, if it is saved in this type."""
        return 1 + _ratio(self.of[rounding], self.of["sampled dd"])

    def add(self, tuned: Rows, base: Rows | None, artifact: Rows, kind: str) -> None:
        w, r = tuned.ravel(), (artifact - tuned).ravel()
        self._products(ww=(w, w), rr=(r, r), rw=(r, w))
        if base is not None and base is not tuned and (d := (tuned - base).ravel()).any():
            rd, dd = r * d, d * d
            self._products(dd=(d, d), wd=(w, d), rd=(r, d), rdrd=(rd, rd), rddd=(rd, dd), dddd=(dd, dd))
        every = max(len(w) // _SAMPLED_VALUES, 1)
        self._add_sample(tuned[::every].ravel(), (tuned if base is None else base)[::every].ravel(), kind, len(w))
        if base is not None and not self.is_vector and self.name not in _ENDS and not self.of["NF4 nn"]:
            self._add_grids(base.ravel()[:_SAMPLED_VALUES], r)

    def _add_sample(self, w: Rows, base: Rows, kind: str, count: int) -> None:
        d, squares = w - base, float(w @ w)
        errors = {name: rounded(w) - w for name, rounded in _ROUNDINGS.items()}
        self._products(**{name: (error, d) for name, error in errors.items()}, **{"sampled dd": (d, d)})
        # Any step may have rounded to 16 bits.
        noise = 1.3 * sum(float(error @ error) for error in errors.values()) + 1e-12 * (squares + len(w))
        if share := _NOISE.get(kind, math.inf):
            largest = np.abs(w[: len(w) // 32 * 32]).reshape(-1, 32).max(axis=1)
            noise += 32 * share**2 * float(largest @ largest) if largest.any() else 0
        self.of["noise"] += noise * count / len(w)
        self.of["sampled ww"] += squares * count / len(w)

    def _add_grids(self, base: Rows, r: Rows) -> None:
        """Whether the residual holds the very noise that loading the base in 4 bits would have added."""
        blocks = base[: len(base) // 64 * 64].reshape(-1, 64)
        largest = np.abs(blocks).max(axis=1, keepdims=True) + 1e-30
        for name, grid in _GRIDS.items():
            n = (grid[np.searchsorted((grid[1:] + grid[:-1]) / 2, blocks / largest)] * largest - blocks).ravel()
            self._products(**{f"{name} nn": (n, n), f"{name} rn": (r[: len(n)], n)})

    def _products(self, **pairs: tuple[Rows, Rows]) -> None:
        for name, (first, second) in pairs.items():
            self.of[name] += float(np.einsum("i,i", first, second))


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole > 0 else 0.0


class _Group:
    """Several tensors, each weighted by the size of its update."""

    def __init__(self, tensors: Sequence[_Sums]) -> None:
        self.tensors = tensors
        self.updated = [sums for sums in tensors if sums.update > 0]
        self.update = sum(sums.update for sums in self.updated)
        self.kept = self.mean(lambda sums: sums.kept)
        self.error = _ratio(math.hypot(*(sums.update * sums.error for sums in self.updated)), self.update)
        self.noise = math.sqrt(max(self.share("unexplained", "ww"), 0))

    def mean(self, value: Callable[[_Sums], float]) -> float:
        return _ratio(sum(sums.update * value(sums) for sums in self.updated), self.update)

    def share(self, part: str, whole: str) -> float:
        parts = (sums.unexplained if part == "unexplained" else sums.of[part] for sums in self.tensors)
        return _ratio(sum(parts), sum(sums.of[whole] for sums in self.tensors))

    def fits(self, expected: Callable[[_Sums], float]) -> bool:
        """Whether the tensors kept these shares, together and one by one."""
        slack = _TOLERANCE + 2 * self.noise**2
        if abs(self.kept - self.mean(expected)) > slack + _SIGMAS * self.error:
            return False
        # Few tensors may be further off by chance.
        chance = 1.5 + _SIGMAS**2 / max(len(self.updated), 1)
        return self.mean(lambda sums: (sums.kept - expected(sums)) ** 2 - chance * sums.error**2) <= slack**2

    @property
    def merged_in(self) -> str | None:
        """The type in which a correct merge gives these shares, if there is one."""
        fitting = (name for name in _ROUNDINGS if self.fits(lambda sums, name=name: sums.kept_by(name)))  # type: ignore[misc]
        return next(fitting, None)

    @property
    def differing(self) -> list[_Sums]:
        return [sums for sums in self.tensors if sums.differs]

    @property
    def evidence(self) -> str:
        return f"It kept {self.kept:z.1%} (±{2 * self.error:.1%}) of the update"


@dataclass(frozen=True)
class WeightsCheck:
    """What the weights show. `rounded_in` names a 16-bit type in which the merge lost a part of the update."""

    found: WeightsFound
    faults: list[Cause] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    rounded_in: str | None = None


def compare_weights(
    source: Checkpoint | Path,
    artifact: Checkpoint | Path,
    base: Path | None,
    used: Mapping[int, str],
    new: Collection[int],
) -> WeightsCheck:
    """Reads both models' tensors, a part of one at a time.

    Args:
        source: The fine-tune: an adapter on its base, a checkpoint, or a GGUF.
        artifact: What was made from it.
        base: The base of a source that is a full fine-tune, if it is known.
        used: The added tokens that the prompts and answers use, by id.
        new: Those of them that the base does not know.
    """
    try:
        weights = weights_of(source, base)
        tensors, is_known = laid_out_as(source, weights.tensors, artifact)
    except UnreadableError as error:
        return not_compared(str(error))
    matched, unmatched = [], {}
    with np.errstate(all="ignore"):
        for name, tuned, start, exported in _pairs(weights, tensors):
            sums = _measure(name, tuned, start, exported) if _fits(name, tuned, exported) else None
            # Of an unknown architecture, a tensor that differs may only be stored in another form.
            if sums and (is_known or not sums.differs or sums.unexplained < 0.01 * sums.of["ww"]):
                matched.append(sums)
            else:
                unmatched[name] = _measure(name, tuned, start, tuned).update if start and start is not tuned else 0.0
    misfits = [name for name in unmatched if name in tensors and is_known]
    faults = [*_untrained_tokens(weights, used, new)]
    if misfits:
        shapes = [" × ".join(map(str, side[misfits[0]].shape)) for side in (tensors, weights.tensors)]
        faults.append(_other("base", f"It is another model: {misfits[0]} is {shapes[0]}, and not {shapes[1]}."))
    if not matched:
        check = not_compared("no tensor could be matched")
        return WeightsCheck(check.found, faults, check.notes)
    return _judged(matched, unmatched, faults, isinstance(source, Checkpoint) and source.adapter is not None)


def not_compared(reason: str) -> WeightsCheck:
    return WeightsCheck(WeightsFound(), notes=[f"The weights were not compared: {reason}."])


def _pairs(weights: Weights, artifact: dict[str, Tensor]) -> Iterator[tuple[str, Tensor, Tensor | None, Tensor | None]]:
    """Each tensor in the fine-tune, the base and the artifact. A model with no output layer uses its embedding."""
    base = weights.base or {}
    for name, tuned in weights.tensors.items():
        sides = [side.get(name) or (side.get(EMBEDDING) if name == OUTPUT else None) for side in (base, artifact)]
        yield name, tuned, sides[0] if _fits(name, tuned, sides[0]) else None, sides[1]
    # An adapter that changes only the embedding of a tied model may or may not mean the output layer too.
    embedding = weights.tensors.get(EMBEDDING)
    if embedding and OUTPUT in artifact.keys() - weights.tensors.keys() and base.get(EMBEDDING, embedding) is embedding:
        yield OUTPUT, embedding, None, artifact[OUTPUT]


def _fits(name: str, tuned: Tensor, other: Tensor | None) -> bool:
    """Tools pad the vocabulary, or cut its padding."""
    first = 1 if name in (*_ENDS, "lm_head.bias", "token_embd.weight", "output.weight") else 0
    return other is not None and other.shape[first:] == tuned.shape[first:]


def _parts(tensor: Tensor, rows: int) -> list[tuple[int, int]]:
    step = max(_VALUES_AT_A_TIME // math.prod(tensor.shape[1:]), 1)
    return [(begin, min(begin + step, rows)) for begin in range(0, rows, step)]


def _measure(name: str, tuned: Tensor, base: Tensor | None, artifact: Tensor | None) -> _Sums:
    assert artifact
    sums = _Sums(name, len(tuned.shape) == 1)
    for begin, end in _parts(tuned, min(tuned.shape[0], artifact.shape[0])):
        rows = tuned.rows(begin, end)
        start = None if base is None else rows if base is tuned else padded(base.rows(begin, end), end - begin)
        sums.add(rows, start, artifact.rows(begin, end), artifact.kind)
    sums.of["noise"] *= _ratio(sums.of["ww"], sums.of["sampled ww"]) or 1
    sums.of["noise"] += artifact.slack**2 * math.prod(tuned.shape)
    return sums


def _judged(matched: list[_Sums], unmatched: dict[str, float], faults: list[Cause], is_adapter: bool) -> WeightsCheck:
    if broken := [sums.name for sums in matched if not math.isfinite(sums.of["rr"])]:
        message = f"{broken[0]} holds values that are not finite, as after an overflow in float16."
        return WeightsCheck(WeightsFound(), [*faults, _other("damaged", message)])
    whole, layers = _Group(matched), _Group([sums for sums in matched if sums.group in _LAYERS])
    groups = {name: _Group([sums for sums in matched if sums.group == name]) for name in (*_LAYERS, *_ENDS.values())}
    notes = []
    if grid := next((name for name in _GRIDS if layers.share(f"{name} rn", f"{name} nn") > 0.7), None):
        if layers.kept < 0.8:
            message = f"The adapter was merged into the base in 4 bits ({grid}), which rounded it away."
            faults.append(_other("four-bit-merge", f"{message} {layers.evidence}, and has that base's noise."))
        else:
            notes.append(f"The adapter was merged into a base that had been rounded to {grid}, as QLoRA trains on.")
    elif fault := _in_layers(layers, is_adapter):
        faults.append(fault)
    else:
        faults += filter(None, (_in_end(name, groups[name]) for name in _ENDS.values()))
    rounded_in = layers.merged_in if layers.merged_in != "float32" and not faults and not grid else None
    if rounded_in:
        notes.append(
            f"A merge in {rounded_in} rounded away {1 - layers.kept:.0%} of the update. One in float32 would not."
        )
    compared = whole.update / (whole.update + sum(unmatched.values())) if whole.update else None
    if unmatched:
        share = "" if compared is None else f" They hold {1 - compared:.0%} of the update."
        notes.append(f"{len(unmatched):,} tensors, such as {min(unmatched)}, could not be matched or compared.{share}")
    shares = [Kept(group=name, kept=one.kept, error=one.error) for name, one in groups.items() if one.updated]
    found = WeightsFound(
        kept=whole.kept if whole.updated else None,
        error=whole.error if whole.updated else None,
        groups=shares,
        compared=compared,
        noise=whole.noise,
        tensors=len(matched),
        unmatched=sorted(unmatched),
    )
    return WeightsCheck(found, faults, notes, rounded_in)


def _in_layers(layers: _Group, is_adapter: bool) -> Cause | None:
    garbled = [sums.name for sums in layers.differing if sums.unexplained > sums.of["ww"] / 2]
    if 0 < len(garbled) < len(layers.tensors) / 2:
        where = f"{len(garbled):,} of {len(layers.tensors):,} tensors, such as {garbled[0]}"
        return _other("damaged", f"The conversion garbled {where}: they have nothing in common with the fine-tune's.")
    untouched = [sums for sums in layers.tensors if not sums.update > 0]
    if (foreign := [sums for sums in untouched if sums.differs]) and (is_adapter or not layers.updated):
        size = _Group(foreign).noise
        where = f"{len(foreign):,} of {len(untouched):,} tensors"
        evidence = f"differ by {size:.2%} of their size, beyond what rounding explains. One is {foreign[0].name}."
        if is_adapter:
            return _other("base", f"It was made from another base. {where} that the adapter does not change {evidence}")
        return _other("checkpoint", f"It was made from another checkpoint. {where} {evidence}")
    differs = bool(layers.differing)
    if layers.merged_in and not differs:
        return None
    if layers.fits(lambda _: 0) and not differs:
        lost = "adapter" if is_adapter else "fine-tuning"
        return Cause(
            kind="lost-adapter", message=f"The {lost} is lost, and these are the base's weights. {layers.evidence}."
        )
    if layers.fits(lambda sums: sums.kept > 0.5) and not differs:
        gone = [sums.name for sums in layers.updated if sums.kept <= 0.5]
        where = f"{len(gone):,} of {len(layers.updated):,} tensors, such as {gone[0]}"
        return Cause(kind="lost-adapter", message=f"The update is lost in {where}. {layers.evidence}.")
    if layers.fits(lambda _: layers.kept) and not differs:
        message = f"The update was merged at {layers.kept:.2f} times its scale. {layers.evidence}, alike in all tensors"
        return _other("scale", f"{message}, as after a merge with another `lora_alpha`, or after two merges.")
    shares = [sums.kept for sums in layers.updated]
    spread = f"from {min(shares):z.0%} to {max(shares):z.0%} in single tensors"
    beyond = f" {len(layers.differing):,} tensors differ beyond what rounding explains." if differs else ""
    return _other("checkpoint", f"It was made from another checkpoint. {layers.evidence}, and {spread}.{beyond}")


def _in_end(name: str, group: _Group) -> Cause | None:
    if group.merged_in and not group.differing:
        return None
    evidence = group.evidence if not group.merged_in else f"It differs by {group.noise:.1%} of its size"
    return _other(
        name.split()[0], f"The fine-tune's {name} is lost. {evidence} there, while the other layers are right."
    )


def _other(detail: str, message: str) -> Cause:
    return Cause(kind="other-weights", detail=detail, message=message)


def _untrained_tokens(weights: Weights, used: Mapping[int, str], new: Collection[int]) -> Iterator[Cause]:
    ends = [(weights.tensors[name], (weights.base or {}).get(name)) for name in _ENDS if name in weights.tensors]
    untrained = {token for tuned, base in ends if used for token in _untrained(tuned, base, used, new)}
    if untrained:
        names = ", ".join(used[token] for token in sorted(untrained)[:5])
        message = f"The fine-tune holds no trained embedding for {names}, which its prompts or answers use."
        yield _other("new-tokens", message)


def _untrained(tuned: Tensor, base: Tensor | None, used: Iterable[int], new: Collection[int]) -> Iterator[int]:
    """The tokens that have no row, or still the one that they began with: zeros, or the mean that a resize gives."""
    mean = sum(tuned.rows(*part).sum(axis=0) for part in _parts(tuned, tuned.shape[0])) / tuned.shape[0]
    spread = np.median(np.linalg.norm(tuned.rows(0, 1024) - mean, axis=1))
    for token in used:
        row = padded(tuned.rows(token, token + 1), 1)
        as_in_base = token in new and base is not None and np.array_equal(row, base.rows(token, token + 1))
        if as_in_base or np.linalg.norm(row) < 1e-6 * spread or np.linalg.norm(row - mean) < 0.005 * spread:
            yield token
