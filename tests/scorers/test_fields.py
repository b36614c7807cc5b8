import json

import pytest
from support.scoring import example, outcome, score, scoring
from support.server import Server

from slmgate.errors import ConfigError, DataError

GOLD = {"id": "A-1", "paid": True}
RIGHT = json.dumps(GOLD)
WRONG = json.dumps({**GOLD, "paid": False})
SCHEMA = {"type": "object", "properties": {"id": {"type": "string"}}, "required": ["id"]}

# The output, its score, and `json_valid` without and with `allow_wrapping`.
WRAPPINGS = [
    (f"\n {RIGHT}\n", 1, 1, 1),
    (f"<think>{WRONG}</think>{RIGHT}", 1, 1, 1),
    (f"```json\n{RIGHT}\n```", 1, 0, 1),
    (f"Here is the {{order}} you asked for [1]: {RIGHT}. Enjoy!", 1, 0, 1),
    (f"The form is {WRONG}, so:\n```\n{RIGHT}\n```", 1, 0, 1),
    (f"{RIGHT}\n\nTicket: another\n{WRONG}", 1, 0, 0),
    (f"{WRONG} Sorry, I meant {RIGHT}", 1, 0, 0),
    (f"{RIGHT} Wait, it is {WRONG}", 0, 0, 0),
    (f"{RIGHT} or {WRONG}", 0, 0, 0),
    (f"{RIGHT}}}", 0, 0, 0),
    (f"[{RIGHT}]", 0, 1, 1),
    (f'{{"order": {RIGHT}', 0, 0, 0),
    (f"{{'order': {RIGHT}}}", 0, 0, 0),
    (f"[{RIGHT},", 0, 0, 0),
    ('{"id": "A-1", "paid": true,}', 0, 0, 0),
    ("{'id': 'A-1', 'paid': True}", 0, 0, 0),
    ('{"id": "A-1", "paid": NaN}', 0, 0, 0),
    ('{"id": "A-1", // the id\n"paid": true}', 0, 0, 0),
    ("[" * 5000 + "]" * 5000, 0, 0, 0),
    ("No order here.", 0, 0, 0),
]
GERMAN = {"type": "number", "locale": "de"}
COMPARISONS = [
    ("exact", 1, 1.0, 1),
    ("exact", 1, True, 0),
    ("exact", 0, False, 0),
    ("exact", "1", 1, 0),
    ("exact", None, "", 0),
    ("exact", None, None, 1),
    ("exact", "a", "A", 0),
    ("exact", [1, 2], [2, 1], 0),
    ("exact", [1], [1, 1], 0),
    ("exact", {"$any": ["NYC", "New York"]}, "NYC", 1),
    ("normalized", "New York", " new  york.", 1),
    ("normalized", {"city": "Bonn"}, {"city": "BONN"}, 1),
    ("normalized", "1", 1, 0),
    ("number", 1240.5, "$1,240.50", 1),
    ("number", 1240.5, "1.240,50 €", 1),
    ("number", "1240.50", 1240.5, 1),
    ("number", 12, "EUR 12", 1),
    ("number", -12, "(12.00)", 1),
    ("number", 12, "(12.00)", 0),
    ("number", 12, "-€12", 0),
    ("number", 12, "12k", 0),
    ("number", 12, "12 or 13", 0),
    ("number", 12, "not 12", 0),
    ("number", 1, True, 0),
    ("number", 0, None, 0),
    ("number", 1240, "1.240", 0),
    ("number", [1, 2], ["1", "2.0"], 1),
    (GERMAN, 1240, "1.240", 1),
    (GERMAN, 1.24, "1,240", 1),
    (GERMAN, 12, "12,- €", 1),
    (GERMAN, 1.24, 1.240, 1),
    ({"type": "number", "locale": "fr"}, 1240.5, "1\u202f240,50", 1),
    ({"type": "number", "tolerance": 0.01}, 1.1, 1.11, 1),
    ({"type": "number", "tolerance": 0.01}, 1.1, 1.12, 0),
    *(
        ("date", "2024-03-05", text, 1)
        for text in ("March 5th, 2024", "5 Mar 2024", "Tuesday, 5 March 2024", "05.03.2024", "2024/3/5", "20240305")
    ),
    ("date", "2024-03-05", "2024-03-05T10:00:00Z", 1),
    ("date", "2024-03-05", "2024年3月5日", 1),
    ("date", "2024-03-25", "03/25/2024", 1),
    ("date", "2024-03-05", "03/05/2024", 0),
    ("date", "2024-03-05", "before March 5, 2024", 0),
    ("date", "2024-03-05", "March 2024", 0),
    ("date", "2024-03-01", "2024-02-30", 0),
    ({"type": "date", "locale": "en_US"}, "2024-03-05", "03/05/24", 1),
    ({"type": "date", "locale": "en_GB"}, "2024-03-05", "03/05/2024", 0),
    ({"type": "date", "locale": "de"}, "2024-03-05", "5. März 2024", 1),
    ({"type": "date", "locale": "es"}, "2024-03-05", "5 de marzo de 2024", 1),
    ("unordered", [1, 2, 2], [2, 1, 2], 1),
    ("unordered", [1, 2, 2], [2, 1, 1], 0),
    ("unordered", [{"a": 1}, {"a": 2}], [{"a": 2}, {"a": 1}], 1),
    ("unordered", [{"$any": [1, 2]}, 1], [1, 2], 1),
    ("unordered", [{"$any": [1], "$optional": True}, 1], [1], 1),
    ("exact", [1, {"$any": [2], "$optional": True}, 3], [1, 3], 1),
    ({"type": "unordered", "items": "normalized"}, ["a", "b"], ["B", "A"], 1),
    ("fuzzy", "Jonathan Smithers", "Jonathon Smithers", 1),
    ("fuzzy", "Jonathan Smithers", "Joan Smith", 0),
    ("ignore", "a", "b", 1),
]


def fields(**comparators):
    return {"type": "fields", "fields": comparators}


@pytest.mark.parametrize(("text", "right", "valid", "valid_wrapped"), WRAPPINGS, ids=lambda value: str(value)[:50])
def test_json_is_found_but_never_repaired(text, right, valid, valid_wrapped):
    strict, lenient = (outcome("fields", GOLD, text, allow_wrapping=allow).scores for allow in (False, True))
    assert (strict["score"], lenient["score"]) == (right, right)
    assert (strict["json_valid"], lenient["json_valid"]) == (valid, valid_wrapped)


@pytest.mark.parametrize(("comparator", "gold", "given", "right"), COMPARISONS, ids=str)
def test_comparators(comparator, gold, given, right):
    assert score(fields(x=comparator), {"x": gold}, json.dumps({"x": given})) == right


@pytest.mark.parametrize(
    ("given", "failure", "reason"),
    [
        ({"a": 1}, "missing field", "b is missing"),
        ({"a": None, "b": None}, "null field", "a is null, not 1"),
        ({"a": 1, "b": None, "c": 3}, "extra field", "c is not expected"),
        ({"a": 2, "b": None}, "wrong field", "a is 2, not 1"),
    ],
)
def test_missing_null_and_extra_are_told_apart(given, failure, reason):
    scored = outcome("fields", {"a": 1, "b": None}, json.dumps(given))
    assert (scored.scores["score"], scored.failure, scored.reason, scored.extracted) == (0, failure, reason, given)


def test_extra_fields_can_be_allowed():
    assert score({"type": "fields", "allow_extra": True}, {"a": 1}, '{"a": 1, "b": 2}') == 1
    assert score(fields(b="ignore"), {"a": 1}, '{"a": 1, "b": 2}') == 1


def test_each_nested_field_has_a_metric():
    gold = {"to": {"city": "Bonn", "zip": "53111"}, "items": [{"sku": "a", "price": 2.5}], "note": "x"}
    given = {"to": {"city": "Köln", "zip": "53111"}, "items": [{"sku": "a", "price": "2,50"}], "note": "x"}
    assert outcome(fields(**{"items.price": GERMAN}), gold, json.dumps(given)).scores == {
        **dict.fromkeys(["score", "field.to", "field.to.city"], 0),
        **dict.fromkeys(["json_valid", "field.to.zip", "field.items", "items.items", "field.note"], 1),
    }
    assert outcome("fields", gold, json.dumps({**gold, "to": None})).scores["field.to.zip"] == 0


def test_broken_json_fails_every_metric():
    scores = outcome("fields", GOLD, RIGHT[:-1], schema=SCHEMA).scores
    assert scores == dict.fromkeys(["score", "json_valid", "schema_valid", "field.id", "field.paid"], 0)


def test_a_schema_adds_its_metrics_to_any_scorer():
    scored = outcome("exact", '{"id": 1}', '{"id": 1}', schema=SCHEMA)
    assert scored.scores == {"score": 1, "json_valid": 1, "schema_valid": 0}
    assert scored.reason == 'against the schema, id: 1 is not of type "string"'
    assert outcome("fields", GOLD, f"Sure: {RIGHT}", schema=SCHEMA).scores["schema_valid"] == 0


def test_a_reference_in_a_schema_is_never_fetched(tmp_path):
    asked = []
    (tmp_path / "other.json").write_text("{}")
    with Server(routes={"/v1/other.json": lambda _: asked.append(1) or {}}) as server:
        for target in (f"{server.url}/other.json", (tmp_path / "other.json").as_uri()):
            with pytest.raises(ConfigError, match="never fetched"):
                scoring(["fields"], [example(GOLD)], schema={"$ref": target})
    assert not asked


def test_gold_may_be_json_text():
    assert score("fields", RIGHT, '{"paid":true,"id":"A-1"}') == 1


@pytest.mark.parametrize(
    ("scorer", "gold", "error", "message"),
    [
        (fields(totl="number"), {"total": 1}, ConfigError, "fields.totl: no example.*Did you mean 'total'"),
        (fields(a="numbr"), {"a": 1}, ConfigError, "Did you mean 'number'"),
        (fields(a={"type": "number", "tolerence": 1}), {"a": 1}, ConfigError, "Did you mean 'tolerance'"),
        (fields(**{"*": "ignore"}), {"a": 1}, ConfigError, "pass every answer"),
        (fields(a="number"), {"a": "lots"}, DataError, 'in a, "lots" is no number'),
        (fields(a="date"), {"a": "01/02/2024"}, DataError, "can be read as two different dates"),
        ("fields", {"a": {"$any": "x"}}, DataError, "must be a list"),
        ("fields", "refund", DataError, "not a JSON object"),
    ],
)
def test_what_cannot_be_graded_is_refused(scorer, gold, error, message):
    with pytest.raises(error, match=message):
        scoring([scorer], [example(gold)])
