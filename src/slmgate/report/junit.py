"""A decision as JUnit XML: its report as text, and a case for each main row, other finding and untested requirement."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from slmgate.errors import UsageError
from slmgate.report import selection, wording
from slmgate.report.decision import decision_document, shown_rows
from slmgate.report.document import Document, Item, Items
from slmgate.results.decision import Decision, Reason, Row

_WHOLE_GATE = "gate"
_SCALE = 4


def render_junit(decision: object, fail_on_warn: bool = False) -> str:
    """A block is reported as a failure, and an inconclusive result as an error."""
    if not isinstance(decision, Decision):
        raise UsageError(f"The suffix .xml is for a decision, and this is a {type(decision).__name__}.")
    tags = {"block": "failure", "inconclusive": "error"} | ({"warn": "failure"} if fail_on_warn else {})
    reasons = defaultdict(list)
    for reason in decision.reasons:
        reasons[selection.key(reason)].append(reason)

    document = decision_document(decision).shortened(_SCALE)
    cases = [_case(_WHOLE_GATE, "summary", list(filter(None, _lines(document))), [], {})]
    if pooled := decision.pooled:
        cases.append(_row_case(pooled, reasons.pop((None, pooled.metric, pooled.slice), []), tags))
    rows = [row for row in shown_rows(decision) if selection.is_main(row) or selection.key(row) in reasons]
    cases += [_row_case(row, reasons.pop(selection.key(row), []), tags) for row in rows]
    for reason in (reason for rest in reasons.values() for reason in rest):
        name = " ".join(filter(None, [reason.rule, reason.metric, reason.slice]))
        cases.append(_case(reason.task or _WHOLE_GATE, name, [], [reason], tags))
    for untested in (one for one in decision.requirements if not (one.tested or one.is_settled)):
        cases.append(Element("testcase", classname=untested.task or _WHOLE_GATE, name=untested.name))
        SubElement(cases[-1], "skipped", message=untested.why).text = untested.next

    root = _gathered(cases)
    ElementTree.indent(root)
    xml = ElementTree.tostring(root, encoding="unicode")
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{wording.visible(xml)}\n'


def _lines(document: Document) -> Iterator[str]:
    yield f"{document.ruling.upper()}: {document.headline}"
    yield from _items([*document.sides, *document.summary])
    for section in document.sections:
        yield f"\n{section.title}  {section.aside}"
        for block in section.blocks:
            for basic in block.basic():
                yield basic.title
                if isinstance(basic, Items):
                    yield from _items(basic.entries)
                else:
                    yield from map(" | ".join, [basic.headers, *(line.cells for line in basic.entries)])
            yield block.more
        yield from section.notes


def _items(items: Iterable[Item]) -> Iterator[str]:
    for item in items:
        yield f"{item.label}: {item.text}" + (f" [{item.tag}]" if item.tag else "")
        yield from (f"  {label}: {quote}" for label, quote in item.quotes)
        yield f"  {item.command}" if item.command else ""


def _row_case(row: Row, reasons: list[Reason], tags: dict[str, str]) -> Element:
    figures = (
        f"{wording.verdict(row)}: {wording.percent(row.baseline)}% to {wording.percent(row.candidate)}%, "
        f"{wording.points(row.delta)} points (95% interval {wording.interval(row)}) on "
        f"{wording.count(row.n, 'example')}, {row.worse} worse and {row.better} better, "
        f"McNemar p {wording.p_value(row.mcnemar_p)}"
    )
    case = _case(row.task, f"{row.metric} {row.slice}", [figures], reasons, tags)
    if selection.shown_verdict(row) == "underpowered" and not any(reason.level in tags for reason in reasons):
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
