"""What is released keeps working: names, options and JSON keys may be added, and never taken away."""

from contract.surface import RECORD, facts


def test_nothing_that_was_released_is_gone_and_nothing_new_is_unrecorded():
    recorded, today = set(RECORD.read_text().splitlines()), facts()
    assert sorted(recorded - today) == []
    assert sorted(today - recorded) == [], "run: python tests/contract/surface.py"
