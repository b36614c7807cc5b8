"""A task's `choose` and `confidence` keys."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Among = Literal["labels", "options", "letters"] | Annotated[tuple[str | int | bool, ...], Meta(min_length=2)]


class ChooseSpec(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The model's answer is the most likely of some texts. It generates nothing.

    Attributes:
        among: The dataset's `labels`, the texts of each example's `options`, their `letters`, or a list of labels.
        per_character: Whether each log-likelihood is divided by the length of its text before they are compared.
        delimiter: The text before each choice. By default it is a space for a `plain` template, and otherwise empty.
    """

    among: Among
    per_character: bool = False
    delimiter: str | None = None

    @property
    def uses_options(self) -> bool:
        return self.among in ("options", "letters")


class ConfidenceSpec(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Measures how well the probability of an answer predicts whether it is right.

    Attributes:
        threshold: The lowest confidence at which the product uses an answer.
        bins: The number of equal ranges of confidence for the calibration error.
    """

    threshold: Annotated[float, Meta(gt=0, le=1)] | None = None
    bins: Annotated[int, Meta(ge=1, le=100)] = 10
