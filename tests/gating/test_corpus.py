"""Corpus metrics, lost classes and confusions, from files of outputs to a decision."""

import csv
import json
import random
import re

import pytest
import yaml
from support.scores import row_of, rules

import slmgate
from slmgate.errors import ConfigError

WORD_ERRORS = """
def grade(output, example):
    gold, said = example["expected"].split(), output.split()
    errors = sum(a != b for a, b in zip(gold, said)) + abs(len(gold) - len(said))
    return {"score": errors == 0, "counts": {"errors": errors, "words": len(gold)}}
"""


@pytest.fixture
def task(project, jsonl):
    """Writes a task from rows of (gold, baseline's output, candidate's output, the example's other keys)."""

    def write(rows, scorer, cluster=None, **gate):
        examples = [{"id": n, "input": f"case {n}", "expected": r[0], **dict(*r[3:])} for n, r in enumerate(rows)]
        jsonl("set.jsonl", examples)
        for side, name in ((1, "old.jsonl"), (2, "new.jsonl")):
            texts = (row[side] for row in rows)
            outputs = [text if isinstance(text, str | None) else json.dumps(text) for text in texts]
            jsonl(name, [{"id": n, "output": text} for n, text in enumerate(outputs) if text is not None])
        spec = {"data": "set.jsonl", "scorers": [scorer], "gate": gate} | ({"cluster": cluster} if cluster else {})
        (project / "slmgate.yaml").write_text(yaml.safe_dump({"tasks": {"t": spec}}))

    return write


def gate():
    return slmgate.gate("new.jsonl", "old.jsonl")


def told(decision, rule):
    return " ".join(reason.message for reason in decision.reasons if reason.rule == rule)


def class_lost():
    """Ten intents. The candidate gains on nine of them, and never says the tenth."""
    rows = [("lost", "lost", "c0")] * 15
    for n in range(585):
        gold, other = f"c{n % 9}", f"c{(n + 1) % 9}"
        rows.append((gold, other if n < 66 else gold, other if n < 38 else gold))
    return rows


def spans_lost():
    """Both sides get the same examples wholly right, but the candidate loses most of the others' spans."""
    gold = {"city": "Oslo", "day": "Monday", "time": "noon", "guest": "Ann", "room": "suite"}
    return [(gold, gold, gold)] * 80 + [(gold, gold | {"room": "x"}, {"city": "Oslo", "day": "x", "time": "x"})] * 60


@pytest.mark.parametrize(("metrics", "ruling"), [([], "block"), (["macro_f1"], "block"), (["recall.lost"], "block")])
def test_a_lost_class_is_found_though_accuracy_rose(task, metrics, ruling):
    task(class_lost(), "label", metrics=metrics)
    decision = gate()
    macro = row_of(decision, metric="macro_f1")
    assert (row_of(decision).delta, macro.baseline, macro.candidate) == pytest.approx((0.022, 0.90, 0.83), abs=0.005)
    assert (decision.decision, macro.verdict) == (ruling, "regressed")
    assert any(reason.level == "block" and reason.metric == "recall.lost" for reason in decision.reasons)
    assert "15 of 15 losses now say c0, and had the gold lost." in [one.message for one in decision.explanations]


@pytest.mark.parametrize("metrics", [[], ["recall.spam"], ["recall.*"]])
@pytest.mark.parametrize(("lost", "ruling"), [(6, "inconclusive"), (12, "block")])
def test_a_lost_class_is_found_under_exact(task, metrics, lost, ruling):
    task([("spam", "spam", "ham")] * lost + [("ham", "ham", "ham")] * 1_000, "exact", metrics=metrics)
    decision = gate()
    assert (decision.decision, decision.reasons[0].metric) == ("block" if metrics else ruling, "recall.spam")


def test_a_misspelt_class_is_an_error(task):
    task(class_lost(), "label", metrics=["recall.lsot"])
    with pytest.raises(ConfigError, match=r"recall\.lost"):
        gate()


def test_equal_models_seldom_lose_a_class(task):
    draws = random.Random(0)

    def answer(gold):
        return gold if draws.random() < 0.6 else f"c{draws.randrange(60)}"

    for _ in range(5):
        task([(gold, answer(gold), answer(gold)) for gold in [f"c{n % 60}" for n in range(480)]], "label")
        assert "class-collapse" not in rules(gate())


@pytest.mark.parametrize(("metrics", "ruling"), [([], "warn"), (["span_f1"], "block")])
def test_lost_spans_are_found_though_as_many_answers_are_perfect(task, project, metrics, ruling):
    task(spans_lost(), "spans", metrics=metrics)
    scorers = [{"type": "fields", "name": "whole", "main": True}, {"type": "spans", "name": "slots"}]
    config = {"tasks": {"t": {"data": "set.jsonl", "scorers": scorers, "gate": {"metrics": metrics}}}}
    (project / "slmgate.yaml").write_text(yaml.safe_dump(config))
    decision = gate()
    f1 = row_of(decision, metric="span_f1")
    assert (row_of(decision).delta, f1.baseline, f1.candidate) == pytest.approx((0, 0.914, 0.719), abs=0.001)
    assert decision.decision == "block"  # Without the metric, a class of spans has collapsed.
    assert any(reason.metric == "span_f1" and reason.level == ruling for reason in decision.reasons)


def test_a_slice_has_a_corpus_metric_of_its_own(task):
    rows = [
        (g, g, "a" if n < 20 and g == "b" else g, {"slices": [f"lang:{n // 60}"]}) for n, g in enumerate("ab" * 120)
    ]
    task(rows, "label")
    decision = gate()
    assert row_of(decision, "lang:0", "macro_f1").candidate == pytest.approx((60 / 70 + 40 / 50) / 2)
    assert row_of(decision, "lang:1", "macro_f1").delta == 0


def test_clusters_widen_the_interval(task):
    rows = [(*row, {"doc": f"{row[0]}-{n // 45}"}) for n, row in enumerate(class_lost())]
    task(rows, "label", "doc", metrics=["macro_f1"])
    assert row_of(gate(), metric="macro_f1").hi > 0


def test_a_floor_holds_for_a_corpus_metric(task):
    task(class_lost(), "label", floors={"macro_f1": 0.85, "recall.c1": 0.5})
    assert re.fullmatch(r"t: macro_f1 is 83\.\d+%, below its floor of 85.00%.*", told(gate(), "floor"))


def test_missing_answers_prove_nothing(task):
    task(
        [(gold, old, None if gold == "lost" else new) for gold, old, new in class_lost()], "label", metrics=["macro_f1"]
    )
    decision = gate()
    assert decision.decision == "inconclusive"
    assert row_of(decision, metric="macro_f1").lo < -0.06


def test_a_python_scorer_defines_one_that_outlives_its_file(task, project):
    (project / "wer.py").write_text(WORD_ERRORS)
    scorer = {"type": "python", "function": "wer.py:grade", "corpus_metrics": {"wer": "errors / words"}}
    rows = [("a b c d", "a b c x", "a x x x")] * 30 + [("a", "a", "a")] * 30
    task(rows, scorer | {"lower_is_better": ["wer"]}, metrics=["wer"])
    decision = gate()
    row = row_of(decision, metric="wer")
    assert (decision.decision, row.baseline, row.candidate, row.worse) == ("block", 0.2, 0.6, 30)

    history = slmgate.history("wer")
    assert sorted(point.value for point in history.points) == [0.2, 0.6]
    assert [fall.run for fall in history.falls] == decision.candidate.runs
    (project / "wer.py").unlink()
    assert slmgate.show(decision.candidate.runs[0]).run.metrics["wer"] == 0.6


def test_a_misspelt_count_is_no_zero(task, project):
    (project / "wer.py").write_text(WORD_ERRORS)
    task([("a", "a", "b")], {"type": "python", "function": "wer.py:grade", "corpus_metrics": {"wer": "erors / words"}})
    assert "the count 'errors', which is none of erors, words" in told(gate(), "missing-scores")


def test_the_explanation_names_the_confusion_and_the_crossed_slices(task):
    rows = []
    for n in range(600):
        lang, intent = ["da", "en", "de", "sv", "fi"][n % 5], ["reminder", "alarm", "music", "news"][n % 4]
        gold = {"intent": intent}
        new = {"intent": "alarm"} if (lang, intent) == ("da", "reminder") else gold
        rows.append((gold, gold, new, {"slices": [f"lang:{lang}"]}))
    task(rows, "fields")
    messages = [one.message for one in gate().explanations]
    assert "30 of 30 losses now say alarm as intent, and had the gold reminder." in messages
    assert any("30 of 30 losses have both lang:da and the intent reminder" in message for message in messages)


def test_macro_f1_equals_scikit_learns_on_banking77(task, shared):
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.metrics import f1_score, precision_recall_fscore_support
    from sklearn.naive_bayes import MultinomialNB
    from sklearn.pipeline import make_pipeline

    def read(name):
        with (shared / "data" / "banking77" / name).open(encoding="utf-8", newline="") as file:
            return zip(*list(csv.reader(file))[1:], strict=True)

    texts, golds = read("test.csv")
    said = make_pipeline(TfidfVectorizer(), MultinomialNB()).fit(*read("train.csv")).predict(texts).tolist()
    said[::50] = ["no idea"] * len(said[::50])
    task(list(zip(golds, said, said, strict=True)), "label")
    metrics, labels = slmgate.run("new.jsonl").runs[0].metrics, sorted(set(golds))
    assert metrics["macro_f1"] == pytest.approx(f1_score(golds, said, labels=labels, average="macro"), abs=1e-12)
    precision, recall, _, _ = precision_recall_fscore_support(golds, said, labels=labels, zero_division=0)
    assert [metrics[f"precision.{label}"] for label in labels] == pytest.approx(precision)
    assert [metrics[f"recall.{label}"] for label in labels] == pytest.approx(recall)


@pytest.mark.parametrize("word_order", [0, 2])
def test_chrf_equals_sacrebleus_on_gsm8k_solutions(task, shared, word_order):
    from sacrebleu import corpus_chrf

    folder = shared / "data" / "gsm8k"
    first, second = (
        [json.loads(line)["output"] for line in path.read_text().splitlines()[:150]]
        for path in sorted((folder / "outputs").glob("*.jsonl"))
    )
    golds = [json.loads(line)["answer"] for line in (folder / "test.jsonl").read_text().splitlines()[:150]]
    first[:2], golds[2] = ["", "ab"], "ab"
    rows = [([gold, other], said, said) for gold, other, said in zip(golds, second, first, strict=True)]
    task(rows, {"type": "chrf", "word_order": word_order})
    wanted = corpus_chrf(first, [golds, second], word_order=word_order).score / 100
    assert slmgate.run("new.jsonl").runs[0].metrics["chrf"] == pytest.approx(wanted, abs=1e-12)


def test_span_f1_equals_seqevals(task):
    from seqeval.metrics import classification_report

    draws, tags = random.Random(0), ["O", "O", "O", "B-PER", "I-PER", "B-LOC", "I-LOC", "I-ORG"]
    golds = [draws.choices(tags, k=8) for _ in range(200)]
    said = [[tag if draws.random() < 0.8 else draws.choice(tags) for tag in gold] for gold in golds]
    inputs = [{"input": f"{n} a b a b a c d"} for n in range(200)]
    task(list(zip(golds, said, said, inputs, strict=True)), "spans")
    metrics, report = slmgate.run("new.jsonl").runs[0].metrics, classification_report(golds, said, output_dict=True)
    assert [metrics[f"span_{name}"] for name in ("precision", "recall", "f1")] == pytest.approx(
        [report["micro avg"][name] for name in ("precision", "recall", "f1-score")]
    )
    assert metrics["span_f1.LOC"] == pytest.approx(report["LOC"]["f1-score"])


def test_the_explanation_names_a_class_whose_answers_scatter(task):
    task([("lost", "lost", f"c{n % 5}") for n in range(20)] + [(f"c{n % 5}",) * 3 for n in range(100)], "label")
    decision = gate()
    assert decision.explanations[0].message == "20 of 20 losses had the gold lost, and now say c0, c1, c2 or 2 more."
    assert row_of(decision, metric="recall.lost").n == 20
