import re
from xml.etree import ElementTree

import pytest
from support.decisions import HOSTILE, saying, tickets

from slmgate.report import wording
from slmgate.report.junit import render_junit
from slmgate.results.decision import Reason


def parsed(decision, **options):
    return ElementTree.fromstring(render_junit(decision, **options).encode())


def test_the_rows_that_block_are_the_cases_that_fail():
    root = parsed(tickets())
    failed = {case.get("name"): case[0].get("type") for case in root.iterfind(".//testcase[failure]")}
    assert failed == {"score overall": "critical-regression", "score lang:de": "critical-regression"}
    assert [case.get("name") for case in root.iterfind(".//testcase[skipped]")] == ["score tier:gold"]
    assert root.attrib == {"name": "slmgate", "tests": "12", "failures": "2", "errors": "0", "skipped": "1"}


@pytest.mark.parametrize(
    ("level", "fail_on_warn", "failures", "errors"),
    [("block", False, 1, 0), ("inconclusive", False, 0, 1), ("warn", False, 0, 0), ("warn", True, 1, 0)],
)
@pytest.mark.parametrize("row", [{}, {"task": "tickets", "metric": "score", "slice": "tier:gold"}])
def test_it_fails_exactly_when_the_command_does(level, fail_on_warn, failures, errors, row):
    decision = tickets(broken=False, findings=[Reason(level=level, rule="some-rule", message="Because.", **row)])
    root = parsed(decision, fail_on_warn=fail_on_warn)
    assert (int(root.get("failures")), int(root.get("errors"))) == (failures, errors)
    assert re.search(rf"{level} \(some-rule\): (tickets: )?Because\.", "".join(root.itertext()))


def test_any_text_gives_well_formed_xml():
    suite = parsed(saying(HOSTILE + "\uffff"))[1]
    assert suite.get("name").replace("\r", "\\r") == wording.visible(HOSTILE + "\uffff")
    assert wording.visible(HOSTILE) in suite.find(".//failure").text
