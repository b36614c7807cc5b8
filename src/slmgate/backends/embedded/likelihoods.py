"""Likelihood requests as work for the scheduler, so that the options of a question share its context."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

from slmgate.backends.embedded.work import Scoring
from slmgate.backends.likelihoods import Tokenizes, continuation_tokens, likelihood_answer, overflow, windows
from slmgate.records import Generation, Request

Run = Callable[[list[Scoring]], Iterator[Scoring]]
_Tokenized = list[tuple[list[int], int]]

# Each of a request's continuations holds the whole prompt, so a task with many labels is taken in parts.
_TOKENS_AT_ONCE = 2**21


def answer_likelihoods(
    requests: Sequence[Request], model: Tokenizes, context: int, run: Run
) -> Iterator[tuple[int, Generation]]:
    """Yields each request's index and answer as soon as all of its continuations are scored."""
    waiting: dict[int, _Tokenized] = {}
    size = 0
    for index, request in enumerate(requests):
        tokenized = [continuation_tokens(model, continuation) for continuation in request.continuations]
        if too_long := overflow(request, tokenized, context):
            yield index, too_long
            continue
        waiting[index] = tokenized
        size += sum(len(tokens) for tokens, _ in tokenized)
        if size >= _TOKENS_AT_ONCE:
            yield from _scored(requests, waiting, context, run)
            waiting, size = {}, 0
    yield from _scored(requests, waiting, context, run)


def _scored(
    requests: Sequence[Request], waiting: dict[int, _Tokenized], context: int, run: Run
) -> Iterator[tuple[int, Generation]]:
    works: dict[tuple[int, ...], Scoring] = {}
    # By request and continuation: each window, and its last token.
    parts: dict[int, list[list[tuple[Scoring, int]]]] = {index: [] for index in waiting}
    needed_by: dict[Scoring, set[int]] = defaultdict(set)
    for index, tokenized in waiting.items():
        for continuation in tokenized:
            parts[index].append([])
            for (*tokens, last), start in windows(*continuation, context):
                work = works.setdefault((start, *tokens), Scoring(tokens, start))
                work.add_ending(last)
                parts[index][-1].append((work, last))
                needed_by[work].add(index)

    def answer(index: int) -> tuple[int, Generation]:
        sums = [sum((work.totals[last] for work, last in found), 0.0) for found in parts[index]]
        greedy = [all(work.greedy[last] for work, last in found) for found in parts[index]]
        return index, likelihood_answer(requests[index], sums, greedy)

    unfinished = Counter(index for indices in needed_by.values() for index in indices)
    yield from (answer(index) for index in waiting if not unfinished[index])
    for done in run(list(works.values())):
        unfinished.subtract(needed_by[done])
        yield from (answer(index) for index in sorted(needed_by[done]) if not unfinished[index])
