"""Groups examples that are not independent of each other."""

from collections.abc import Hashable, Sequence

import numpy as np

from slmgate.stats.paired import Indices


def link(*keys: Sequence[Hashable | None]) -> Indices | None:
    """A cluster number for each example, or None if every example stands alone.

    Args:
        keys: Each holds one key for each example, or None. Examples that share any key are in one cluster.
    """
    parents = list(range(len(keys[0])))

    def root(place: int) -> int:
        while parents[place] != place:
            parents[place] = parents[parents[place]]
            place = parents[place]
        return place

    linked = False
    for column in keys:
        first: dict[Hashable, int] = {}
        for place, key in enumerate(column):
            if key is not None and (earlier := first.setdefault(key, place)) != place:
                parents[root(place)] = root(earlier)
                linked = True
    return np.array([root(place) for place in range(len(parents))], np.intp) if linked else None
