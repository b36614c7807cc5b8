"""Requests for a backend, and its answers in their order."""

import json

from slmgate.data.tickets import make_tickets
from slmgate.records import Decoding, Request


def ask(text, schema=None, grammar=None, repeat=0, **decoding):
    decoding = Decoding(**{"max_tokens": 12, **decoding})
    return Request([{"role": "user", "content": text}], decoding, schema=schema, grammar=grammar, repeat=repeat)


def fewshot_requests(count, max_tokens):
    prefix = [{"role": "system", "content": "Extract the order id, amount and currency from the ticket as JSON."}]
    for shot in make_tickets(2, seed=1):
        prefix.append({"role": "user", "content": shot["input"]})
        prefix.append({"role": "assistant", "content": json.dumps(shot["expected"])})
    return [
        Request([*prefix, {"role": "user", "content": ticket["input"]}], Decoding(max_tokens=max_tokens))
        for ticket in make_tickets(count, seed=0)
    ]


def answers(backend, requests):
    found = dict(backend.generate(requests))
    return [found[index] for index in range(len(requests))]


def texts(backend, requests):
    return [answer.text for answer in answers(backend, requests)]
