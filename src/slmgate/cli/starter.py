"""The `demo` and `init` commands."""

import shlex
import shutil
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from slmgate.cli.options import Json
from slmgate.cli.output import emit, exit_status, printing

commands = typer.Typer()

_AFTER_DEMO = {
    False: {
        "slmgate status small": "what this model would still have to show for a release",
        "slmgate view": "every run, example and decision in a browser",
        "slmgate gate small --suite full": "all the tickets; stored outputs are reused",
    },
    True: {
        "slmgate device small-q4 --reference small-f16 --suite full": "agreement, speed and memory",
        "slmgate sweep small --suite full": "the smallest build that passes",
    },
}
_AFTER_SAMPLE = {"slmgate gate candidate --suite full": "compare the sample's two models"}
_AFTER_EXPORT = {
    "slmgate trace small models/broken.gguf --no-answers": "the files and the weights alone, in seconds",
    "slmgate trace --help": "the same for an export of your own",
}
_AFTER_SHADOW = {
    "cat shadow-labels/tickets.jsonl": "the labels that it took; they serve the next candidate too",
    "slmgate view": "the decision in a browser, where you can also label",
    "slmgate shadow --help": "the same on a log of your own",
}


@commands.command()
def demo(
    folder: Annotated[Path, Argument(help="Where the demo's project goes.")] = Path("slmgate-demo"),
    gguf: Annotated[bool, Option("--gguf", help="Build a 4-bit GGUF, and gate it against F16.")] = False,
    shadow: Annotated[bool, Option("--shadow", help="Decide on unlabelled tickets, with few labels.")] = False,
    export: Annotated[bool, Option("--export", help="Break an export, and let `trace` find and mend it.")] = False,
    json: Json = False,
) -> None:
    """See whether SmolLM2-135M can replace SmolLM2-360M on an extraction task."""
    from slmgate.api.starter import demo
    from slmgate.report.terminal import show

    if export:
        _demo_export(folder / "export", json)
        return
    decision = demo(folder, gguf=gguf, shadow=shadow)
    report = folder / f"report{'-gguf' * gguf}{'-shadow' * shadow}.html"
    decision.save(report)
    emit(decision, json, show)
    if not json:
        with printing():
            print(f"\nIn CI this gate would exit with status {exit_status(decision)}.\n")
            _suggest(folder, _AFTER_SHADOW if shadow else _AFTER_DEMO[gguf])
            print(f"\nThe report: {report.absolute()}")


def _demo_export(folder: Path, json: bool) -> None:
    from slmgate.api.starter import demo_export
    from slmgate.report.terminal import show

    emit(demo_export(folder), json, show)
    if not json:
        with printing():
            print()
            _suggest(folder, _AFTER_EXPORT)


def _column(name: str, help: str) -> Any:
    return Option(name, metavar="COL", help=help)


@commands.command()
def init(
    path: Annotated[
        Path, Argument(metavar="[FILE]", help="Your examples. A folder, or nothing, gets a sample project.")
    ] = Path(),
    baseline: Annotated[str | None, Option(metavar="MODEL", help="The source of the model in production.")] = None,
    input: Annotated[str | None, _column("--input", "The column of inputs.")] = None,
    expected: Annotated[str | None, _column("--expected", "The column of right answers.")] = None,
    slice: Annotated[list[str] | None, _column("--slice", "A column to slice by. [default: the likely ones]")] = None,
    id: Annotated[str | None, _column("--id", "The column of ids.")] = None,
    header: Annotated[str | None, Option(metavar="A,B,..", help="Column names, if the table has no header.")] = None,
    sheet: Annotated[str | None, Option(metavar="NAME", help="The sheet of a workbook.")] = None,
    separator: Annotated[str | None, Option(metavar="CHAR", help="The separator of a CSV file, or 'tab'.")] = None,
    encoding: Annotated[str | None, Option(metavar="NAME", help="The text's encoding, such as cp1250.")] = None,
    rows: Annotated[str | None, Option(metavar="PATH", help="Where a JSON or YAML document keeps its rows.")] = None,
    json: Json = False,
) -> None:
    """Start a project from your own file of examples."""
    from slmgate.api.first_config import names_data
    from slmgate.api.starter import init

    folder, data = (Path(), path) if names_data(path) else (path, None)
    columns = {"input": input, "expected": expected, "slices": slice, "id": id, "header": header and header.split(",")}
    columns |= {"sheet": sheet, "separator": separator, "encoding": encoding, "rows": rows}
    gate = "slmgate gate NEW_MODEL" if baseline else "slmgate gate NEW_MODEL --baseline OLD_MODEL"
    own = {"slmgate plan": "what this many examples can show", gate: "first give slmgate.yaml your prompt"}

    def show(written: dict[str, list[Path]]) -> None:
        print(f"Wrote {', '.join(map(str, written['files']))}.\n")
        _suggest(folder, own if data else _AFTER_SAMPLE)

    named = {key: value for key, value in columns.items() if value}
    emit({"files": init(folder, data=data, columns=named, baseline=baseline)}, json, show)


def _suggest(folder: Path, steps: dict[str, str]) -> None:
    print("Try next:")
    if not shutil.which("slmgate") and (activate := Path(sys.prefix, "bin", "activate")).exists():
        print(f"  source {shlex.quote(str(activate))}")
    if folder != Path():
        print(f"  cd {shlex.quote(str(folder))}")
    for command, purpose in steps.items():
        print(f"  {command.ljust(max(map(len, steps)))}  # {purpose}")
