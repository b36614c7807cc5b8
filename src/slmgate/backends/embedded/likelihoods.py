"""Likelihood requests as work for the scheduler, so that the options of a question share its context."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

from slmgate.backends.embedded.work import Scoring
from slmgate.backends.likelihoods import Tokenizes, continuation_tokens, likelihood_answer, windows
from slmgate.records import Generation, Request

Run = Callable[[list[Scoring]], Iterator[Scoring]]


def answer_likelihoods(
    requests: Sequence[Request], model: Tokenizes, context: int, run: Run
) -> Iterator[tuple[int, Generation]]:
    """Yields each request's index and answer as soon as all of its continuations are scored."""
    works: dict[tuple[int, ...], Scoring] = {}
    parts: list[list[list[tuple[Scoring, int]]]] = []  # By request and continuation: each window, and its last token.
    needed_by: dict[Scoring, set[int]] = defaultdict(set)
    for index, request in enumerate(requests):
        parts.append([])
        for continuation in request.continuations:
            parts[index].append([])
            for (*tokens, last), start in windows(*continuation_tokens(model, continuation), context):
                work = works.setdefault((start, *tokens), Scoring(tokens, start))
                work.add_ending(last)
                parts[index][-1].append((work, last))
                needed_by[work].add(index)

    def answer(index: int) -> tuple[int, Generation]:
        sums = [sum((work.totals[last] for work, last in found), 0.0) for found in parts[index]]
        greedy = [all(work.greedy[last] for work, last in found) for found in parts[index]]
        return index, likelihood_answer(requests[index], sums, greedy)

    unfinished = Counter(index for indices in needed_by.values() for index in indices)
    yield from (answer(index) for index in range(len(requests)) if not unfinished[index])
    for done in run(list(works.values())):
        unfinished.subtract(needed_by[done])
        yield from (answer(index) for index in sorted(needed_by[done]) if not unfinished[index])
