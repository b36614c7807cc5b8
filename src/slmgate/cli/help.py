"""The top-level `--help`: the commands, grouped by what people come to do, with an example for each main one."""

from typing import Any

from typer.core import TyperGroup

SECTIONS = {
    "Get started": ("demo", "init", "schema"),
    "Gate a fine-tune": ("gate", "run", "compare", "plan", "canary"),
    "Check a quantized build": ("build", "device", "trace", "sweep", "doctor", "measure"),
    "Prove a release with no labels": ("shadow",),
    "Review and release": ("view", "decisions", "show", "waive", "promote"),
    "Manage data and judges": ("data", "overlap", "judge"),
    "Look back, and share runs with CI": ("runs", "history", "bisect", "sql", "export", "pack", "unpack"),
}
EXAMPLES = {
    "init": "slmgate init my-gate",
    "gate": "slmgate gate candidate --suite full --html report.html",
    "run": "slmgate run checkpoints/v6 checkpoints/v7 --data test.csv",
    "compare": "slmgate compare old.jsonl new.jsonl --critical lang:de",
    "plan": "slmgate plan --suite full",
    "canary": "slmgate canary candidate --task arc_easy --limit 200",
    "build": "slmgate build checkpoints/v7 -q Q4_K_M -o v7.gguf",
    "device": "slmgate device v7.gguf --reference checkpoints/v7",
    "trace": "slmgate trace v7.gguf --suite fast",
    "sweep": "slmgate sweep checkpoints/v7 --suite fast",
    "shadow": "slmgate shadow candidate --traffic log.jsonl --sheet labels.csv",
    "view": "slmgate view",
    "waive": "slmgate waive candidate --slice lang:de --reason 'Not shipped there' --by 'release team'",
    "promote": "slmgate promote candidate",
    "overlap": "slmgate overlap train.jsonl --clean train.clean.jsonl",
    "history": "slmgate history --slice lang:de",
    "bisect": "slmgate bisect step-100 step-200 step-300 --suite fast",
}


class Sections(TyperGroup):
    """Lists the commands under the headings of `SECTIONS`, and ends a command's own help with its example."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for title, names in SECTIONS.items():
            with formatter.section(title):
                summaries = (self.commands[name].get_short_help_str(200) for name in names)
                formatter.write_dl([(name.ljust(width), text) for name, text in zip(names, summaries, strict=True)])
        with formatter.section("Examples"):
            for name in ("init", "gate", "device", "shadow", "promote"):
                formatter.write_text(EXAMPLES[name])

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        command = super().get_command(ctx, cmd_name)
        if command and cmd_name in EXAMPLES:
            command.epilog = f"\b\nExample:\n  {EXAMPLES[cmd_name]}"  # \b keeps the lines from being rewrapped.
        return command
