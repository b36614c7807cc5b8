"""How often the gate's statistics are wrong. Name sections to run only those: `verdicts.py graded early`."""

import sys

from support import gate_rates
from support import simulations as sim


def table(title, headers, rows):
    print(f"\n{title}\n\n| {' | '.join(headers)} |\n|{'---|' * len(headers)}")
    for row in rows:
        print(f"| {' | '.join(f'{cell:.1%}' if isinstance(cell, float) else cell for cell in row)} |", flush=True)


def coverage_table(title, first, rates_by_name):
    """`rates_by_name` holds, for each size, the true difference, the coverage, and how often the verdict reassures."""
    rows = (
        [name, *(own[1] for own in rates), max(own[2] for own in rates) if rates[0][0] < -0.029 else "-"]
        for name, rates in rates_by_name
    )
    table(title, [first, *(f"n = {n}" for n in sim.SIZES), "drop missed, at worst"], rows)


def binary():
    rates = (
        (f"{loss:.0%}, {gain:.0%}", [(gain - loss, *sim.binary_error_rates(n, loss, gain)) for n in sim.SIZES])
        for loss, gain in sim.RATES
    )
    coverage_table("Coverage for scores of 0 or 1, exact", "lost, gained", rates)


def graded():
    rates = ((shape, [sim.graded_error_rates(n, shape, 10_000) for n in sim.SIZES]) for shape in sim.SHAPES)
    coverage_table("Coverage for graded scores, 10,000 trials", "differences", rates)


def clusters():
    cases = [(count, size, together) for count, size in ((10, 30), (40, 10)) for together in (0.0, 0.5, 1.0)]
    rows = ([f"{c} of {s}", together, *sim.clustered_coverage(c, s, together, 2_000)] for c, s, together in cases)
    table("Coverage with clusters, 2,000 trials", ["clusters", "losses by whole cluster", "with key", "without"], rows)


def blocks():
    suites = {
        "500 examples, 5 critical slices": (1, 5, 100, ("*",), 0),
        "1,000 examples, 77 classes": (1, 1, 1_000, (), 77),
        "1,200 examples, 20 critical slices": (1, 20, 60, ("*",), 0),
        "1,200 examples, 20 slices, none critical": (1, 20, 60, (), 0),
        "4,000 examples, 100 critical slices": (1, 100, 40, ("*",), 0),
        "12 tasks of 100, each with 2 critical slices": (12, 2, 50, ("*",), 0),
    }
    for rate in (0.03, 0.25):
        rows = (
            [name, *gate_rates.equal_model_rates(*shape, rate, 500, critical, classes).values()]
            for name, (*shape, critical, classes) in suites.items()
        )
        table(
            f"An equal model that loses and gains {rate:.0%}, 500 trials", ["suite", "exit 0", "exit 1", "exit 3"], rows
        )


def passes():
    sizes = (20, 50, 100, 200, 500)
    rows = (
        [f"{drop * 100:.0f} points", *(gate_rates.exit_rates(n, drop, 4_000)[0] for n in sizes)]
        for drop in (0, 0.05, 0.10, 0.20)
    )
    table("Exits of 0, 4,000 trials", ["true drop", *(f"n = {n}" for n in sizes)], rows)


def early():
    rows = (
        [f"{loss:.0%}, {gain:.0%}", *sim.early_stopping(loss, gain, 1_000)]
        for loss, gain in ((0.18, 0.03), (0.12, 0.10), (0.10, 0.10))
    )
    table("Stopping early, 1,000 trials", ["lost, gained", "median share used", "stopped early", "blocked"], rows)


def explanations():
    rows = ([cause, sim.explanation_rate(cause, 200)] for cause in [*sim.CAUSES, "none"])
    table("Explanations, 200 trials", ["planted cause", "named"], rows)


if __name__ == "__main__":
    sections = {
        section.__name__: section for section in (binary, graded, clusters, blocks, passes, early, explanations)
    }
    for name in sys.argv[1:] or sections:
        sections[name]()
