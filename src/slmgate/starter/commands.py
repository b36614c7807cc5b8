"""The `demo` and `init` commands."""

import shlex
import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from slmgate.cli.options import Json
from slmgate.cli.output import emit, exit_status, printing

commands = typer.Typer()

_AFTER_DEMO = {
    False: {
        "slmgate gate small --suite full": "run again from stored outputs; edit slmgate.yaml and see what reruns",
        "slmgate plan --help": "how many labels each slice needs",
        "slmgate view": "every run, example and decision in a browser",
    },
    True: {
        "slmgate device small-q4 --reference small-f16 --suite full": "agreement, speed and memory",
        "slmgate sweep small --suite full": "the smallest build that passes",
    },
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
    json: Json = False,
) -> None:
    """See whether SmolLM2-135M can replace SmolLM2-360M on an extraction task."""
    from slmgate.report.terminal import show_decision
    from slmgate.starter.projects import demo

    decision = demo(folder, gguf=gguf, shadow=shadow)
    report = folder / f"report{'-gguf' * gguf}{'-shadow' * shadow}.html"
    decision.save(report)
    emit(decision, json, show_decision)
    if not json:
        with printing():
            print(f"\nIn CI this gate would exit with status {exit_status(decision)}.\n")
            _suggest(folder, _AFTER_SHADOW if shadow else _AFTER_DEMO[gguf])
            print(f"\nThe report: {report.absolute()}")


@commands.command()
def init(folder: Annotated[Path, Argument(help="Where the project goes.")] = Path(), json: Json = False) -> None:
    """Write a small working project to start from."""
    from slmgate.starter.projects import init

    def show(written: dict[str, list[Path]]) -> None:
        print(f"Wrote {', '.join(map(str, written['files']))}.\n")
        _suggest(folder, {"slmgate gate candidate --suite full": "then put your own models and data in slmgate.yaml"})

    emit({"files": init(folder)}, json, show)


def _suggest(folder: Path, steps: dict[str, str]) -> None:
    print("Try next:")
    if not shutil.which("slmgate") and (activate := Path(sys.prefix, "bin", "activate")).exists():
        print(f"  source {shlex.quote(str(activate))}")
    if folder != Path():
        print(f"  cd {shlex.quote(str(folder))}")
    for command, purpose in steps.items():
        print(f"  {command.ljust(max(map(len, steps)))}  # {purpose}")
