"""`--help`: the few commands that most people need, then the rest by job, and an example for each."""

from collections.abc import Iterator
from typing import Any

from typer.core import TyperGroup

FIRST = ("gate", "trace", "init", "status", "promote")
OTHERS = {
    "Try it": ("demo",),
    "Get more evidence": ("run", "compare", "shadow", "canary", "plan"),
    "Build and measure": ("build", "device", "sweep", "doctor", "measure"),
    "Review": ("view", "show", "decisions", "waive"),
    "Data and judges": ("data", "overlap", "judge"),
    "Look back": ("runs", "history", "bisect", "sql"),
    "Work with other tools": ("export", "pack", "unpack", "schema"),
}
# The arguments that follow each command in its example.
EXAMPLES = {
    "gate": "checkpoints/v7 --baseline checkpoints/v6 --data test.csv",
    "trace": "my-lora model.gguf --data train.jsonl --fix fixed.gguf",
    "init": "test.csv --baseline checkpoints/v6",
    "status": "checkpoints/v7",
    "promote": "checkpoints/v7",
    "demo": "",
    "run": "checkpoints/v6 checkpoints/v7 --data test.csv",
    "compare": "old.jsonl new.jsonl --critical lang:de",
    "shadow": "checkpoints/v7 --traffic log.jsonl --sheet labels.csv",
    "canary": "checkpoints/v7 --task arc_easy --limit 200",
    "plan": "--suite full",
    "build": "checkpoints/v7 -q Q4_K_M -o v7.gguf",
    "device": "v7.gguf --reference checkpoints/v7 --target ssh://pi@raspberrypi.local",
    "sweep": "checkpoints/v7 --suite fast",
    "doctor": "checkpoints/v7 v7.gguf",
    "measure": "v7.gguf --suite fast",
    "view": "",
    "show": "3f9a1c --html report.html",
    "decisions": "--last 5",
    "waive": "small --slice lang:de --reason 'Not shipped there' --by 'release team'",
    "data": "add test.csv --name tickets",
    "data add": "test.csv --name tickets --slice lang",
    "data list": "",
    "data show": "tickets",
    "data diff": "tickets@1 tickets@2",
    "data verify": "",
    "data relabel": "corrections.csv --name tickets",
    "data incident": "failures.csv --name tickets",
    "data sample": "log.jsonl -o sheet.csv --exclude tickets",
    "data fetch": "gsm8k --n 500",
    "overlap": "train.jsonl --clean train.clean.jsonl",
    "judge": "calibrate sheet.csv --judge grader",
    "judge calibrate": "sheet.csv --judge grader",
    "judge sheet": "checkpoints/v6 checkpoints/v7 --task replies -o sheet.csv",
    "runs": "--last 5",
    "history": "--slice lang:de",
    "bisect": "step-100 step-200 step-300 --suite fast",
    "sql": "'SELECT model, task, score FROM runs'",
    "export": "3f9a1c -o outputs.csv",
    "pack": "3f9a1c -o baseline.slmpack",
    "unpack": "baseline.slmpack",
    "schema": "",
}


def example(name: str) -> str:
    """A whole command line for the command with this `name`, such as `data add`."""
    return f"slmgate {name} {EXAMPLES[name]}".strip()


def with_subcommands(name: str, command: Any) -> Iterator[tuple[str, Any]]:
    """A `command` and then its subcommands, each with its full name."""
    yield name, command
    for inner, subcommand in getattr(command, "commands", {}).items():
        yield f"{name} {inner}", subcommand


class Sections(TyperGroup):
    """Lists the commands as `FIRST` and `OTHERS` do, and starts each command's own help with its example."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        for top in self.commands.items():
            for name, command in with_subcommands(*top):
                _lead_with_example(name, command)

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        with formatter.section("Start here"):
            for name in FIRST:
                formatter.write_text(self.commands[name].get_short_help_str(200))
                with formatter.indentation():
                    formatter.write_text(example(name))
        with formatter.section("Other commands (slmgate COMMAND --help)"):
            formatter.write_dl([(job, ", ".join(names)) for job, names in OTHERS.items()])

    def format_options(self, ctx: Any, formatter: Any) -> None:
        self.format_commands(ctx, formatter)
        with formatter.section("Options"):
            formatter.write_dl([option.get_help_record(ctx) for option in self.get_params(ctx)])


def _lead_with_example(name: str, command: Any) -> None:
    usual = command.format_help

    def format_help(ctx: Any, formatter: Any) -> None:
        formatter.write(f"Example: {example(name)}\n\n")
        usual(ctx, formatter)

    command.format_help = format_help
