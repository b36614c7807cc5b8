"""The keyword arguments of every verb that runs a model."""

from pathlib import Path
from typing import TypedDict

from slmgate.records import Split


class RunOptions(TypedDict, total=False):
    """Each means what the flag of the same name means."""

    suite: str | None
    task: str | None
    data: str | Path | None
    scorer: str | None
    split: Split | None
    limit: int | None
    max_tokens: int | None
    concurrency: int | None
    allow_unpinned: bool
    resume: bool
    cluster: str | None
    config: str | Path | None
