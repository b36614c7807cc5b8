"""An odd address or form gets a page or a refusal, never a server error."""

import urllib.error
import urllib.parse
import urllib.request

import pytest
from support.fuzzing import draws

import slmgate

ODD = ["", " ", "0", "-1", "²", "9" * 30, "%", "'", "\0", "../x", "a\r\nb", "[", '{"a": 1e999}', "é" * 300, '"\\ud800"']


def test_odd_fields(runs, jsonl, serve, fetch):
    sheet = jsonl("sheet.jsonl", [{"id": n, "input": "Q", "output": "x", "human": ""} for n in range(9)])
    url, decision = serve(sheets=[sheet]), slmgate.decisions().decisions[-1].id
    both, example = [runs["prod"], runs["bad"]], {"run": runs["bad"], "example": "e1"}
    item = {"queue": "sheet-0", "item": "1", "done": "0"}
    pages = {
        "runs": {"run": both, "task": "intent", "search": "bad", "page": "1"},
        "run": {"id": runs["bad"], "example": "e1", "grade": "wrong", "slice": "lang:de", "search": "T", "failure": ""},
        "table": {"run": both, "differing": "on", "slice": "lang:de", "page": "1"},
        "compare": {"run": both, "baseline": runs["prod"]},
        "decision": {"id": decision, "said": "Done."},
        "label": item,
    }
    forms = {
        "waive": {"id": decision, "finding": "0", "reason": "It is accepted.", "by": "me"},
        "correct": example | {"expected": "return", "incident": "on", "reason": "It was wrong."},
        "withdraw": example | {"dataset": "tickets"},
        "publish": {"dataset": "tickets", "reason": "They were wrong."},
        "label": item | {"choice": "pass", "typed": "x", "seal": "", "seen": ""},
        "undo": item,
        "proceed": item | {"value": "", "step": "Calibrate the judge"},
    }
    failures = {}
    for draw in draws(5):
        for route, good in [*pages.items(), *forms.items()]:
            name, value = draw.choice(list(good)), draw.choice(ODD)
            fields = good | {name: value}
            if good is forms.get(route):
                status, text = fetch(url + route, fields)
            else:
                status, text = fetch(f"{url}{route}?{urllib.parse.urlencode(fields, doseq=True)}")
            if status >= 500:
                failures[route, name] = value[:40], text.partition("Error")[2][:120]
    assert not failures


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("application/x-www-form-urlencoded", b"queue=\xff"),
        ("application/x-www-form-urlencoded; charset=none", b"queue=a"),
        ("multipart/form-data", b"queue"),
        ("multipart/form-data; boundary=b", b"--b\r\n\r\nx\r\n--b--"),
        ("application/json", b"{"),
    ],
)
def test_a_form_that_cannot_be_read_is_refused(runs, serve, kind, body):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError, match="400") as refusal:
        opener.open(urllib.request.Request(serve() + "label", body, {"Content-Type": kind}))
    refusal.value.close()
