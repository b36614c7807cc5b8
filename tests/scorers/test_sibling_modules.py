import sys

import pytest
from support.scoring import example

from slmgate.scorers.base import Answer, Context
from slmgate.scorers.loading import load_scorer

AT_THE_TOP = "import helpers\ndef grade(output, example):\n    return helpers.VALUE\n"
WHEN_CALLED = "def grade(output, example):\n    from helpers import VALUE\n    return VALUE\n"


@pytest.mark.parametrize("source", [AT_THE_TOP, WHEN_CALLED])
def test_each_scorer_gets_the_helpers_beside_it(tmp_path, source):
    scorers = []
    for value in (0.25, 0.75):
        (folder := tmp_path / str(value)).mkdir()
        (folder / "grade.py").write_text(source)
        (folder / "helpers.py").write_text("from own_constants import VALUE\n")
        (folder / "own_constants.py").write_text(f"VALUE = {value}\n")
        scorers.append(load_scorer({"type": "python", "function": f"{folder}/grade.py:grade"}, Context()))
    assert [scorer.score(example(), Answer("")).value for scorer in scorers * 2] == [0.25, 0.75] * 2
    assert "helpers" not in sys.modules
