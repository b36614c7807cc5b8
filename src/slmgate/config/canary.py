"""A suite's `canary`: public benchmarks that detect a loss of general ability."""

from typing import Annotated

from msgspec import Meta, Struct

from slmgate.config.policy import Count, Fraction


class CanarySpec(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """`tasks` names lm-evaluation-harness tasks, groups or tags, either built in or from `task_folder`."""

    tasks: Annotated[tuple[str, ...], Meta(min_length=1)] = ("hellaswag", "arc_easy")
    limit: Count | None = None
    fewshot: Annotated[int, Meta(ge=0)] | None = None
    task_folder: str | None = None
    metric: str | None = None
    max_drop: Fraction | None = None
    block: bool = False
