"""An overlap check in the terminal."""

from slmgate.report.console import console, heading, plain
from slmgate.report.wording import count, shorten
from slmgate.results.overlap import Match, OverlapReport

_TEXT_LENGTH = 100


def show_overlap(report: OverlapReport) -> None:
    for checked in report.datasets:
        heading(checked.dataset, f"{checked.flagged:,} of {count(checked.n, 'example')} found")
        for match in report.flagged:
            if match.dataset == checked.dataset:
                _show_match(match)
    total, files = sum(checked.n for checked in report.datasets), count(len(report.training), "training file")
    found = f"{len(report.flagged):,}" if report.flagged else "None"
    summary = f"{found} of {count(total, 'example')} found in {files}, by {report.ngram}-grams."
    console.print()
    console.print(plain(summary, "bold red" if report.flagged else "bold green"), soft_wrap=True)
    if report.cleaned:
        console.print(
            plain(f"Wrote {report.cleaned.file} without {count(report.cleaned.removed, 'row')}."), soft_wrap=True
        )


def _show_match(match: Match) -> None:
    places = [f"{match.file}:{match.line}", *(f"{other.file}:{other.line}" for other in match.others[:2])]
    more = f" and {match.count - len(places):,} more" if match.count > len(places) else ""
    console.print(plain(f"  {match.id}  {', '.join(places)}{more}"), soft_wrap=True)
    console.print(plain(f"    {shorten(match.text or '(held out)', _TEXT_LENGTH)}", "dim"), soft_wrap=True)
