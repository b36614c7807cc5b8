"""Stored keys stay the same while records grow. The expected hashes were computed by the format-1 release."""

import pytest
from msgspec.structs import replace

from slmgate import records
from slmgate.hashing import HASHED, generation_key
from slmgate.records import Continuation, Decoding, Identity, Manifest, Prompting, Request, Selection
from slmgate.runs.model import generation_keys

IDENTITY = Identity(backend="recorded", pinned="verified", weights_sha256="ab", answers_by=["example"])
REQUEST = Request([{"role": "user", "content": "Hi"}], Decoding(stop=("\n",)), schema={"b": 1, "a": 2}, example="e")


@pytest.mark.parametrize("name", HASHED)
def test_every_field_of_a_hashed_record_is_classified_once(name):
    assert sorted(field for part in HASHED[name] for field in part) == sorted(getattr(records, name).__struct_fields__)


def test_the_keys_of_format_1_are_unchanged():
    likelihood = Request([], example="e", continuations=(Continuation([], "2+2=", "4"),))
    manifest = Manifest(
        model=IDENTITY, prompting=Prompting(), dataset_sha256="cd", selection=Selection("dev", 3, 1, "ef"), scorers=[]
    )
    assert [*generation_keys(IDENTITY, [REQUEST, likelihood]), manifest.run_id] == [
        "656a1b49006151d6676614a605c0f9ae",
        "516f54dcb09c75a5232ce02f175c93b3",
        "d3542363b0486fe5",
    ]


def test_a_later_field_changes_the_key_once_it_is_set():
    assert len(set(generation_keys(IDENTITY, [REQUEST, replace(REQUEST, logprobs=True)]))) == 2


def test_outputs_for_prompts_that_format_1_garbled_are_not_reused():
    templated = replace(IDENTITY, chat_template="{{ messages }}")
    in_parts = replace(REQUEST, messages=[{"role": "user", "content": [{"type": "text", "text": "Hi"}]}])
    in_format_1 = [generation_key(templated.sha256, request, ["e"]) for request in (REQUEST, in_parts)]
    today = generation_keys(templated, [REQUEST, in_parts])
    assert (today[0] == in_format_1[0], today[1] == in_format_1[1]) == (True, False)
