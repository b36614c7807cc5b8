"""A decision as JUnit XML: a suite for each task, with a case for each main row and each other reason."""

from collections import defaultdict
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from slmgate.report import advice, selection, shadow_section, wording
from slmgate.results.decision import Decision, Reason, Row

_WHOLE_GATE = "gate"


def render_junit(decision: Decision, fail_on_warn: bool = False) -> str:
    """A block is reported as a failure, and an inconclusive result as an error."""
    tags = {"block": "failure", "inconclusive": "error"} | ({"warn": "failure"} if fail_on_warn else {})
    reasons = defaultdict(list)
    for reason in decision.reasons:
        reasons[selection.key(reason)].append(reason)

    cases = [_summary(decision)]
    if pooled := decision.pooled:
        cases.append(_row_case(pooled, reasons.pop((None, pooled.metric, pooled.slice), []), tags))
    cases += [_row_case(row, reasons.pop(selection.key(row), []), tags) for row in selection.main_rows(decision)]
    for reason in (reason for rest in reasons.values() for reason in rest):
        name = " ".join(filter(None, [reason.rule, reason.metric, reason.slice]))
        cases.append(_case(reason.task or _WHOLE_GATE, name, [], [reason], tags))

    root = _gathered(cases)
    ElementTree.indent(root)
    xml = ElementTree.tostring(root, encoding="unicode")
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{wording.visible(xml)}\n'


def _summary(decision: Decision) -> Element:
    lines = [f"{decision.decision.upper()}: {wording.headline(decision)}"]
    for role, side in wording.sides(decision).items():
        lines.append(f"{role}: {side.model}, weights {wording.weights(side)}, runs {' '.join(side.runs) or 'none'}")
    if decision.shadow:
        lines += [f"{label}: {text}" for label, text in shadow_section.shadow_lines(decision.shadow, local=False)]
    lines += [f"waiver: {wording.waiver(waiver)}" for waiver in decision.waivers]
    if step := advice.next_step(decision):
        lines.append(f"next: {step}")
    return _case(_WHOLE_GATE, "summary", lines, [], {})


def _row_case(row: Row, reasons: list[Reason], tags: dict[str, str]) -> Element:
    figures = (
        f"{wording.verdict(row)}: {wording.percent(row.baseline)}% to {wording.percent(row.candidate)}%, "
        f"{wording.points(row.delta)} points (95% interval {wording.interval(row)}) on "
        f"{wording.count(row.n, 'example')}, {row.worse} worse and {row.better} better, "
        f"McNemar p {wording.p_value(row.mcnemar_p)}"
    )
    case = _case(row.task, f"{row.metric} {row.slice}", [figures], reasons, tags)
    if selection.standing(row) == "underpowered" and not any(reason.level in tags for reason in reasons):
        case.insert(0, Element("skipped", message="Too few examples for a verdict."))
    return case


def _case(suite: str, name: str, lines: list[str], reasons: list[Reason], tags: dict[str, str]) -> Element:
    """`reasons` are sorted with the most serious first."""
    case = Element("testcase", classname=suite, name=name)
    text = "\n".join([*(f"{reason.level} ({reason.rule}): {reason.message}" for reason in reasons), *lines])
    if reasons and reasons[0].level in tags:
        SubElement(case, tags[reasons[0].level], type=reasons[0].rule, message=reasons[0].message).text = text
    else:
        SubElement(case, "system-out").text = text
    return case


def _gathered(cases: list[Element]) -> Element:
    root = Element("testsuites", name="slmgate")
    suites: dict[str, Element] = {}
    for case in cases:
        name = case.attrib["classname"]
        if name not in suites:
            suites[name] = SubElement(root, "testsuite", name=name)
        suites[name].append(case)
    for group in (root, *suites.values()):
        for total, tag in {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}.items():
            group.set(total, str(len(group.findall(f".//{tag}"))))
    return root
