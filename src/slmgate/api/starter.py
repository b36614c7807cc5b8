"""A first project: one to edit, and one that asks a real question of real models."""

import json
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

from slmgate.api.first_config import first_config
from slmgate.config.arguments import verb
from slmgate.config.loading import CONFIG_NAMES
from slmgate.data.tickets import make_tickets
from slmgate.errors import UsageError
from slmgate.progress import log
from slmgate.results.decision import Decision
from slmgate.results.trace import Trace

_DEMO_TICKETS = 192
_DEMO_TRAFFIC = 3_000
_STARTER_TICKETS = 100
_EXPORT_CONFIG = "models:\n  small: {source: HuggingFaceTB/SmolLM2-135M-Instruct}\n"
_LLAMA_2_TEMPLATE = "{% for message in messages %}[INST] {{ message['content'] }} [/INST]{% endfor %}"


@verb
def init(
    folder: str | Path = ".",
    *,
    data: str | Path | None = None,
    columns: dict[str, Any] | None = None,
    baseline: str | None = None,
) -> list[Path]:
    """Starts a project, and returns its files. It overwrites nothing.

    Args:
        folder: The project's folder.
        data: Your own file of examples. Without it, the project is a sample.
        columns: The keys of a task's `columns`, where the file does not have the usual names.
        baseline: The source of the model in production.

    Example:
        >>> slmgate.init("my-project", data="data.jsonl")[0].name
        'slmgate.yaml'
    """
    if data is not None:
        config = first_config(Path(data), Path(folder), columns or {}, baseline)
        contents = {CONFIG_NAMES[0]: config}
    elif columns or baseline:
        raise UsageError("Columns and a baseline need a file of examples, as in `slmgate init test.csv`.")
    else:
        contents = _project(["init.yaml", "task.yaml"], _STARTER_TICKETS)
    for name in [*CONFIG_NAMES, *contents]:
        if (path := Path(folder, name)).exists():
            raise UsageError(f"{path} exists already. Edit it, or start in another folder.")
    return _write_missing(Path(folder), contents)


@verb
def demo(folder: str | Path = "slmgate-demo", *, gguf: bool = False, shadow: bool = False) -> Decision:
    """Gates SmolLM2-135M against the 360M model on an extraction task.

    Args:
        folder: The demo's folder. It is an ordinary project, and files that you have edited stay as they are.
        gguf: Whether to gate the small model's Q4_K_M build against its F16 build instead.
        shadow: Whether to decide on unlabelled tickets instead, with labels only where the two models differ.

    Example:
        >>> slmgate.demo("slmgate-demo").candidate.model
        'small'
    """
    from slmgate.api.gate import gate

    folder = Path(folder)
    _write_missing(folder, _project(["demo.yaml", "task.yaml"], _DEMO_TICKETS))
    config = folder / CONFIG_NAMES[0]
    if gguf:
        from slmgate.api.build import build

        full = build("small", quantization="F16", output=folder / "models/small.F16.gguf", config=config)
        build(full.path, quantization="Q4_K_M", output=folder / "models/small.Q4_K_M.gguf", config=config)
    candidate, baseline = ("small-q4", "small-f16") if gguf else ("small", "prod")
    if shadow:
        return _shadow(folder, candidate, baseline)
    return gate(candidate, baseline=baseline, suite="full", early_stop=not gguf, config=config)


def demo_export(folder: Path) -> Trace:
    """Exports the small model with a mistake that people often make, and then has `trace` find and mend it."""
    from slmgate.api.build import build
    from slmgate.api.trace import trace
    from slmgate.backends.tensors import GgufFile

    numbers = [str(1000 + 37 * place) for place in range(_DEMO_TICKETS)]
    rows = [{"input": f"Repeat this number: {n}", "check": {"type": "substr", "value": n}} for n in numbers]
    _write_missing(folder, {CONFIG_NAMES[0]: _EXPORT_CONFIG, "numbers.jsonl": _lines(rows)})
    config, broken = folder / CONFIG_NAMES[0], folder / "models/broken.gguf"
    sound = build("small", quantization="Q8_0", output=folder / "models/small.Q8_0.gguf", config=config)
    log.info("The demo now gives the export Llama 2's chat template, as a tool that guesses one would.")
    GgufFile(Path(sound.path)).copy(broken, {"tokenizer.chat_template": _LLAMA_2_TEMPLATE})
    fixed = broken.with_name("fixed.gguf")
    return trace("small", broken, data=folder / "numbers.jsonl", max_tokens=16, fix=fixed, config=config)


def _shadow(folder: Path, candidate: str, baseline: str) -> Decision:
    """The tickets are made up, so their right answers are known. They stand in for the person who would label."""
    from slmgate.api.shadow import shadow

    tickets = make_tickets(_DEMO_TRAFFIC, seed=2)
    unlabelled = [{key: ticket[key] for key in ("id", "input", "slices")} for ticket in tickets]
    _write_missing(folder, {"traffic.jsonl": _lines(unlabelled)})
    decide = partial(shadow, candidate, baseline, traffic=folder / "traffic.jsonl", config=folder / CONFIG_NAMES[0])
    decision, labels = decide(), folder / "labels.jsonl"
    while decision.shadow and (asked := decision.shadow.next):
        log.info("The models differ on %d more tickets. The demo labels those, as a person would.", len(asked))
        rows = [{"id": ticket["id"], "expected": ticket["expected"]} for ticket in tickets if ticket["id"] in asked]
        labels.write_text(_lines(rows), encoding="utf-8")
        decision = decide(labels=labels, by="the demo's ticket generator")
        if decision.shadow and decision.shadow.next == asked:
            break  # The log was edited, and these tickets are not the demo's.
    return decision


def _project(config_parts: list[str], tickets: int) -> dict[str, str]:
    def starter(name: str) -> str:
        return files(__package__).joinpath("starter_files", name).read_text(encoding="utf-8")

    return {
        CONFIG_NAMES[0]: "".join(map(starter, config_parts)),
        "ticket.schema.json": starter("ticket.schema.json"),
        "tickets.jsonl": _lines(make_tickets(tickets, seed=0)),
        "shots.jsonl": _lines([{key: shot[key] for key in ("input", "expected")} for shot in make_tickets(3, seed=1)]),
    }


def _lines(rows: list[dict[str, Any]]) -> str:
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def _write_missing(folder: Path, contents: dict[str, str]) -> list[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    missing = [folder / name for name in contents if not (folder / name).exists()]
    for path in missing:
        path.write_text(contents[path.name], encoding="utf-8")
    return missing
