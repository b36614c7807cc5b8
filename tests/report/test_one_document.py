"""Every format that people read shows the same document."""

import html
import re
from xml.etree import ElementTree

import pytest
from msgspec.structs import replace
from support.decisions import tickets

import slmgate
from slmgate.api.tracking import figures
from slmgate.report import terminal, wording
from slmgate.report.document import Forest, Items
from slmgate.report.documents import document_of
from slmgate.report.html import render_html
from slmgate.report.junit import render_junit
from slmgate.report.markdown import render_markdown
from slmgate.results import (
    Agreement,
    Calibration,
    ContextCheck,
    Decision,
    Diagnosis,
    Divergence,
    FirstDifference,
    Latency,
    PromptFinding,
    Requirement,
    Resources,
    Status,
    Sustained,
    SustainedPoint,
)
from slmgate.results.device import Budget
from slmgate.results.sweep import Rung, Sweep
from slmgate.results.trace import ChangedAnswer, Stage, Trace

UNTESTED = Requirement(task=None, check="budgets", metric="max_file_mb", next="slmgate device m --reference r")


def on_a_device():
    points = [SustainedPoint(seconds=s, tokens_per_second=50 - s) for s in (1, 9)]
    resources = Resources(
        model="m",
        identity_sha256="",
        time="",
        hardware=None,
        local=False,
        first_token_cold=Latency(n=3, p50=0.21, p95=0.43),
        sustained=Sustained(seconds=9, points=points, ratio=0.84),
    )
    agreement = Agreement(task="tickets", slice="overall", field=None, n=240, rate=0.82, lo=0.77, hi=0.86)
    accord = {"n": 50, "right": 45, "agreement": 0.9, "agreement_lo": 0.79, "agreement_hi": 0.96}
    kappa = {"kappa": 0.8, "kappa_lo": 0.6, "kappa_hi": 0.9, "confusion": {"pass": {"pass": 45, "fail": 5}}}
    finding = PromptFinding(
        kind="template", task="tickets", message="The templates differ.", baseline="<s>", candidate="[s]"
    )
    decision = tickets()
    return replace(
        decision,
        requirements=[*decision.requirements, UNTESTED],
        resources=resources,
        agreement=[agreement],
        noise_floor=agreement,
        first_differences=[FirstDifference(task="t", id="t-1", position=4, shared="EU", baseline="R", candidate="X")],
        divergence=[Divergence(task="t", n=4, tokens=99, kl_mean=0.02, kl_p99=0.3, kl_max=0.7, top_token_agreement=1)],
        context=ContextCheck(task="tickets", limit=2048, n=8, prompt_tokens=1990, cuts_silently=False),
        budgets=[Budget(key="max_memory_mb", task=None, name="", bound=900, value=412, unit="MB", state="met")],
        doctor=Diagnosis(baseline="a", candidate="b", prompts=2, findings=[finding], compared=[], not_compared=[]),
        calibrations=[Calibration(**accord, **kappa, key="k")],
    )


def a_trace():
    rows = tickets().rows[:1]
    stages = [
        Stage(name=name, kind="GGUF", status=s, task="tickets", rows=rows)
        for name, s in ({"a": "start", "b": "harm"}).items()
    ]
    changed = [ChangedAnswer(task="tickets", id="t-1", input="Why?", before="Because.", after="No.")]
    told = {"summary": "b does harm.", "evidence": ["Answers: 40 changed."], "next": ["Export it again."]}
    return Trace(outcome="harm", first_bad="b", stages=stages, rows=rows, reasons=[], changed=changed, **told)


def a_sweep():
    decision = on_a_device()
    found = {"reasons": decision.reasons, "rows": [row for row in decision.rows if row.critical], "agreement": 0.8}
    resources = replace(decision.resources, file_bytes=91_000_000)
    rung = Rung(
        quantization="Q4_0", path="m.gguf", decision="block", passes=False, proven=False, resources=resources, **found
    )
    return Sweep(
        checkpoint="m", reference="F16", reference_resources=resources, rungs=[rung], smallest=None, proven=False
    )


def a_status():
    return Status(model="m", baseline="b", ready=False, requirements=[UNTESTED], next=UNTESTED.next)


@pytest.fixture
def a_shadow(jsonl):
    jsonl("log.jsonl", [{"id": n, "input": f"q{n}"} for n in range(200)])
    old, new = (
        jsonl(f"{name}.jsonl", [{"id": n, "output": name if n % 4 else "same"} for n in range(200)]) for name in "ab"
    )
    return slmgate.shadow(new, old, traffic="log.jsonl", scorer="exact")


def formats(result, monkeypatch):
    """Each format as bare text, with no white space."""
    monkeypatch.setattr(terminal.console, "width", 400)
    pages = {"html": render_html(result), "notebook": result._repr_html_(), "markdown": render_markdown(result)}
    texts = {name: html.unescape(re.sub("<[^>]*>", "", page)) for name, page in pages.items()}
    texts["terminal"] = terminal.render_text(result)
    if isinstance(result, Decision):
        texts["junit"] = "".join(ElementTree.fromstring(render_junit(result).encode()).itertext())
    return {name: bare(text) for name, text in texts.items()}


def bare(text):
    return re.sub(r"[\s`\u2060]", "", text).replace("..", "to").lower()


def said_by(document):
    """Every title, sentence, command and figure."""
    items = [*document.sides, *document.summary]
    yield from (document.ruling, document.headline)
    for section in document.sections:
        yield from (section.title, section.aside, *section.notes)
        for block in section.blocks:
            if isinstance(block, Forest):
                yield from (text for row in block.entries for text in (wording.row_name(row), *wording.figures(row)))
                continue
            for basic in block.basic():
                if isinstance(basic, Items):
                    items += basic.entries if block.kind != "examples" else ()
                else:
                    yield from (cell for line in basic.entries for cell in line.cells)
    for item in items:
        yield from (item.label, item.text, item.tag, item.command or "", *(quote for _, quote in item.quotes))


@pytest.mark.parametrize("make", [on_a_device, a_trace, a_sweep, a_status, "a_shadow"])
def test_every_section_and_figure_is_in_each_format(make, request, monkeypatch):
    result = request.getfixturevalue(make) if isinstance(make, str) else make()
    expected = set(said_by(document_of(result).shortened()))
    assert len(expected) > 6
    for name, text in formats(result, monkeypatch).items():
        assert [one for one in expected if bare(one) not in text] == [], name


def test_a_device_report_has_its_budgets_its_context_check_and_what_was_not_tested(monkeypatch):
    for text in formats(on_a_device(), monkeypatch).values():
        for said in ("412 MB", "900 MB", "8 examples padded to 1,990 tokens", "not tested", "max_file_mb", "t-1"):
            assert bare(said) in text


def test_junit_skips_what_was_not_tested():
    root = ElementTree.fromstring(render_junit(on_a_device()).encode())
    assert root.find(".//testcase[@name='budgets, max_file_mb']/skipped").text == UNTESTED.next


def test_a_shadow_with_no_labels_claims_no_score(a_shadow, monkeypatch):
    for text in formats(a_shadow, monkeypatch).values():
        assert bare("Without labels, nobody knows which are better") in text
        assert not re.search(r"(?<!\d)0\.0points|scorechanged|didnotfall,butthe\w+cannotruleoutadrop\.where", text)


def test_a_gate_and_the_lists_fit_80_columns_and_break_no_word(jsonl, capsys, monkeypatch):
    from slmgate.report.listings import show_decisions, show_list

    monkeypatch.setattr(terminal.console, "width", 80)
    assert len(terminal.render_text(tickets()).splitlines()) <= 60
    names = [f"checkpoints/customer-support-intent-classifier/step-{step}.jsonl" for step in (1000, 2000)]
    data = jsonl("data.jsonl", [{"id": n, "input": f"q{n}", "expected": "a"} for n in range(5)])
    for name in names:
        jsonl(name, [{"id": n, "output": "a", "from": name} for n in range(5)])
    slmgate.gate(*names, data=data)
    for show, listed in ((show_list, slmgate.list_runs()), (show_decisions, slmgate.decisions())):
        show(listed)
        lines = capsys.readouterr().out.splitlines()
        assert max(map(len, lines)) <= 80
        assert all(f"classifier/step-{step}.jsonl" in " ".join(lines) for step in (1000, 2000))


def test_an_ordinary_metric_keeps_its_name_in_a_tracker():
    keys = figures(tickets(), ["delta"])
    assert "tickets/overall/field.total/delta" in keys
    assert not [key for key in keys if re.search(r"-[0-9a-f]{6}", key)]
