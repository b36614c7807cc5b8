"""Seeded properties of the readers, the hash and the scan."""

import csv
import gzip
import json
import re
import unicodedata
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from slmgate.data.examples import EXPECTED_KEYS, INPUT_KEYS
from slmgate.data.hashing import content_hash
from slmgate.data.loading import load_examples
from slmgate.data.overlap import find_overlap
from slmgate.data.registry import Notes, Registry
from slmgate.data.training import Words
from slmgate.errors import DataError
from slmgate.files.text import read_text
from slmgate.records import Dataset, Example

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck)
)

cells = st.text("ab 01,;|\t\"'\né中😀#=", min_size=1, max_size=12).map(lambda text: f"x{text}y")
scalars = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=8)
)
KEYS = [*INPUT_KEYS, *EXPECTED_KEYS, "id", "slices", "category", "source", "label_version", "heldout", "tools", "check"]
INNER_KEYS = ["role", "content", "from", "value", "tool_calls", "function", "name", "arguments", "text"]
values = st.recursive(
    scalars | st.sampled_from(["user", "assistant", "function_call", "[]", "{}"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(INNER_KEYS), inner, max_size=4),
    max_leaves=8,
)
rows = st.dictionaries(st.sampled_from([*KEYS, "system", "Input", "split"]), values, max_size=4)


@seeded
@given(
    st.lists(st.tuples(cells, cells), min_size=1, max_size=8),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_a_table_reads_as_its_json_lines(project, jsonl, pairs, separator, encoding, line_end, quoting):
    with (project / "a.csv").open("w", encoding=encoding, newline=line_end) as file:
        csv.writer(file, delimiter=separator, quoting=quoting, lineterminator="\n").writerows(
            [("input", "gold"), *pairs]
        )
    clean = jsonl("a.jsonl", [{"input": asked, "expected": gold} for asked, gold in pairs])
    assert load_examples(project / "a.csv") == load_examples(clean)


@seeded
@given(st.text(st.characters(codec="utf-8", exclude_characters="\r\ufeff")))
def test_utf8_is_never_taken_for_another_encoding(project, text):
    (project / "a.txt").write_bytes(text.encode())
    assert read_text(project / "a.txt") == text


@seeded
@given(rows, st.sampled_from([{}, {"input": "q"}]))
def test_any_row_is_refused_or_survives_its_release(tmp_path_factory, jsonl, row, base):
    try:
        examples = load_examples(jsonl("a.jsonl", [base | row]))
    except DataError as error:
        assert "a.jsonl, line 1: " in str(error)
        return
    registry = Registry(tmp_path_factory.mktemp("root"))
    registry.publish("a", 1, examples, Notes(), {})
    assert registry.load("a", 1).examples == examples


SEEDS = {
    "a.jsonl": b'{"id": 1, "messages": [{"role": "user", "content": "hi"}], "slices": ["a"]}\n{"input": "\\u00e9"}\n',
    "a.json": json.dumps({"data": [{"input": "a"}, {"input": "b"}]}, indent=1).encode("utf-16"),
    "a.csv": b'Title\n\nid;input;expected\n1;"a;\r\nb";{"k": 1}\n2;caf\xe9;3\n',
    "a.jsonl.gz": gzip.compress(b'{"input": "a"}\n' * 9, mtime=0),
}


@pytest.mark.parametrize("name", SEEDS)
@seeded
@given(st.lists(st.tuples(st.integers(0, 200), st.integers(0, 9), st.binary(max_size=4)), max_size=4))
def test_a_damaged_file_never_crashes_a_reader(project, name, damage):
    data = bytearray(SEEDS[name])
    for start, length, patch in damage:
        data[start : start + length] = patch
    (project / name).write_bytes(data)
    try:
        assert load_examples(project / name)
    except DataError as error:
        assert name in str(error)
    with suppress(DataError):
        assert not find_overlap([project / name], [Dataset("d", None, "", [Example("e", "not in it")])])


@seeded
@given(st.sampled_from(["id", "input", "expected", "source", "slices", "extra"]), cells, cells)
def test_the_hash_changes_with_any_part(part, first, second):
    assume(first != second)
    wrap = {"slices": lambda text: (text,), "extra": lambda text: {"key": text}}.get(part, str)
    hashes = {content_hash([replace(Example("e", "q"), **{part: wrap(text)})]) for text in (first, second)}
    assert len(hashes) == 2


@seeded
@given(st.text(st.characters(codec="utf-8"), max_size=40))
def test_unicode_forms_give_the_same_words(text):
    forms = (Words.of(unicodedata.normalize(form, text).encode()) for form in ("NFC", "NFD"))
    assert len({tuple(words.every_run(1).tolist()) for words in forms}) == 1


sentences = st.lists(st.sampled_from(["a", "b", "longwordnumber1", "longwordnumber2"]), min_size=5, max_size=30)


@seeded
@given(st.lists(sentences, min_size=1, max_size=2), sentences, st.sampled_from([" ", ", ", "\n", " — "]))
def test_the_scan_agrees_with_a_set_of_ngrams(project, questions, document, gap):
    def grams(text):
        words = re.findall(r"\w+", text.lower())
        return {tuple(words[start : start + 5]) for start in range(len(words) - 4)}

    (project / "train.txt").write_text(gap.join(document).upper(), encoding="utf-8")
    examples = [Example(str(index), " ".join(words)) for index, words in enumerate(questions)]
    found = find_overlap([project / "train.txt"], [Dataset("d", None, "", examples)], ngram=5)
    assert {match.id for match in found} == {e.id for e in examples if grams(e.input) & grams(gap.join(document))}
