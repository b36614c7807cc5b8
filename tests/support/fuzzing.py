"""Seeded damage to good inputs. For a deeper search, set FUZZ_ROUNDS=20 to try 20 times as many."""

import os
import random

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "1"))

_NUMBERS = (0, -1, 2, 1.5, 1e308, 10**30, 10**400, float("nan"))
_TEXTS = ("", " ", "x", "A", "0", "²", "=1", "[]", "{}", "[1", "[null]", '{"a": 1}', "\0", "\ud800", "B-X", "assistant")
_NESTED = ([], [[]], [None], [1, "a"], ["a"], [{}], {}, {"": None}, {"text": 1}, {"role": "user"}, [{"role": []}])
ODD_VALUES = (None, True, *_NUMBERS, *_TEXTS, *_NESTED)


def draws(count):
    """A random generator for each case, so that one case can be repeated from its seed."""
    return map(random.Random, range(count * ROUNDS))


def altered(value, draw):
    """A copy of a JSON value in which one part is missing, doubled, or replaced by an odd value."""
    if not value or not isinstance(value, dict | list) or draw.random() < 0.15:
        return draw.choice(ODD_VALUES)
    copy, chance = value.copy(), draw.random()
    key = draw.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    if chance < 0.15:
        del copy[key]
    elif chance < 0.25 and isinstance(copy, list):
        copy.append(copy[key])
    else:
        copy[key] = altered(copy[key], draw)
    return copy


def spliced(data, draw, patches):
    """Text or bytes in which a few short stretches are cut out, or replaced by one of the patches."""
    for _ in range(draw.randint(1, 3)):
        start = draw.randint(0, len(data))
        data = data[:start] + draw.choice([data[:0], *patches]) + data[start + draw.choice((0, 1, 1, 4, 30)) :]
    return data


def crashes(read, cases, allowed):
    """Each place where `read` raised an error that is not `allowed`, with one case that leads there."""
    found = {}
    for case in cases:
        try:
            read(case)
        except allowed:
            continue
        except Exception as error:
            place, trace = None, error.__traceback__
            while trace := trace.tb_next:
                if "slmgate" in trace.tb_frame.f_globals["__name__"] or not place:
                    place = f"{trace.tb_frame.f_globals['__name__']}:{trace.tb_lineno}"
            found.setdefault((place, type(error)), f"{place}: {error!r:.120} for {case!a:.300}")
    return list(found.values())
