"""The HTML report over 20,000 examples: its size, and the time to write, open and search it. Needs Chromium."""

import random
import statistics
import tempfile
import time
from pathlib import Path

from msgspec.structs import replace
from support.browser import chromium
from support.decisions import tickets

from slmgate.report.html import render_html

EXAMPLES = 20_000
REPEATS = 5
FIRST_CARDS_DRAWN = "#count:not(:empty)"


def all_changed(decision):
    """The worst case: every example changed, and holds 4 kB of words that compress badly."""
    draw = random.Random(0)
    vocabulary = [draw.randbytes(draw.randint(1, 4)).hex() for _ in range(5000)]

    def text(words):
        return " ".join(draw.choices(vocabulary, k=words))

    def changed(index, like=decision.changed[0]):
        before, after = (replace(answer, output=text(170)) for answer in (like.baseline, like.candidate))
        return replace(like, id=f"t-{index}", input=text(340), baseline=before, candidate=after)

    return replace(decision, changed=[changed(index) for index in range(EXAMPLES)])


def open_and_search(browser, path):
    page = browser.new_page()
    started = time.perf_counter()
    page.goto(path.as_uri())
    page.wait_for_selector(FIRST_CARDS_DRAWN, state="attached")
    opened = time.perf_counter()
    page.fill("#search", "nowhere")
    page.wait_for_selector("#cards:empty")
    searched = time.perf_counter()
    page.close()
    return opened - started, searched - opened


def main():
    typical = tickets(EXAMPLES, teams=20)
    print("| 20,000 examples | changed | size | write | open | first search |\n|---|--:|--:|--:|--:|--:|")
    with chromium() as browser, tempfile.TemporaryDirectory() as folder:
        for name, decision in {"short JSON answers": typical, "4 kB of text each": all_changed(typical)}.items():
            path = Path(folder, "report.html")
            started = time.perf_counter()
            path.write_text(render_html(decision), encoding="utf-8")
            written = time.perf_counter() - started
            timings = [open_and_search(browser, path) for _ in range(REPEATS)]
            opened, searched = map(statistics.median, zip(*timings, strict=True))
            size = path.stat().st_size / 1e6
            cells = f"{len(decision.changed):,} | {size:.2f} MB | {written:.1f} s | {opened:.2f} s | {searched:.2f} s"
            print(f"| {name} | {cells} |")


if __name__ == "__main__":
    main()
