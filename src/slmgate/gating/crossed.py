"""Finds two tags whose shared examples hold a task's losses, where neither tag alone accounts for them."""

from collections import Counter
from collections.abc import Sequence
from itertools import combinations
from math import log

from slmgate.gating.groups import FALSE_FIND_RATE
from slmgate.stats.significance import log_enrichment_p

_FEWEST = 4
_MOST_TAGS = 12  # Of one example. The pairs of many more would take long to count.


def crossed_tags(tags: Sequence[Sequence[str]], lost: Sequence[bool]) -> str | None:
    """A sentence on the pair of tags with the most surprising share of the losses, if chance does not explain it.

    Args:
        tags: The slices and the gold labels of each example that could be lost.
        lost: Whether each was lost.
    """
    sizes: Counter[tuple[str, ...]] = Counter()
    hits: Counter[tuple[str, ...]] = Counter()
    for (own, is_lost), count in Counter(zip(map(tuple, tags), lost, strict=True)).items():
        named = sorted(set(own[:_MOST_TAGS]))
        for group in (*combinations(named, 1), *combinations(named, 2)):
            sizes[group] += count
            hits[group] += count * is_lost
    tried = [group for group, size in sizes.items() if len(group) == 2 and size >= _FEWEST]
    total_lost = sum(lost)

    def log_p(group: tuple[str, ...]) -> float:
        return log_enrichment_p(hits[group], sizes[group], total_lost, len(lost))

    def stands_out_in_each(group: tuple[str, ...]) -> bool:
        within = (log_enrichment_p(hits[group], sizes[group], hits[tag,], sizes[tag,]) for tag in group)
        return max(within) < log(FALSE_FIND_RATE / 5)

    found = [group for group in tried if hits[group] >= _FEWEST and stands_out_in_each(group)]
    if not found or log_p(best := min(found, key=log_p)) + log(len(tried)) > log(FALSE_FIND_RATE):
        return None
    return (
        f"{hits[best]:,} of {total_lost:,} losses have both {best[0]} and {best[1]}, against "
        f"{sizes[best] - hits[best]:,} of the {len(lost) - total_lost:,} examples that did not get worse."
    )
