"""Decisions for the reports to show: made-up outputs, put through the real gate."""

import json
import random

from support.scores import decide

from slmgate.config.policy import Policy
from slmgate.gating.comparison import Comparison
from slmgate.records import Example, Generation, Identity, Manifest, Outcome, Prompting, Run, Selection, digest

LANGUAGES = {"en": "Order {} cost {} {}, and it never came.", "de": "Bestellung {} über {} {} kam beschädigt an."}
# Text that one format or another would obey.
HOSTILE = (
    '</script><script>alert(1)</script><img src=x onerror="alert(1)"> [bold red]x[/] [/nope] :smile: \x1b[2J\x9b\x00\r'
    "]]> &amp; | `a` **b** [c](https://example.invalid) ![d](e) @someone #12\n# title\u202e {{ 7*7 }} 日本語"
)


def run_of(model, outcomes, task="tickets", pinned="verified", **settings):
    manifest = Manifest(
        model=Identity(backend="llamacpp", pinned=pinned, weights_sha256=digest(model), settings=settings),
        prompting=Prompting(),
        dataset_sha256=digest(task),
        selection=Selection("dev", None, len(outcomes), digest(len(outcomes))),
        scorers=[],
    )
    return Run(id=manifest.run_id, model=model, task=task, outcomes=outcomes, manifest=manifest)


def decision_of(baseline, candidate, findings=(), **policy):
    return decide([Comparison(baseline, candidate, Policy(**policy))], findings)


def tickets(n=240, *, broken=True, teams=3, pinned="verified", findings=()):
    """A `broken` candidate says USD on every third German ticket. It always mends every 80th id."""
    before, after = [], []
    for index in range(n):
        example = _ticket(index, teams)
        wrong_id = {"order_id": "A-0"} if index % 80 == 0 else {}
        wrong_currency = {"currency": "USD"} if broken and index % 6 == 1 else {}
        before.append(_outcome(example, example.expected | wrong_id))
        after.append(_outcome(example, example.expected | wrong_currency))
    baseline = run_of("prod", before, kv_cache="f16")
    candidate = run_of("v7.Q4_K_M", after, pinned=pinned, kv_cache="q8_0")
    return decision_of(baseline, candidate, findings, critical=("lang:*",))


def saying(text, n=60):
    """A block in which every name and text holds `text`."""

    def outcomes(output, score):
        examples = (Example(f"{index} {text}", f"{text} {index}", text, (f"s {text}",)) for index in range(n))
        scores = {"score": score, f"field.{text}": score}
        return [Outcome(example, [Generation(output)], scores, reason=text) for example in examples]

    baseline = run_of(f"old {text}", outcomes(text, 1.0), task=text, note="none")
    return decision_of(baseline, run_of(f"new {text}", outcomes(f"wrong {text}", 0.0), task=text, note=text))


def _ticket(index, teams):
    draw = random.Random(index)
    language = list(LANGUAGES)[index % 2]
    gold = {"order_id": f"A-{draw.randrange(10**6)}", "total": draw.randrange(10**4) / 100, "currency": "EUR"}
    slices = (f"lang:{language}", f"team:{draw.randrange(teams)}", *["tier:gold"] * (index % 13 == 0))
    return Example(f"t-{index}", LANGUAGES[language].format(*gold.values()), gold, slices)


def _outcome(example, answer):
    right = {name: value == example.expected[name] for name, value in answer.items()}
    scores = {"score": float(all(right.values())), "json_valid": 1.0}
    scores |= {f"field.{name}": float(ok) for name, ok in right.items()}
    faults = [f"{name}: expected {example.expected[name]}, got {answer[name]}" for name in right if not right[name]]
    return Outcome(example, [Generation(json.dumps(answer))], scores, answer, "; ".join(faults) or None)
