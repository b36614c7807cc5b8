"""Picks a few examples for slow measurements."""

import random
from collections.abc import Sequence

from slmgate.records import Example
from slmgate.runs.tasks import Task


def sample(tasks: Sequence[Task], size: int) -> list[tuple[Task, Example]]:
    """The sample is deterministic. A smoke task is used only if there is no other task."""
    real = [task for task in tasks if not task.spec.smoke] or tasks
    pool = [(task, example) for task in real for example in task.examples]
    drawn = random.Random(0).sample(range(len(pool)), min(size, len(pool)))
    return [pool[place] for place in sorted(drawn)]
