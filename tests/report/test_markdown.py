import pytest
from markdown_it import MarkdownIt
from support.decisions import HOSTILE, saying, tickets

from slmgate.report import wording
from slmgate.report.markdown import render_markdown

PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def tokens_of(markdown):
    return [token for block in PARSER.parse(markdown) for token in (block, *(block.children or ()))]


def test_it_leads_with_the_decision_and_tabulates_the_slices():
    markdown = render_markdown(tickets())
    assert markdown.startswith(
        "## ⛔ BLOCK: v7.Q4_K_M may not replace prod; it is 33.3 points worse on lang:de, and 15.4 overall\n"
    )
    assert "| `lang:de (critical)` | 120 | 100.0 | 66.7 | -33.3 | -42.2 to -25.5 |" in markdown
    assert "| `model.settings.kv_cache` | f16 | q8_0 |" in markdown
    assert "### Examples that changed\n\n(40 worse, 3 better)" in markdown


@pytest.mark.parametrize("text", [HOSTILE, "a\\|b\\", "_a_ __b__ ~~c~~ $d$ ``e``", "www.example.invalid <b>"])
def test_text_adds_no_structure_and_reads_as_it_was_written(text):
    def structure(tokens):
        code = ("text", "code_inline", "<code>", "</code>")
        return [token.type for token in tokens if token.type not in code and token.content not in code]

    tokens = tokens_of(render_markdown(saying(text)))
    assert structure(tokens) == structure(tokens_of(render_markdown(saying("plain"))))
    assert wording.shorten(text, 300) in [token.content for token in tokens if token.type == "text"]


def test_prose_mentions_nobody_and_links_nowhere():
    heading = render_markdown(saying("@someone #12 https://example.invalid :smile:")).splitlines()[0]
    assert not [live for live in ("@someone", "#12", "://", ":smile:") if live in heading]


@pytest.mark.parametrize("decision", [tickets(3000, teams=300), saying("<|>" * 2000)], ids=["rows", "text"])
def test_it_fits_a_comment_and_says_what_it_left_out(decision):
    markdown = render_markdown(decision)
    assert len(markdown.encode()) < 65_536
    assert "**worst** (`critical-regression`)" in markdown
    assert "more examples in --html and --json" in markdown
