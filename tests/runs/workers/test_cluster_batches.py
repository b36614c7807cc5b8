"""Prompts with the same beginning go to one worker."""

from collections import deque

import pytest

from slmgate.records import Continuation, Request
from slmgate.runs.workers.client import Job, batches, take_job

SYSTEM = {"role": "system", "content": "An instruction that every prompt has. " * 5}


def asked(passage, question, likelihood=False):
    messages = [SYSTEM, {"role": "user", "content": f"{f'Passage {passage}. ' * 20}Question {question}"}]
    return Request([], continuations=(Continuation(messages, "", "A"),)) if likelihood else Request(messages)


@pytest.mark.parametrize("likelihood", [False, True])
def test_no_batch_ends_inside_a_passage_that_fits(likelihood):
    found = list(batches([asked(n % 6, n, likelihood) for n in range(18)], 8))
    assert [sorted(place % 6 for place in batch.places) for batch in found] == [
        [0, 0, 0, 1, 1, 1], [2, 2, 2, 3, 3, 3], [4, 4, 4, 5, 5, 5]
    ]  # fmt: skip
    assert len({batch.prefix for batch in found}) == 3


@pytest.mark.parametrize(("n", "size"), [(0, 4), (1, 1), (5, 1), (50, 8)])
def test_a_beginning_that_all_share_binds_no_batches(n, size):
    found = list(batches([asked(0, number) for number in range(n)], size))
    assert sorted(place for batch in found for place in batch.places) == list(range(n))
    assert len({batch.prefix for batch in found}) == len(found) == -(-n // size)


def test_a_worker_keeps_its_passage_and_shares_one_only_when_it_would_be_idle():
    found = batches([asked(n % 3, n) for n in range(36)], 4)
    line = deque(Job(lambda batch=batch: {place % 3 for place in batch.places}, prefix=batch.prefix) for batch in found)
    held, done = [None, None], [[], []]
    for turn in range(9):
        job = take_job(line, held[turn % 2], {held[1 - turn % 2]})
        held[turn % 2] = job.prefix
        done[turn % 2] += job.call()
    assert done == [[0, 0, 0, 2, 2], [1, 1, 1, 2]]
