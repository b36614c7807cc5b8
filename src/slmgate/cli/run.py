"""Commands that run models, show runs and build files."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from slmgate.cli.options import ConfigFile, Json, ShowHeldout, Work, grouped
from slmgate.cli.output import emit, lazily

commands = typer.Typer()


@commands.command()
@grouped
def run(
    models: Annotated[list[str], Argument(metavar="MODEL...", help="Names from the config, or sources.")],
    work: Work,
    json: Json = False,
) -> None:
    """Run models on a suite, a task or a file, and rank them."""
    from slmgate.release.run import run

    report = run(*models, **work.options)
    emit(report, json, lazily("runs", "show_runs"))
    if any(run.errors for run in report.runs):
        raise typer.Exit(3)


@commands.command()
def show(
    run: Annotated[str, Argument(help="A run's id, or its first six characters.")],
    example: Annotated[list[str] | None, Option(metavar="ID", help="Show this example whole. Can be repeated.")] = None,
    show_heldout: ShowHeldout = False,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Show a stored run: its scores, manifest and failed examples."""
    from slmgate.release.run import show

    detail = show(run, examples=example or (), show_heldout=show_heldout, config=config)
    emit(detail, json, lambda shown: lazily("runs", "show_run")(shown, bool(example)))


@commands.command()
def build(
    checkpoint: Annotated[
        str, Argument(help="A folder, a Hub id, an adapter, an F16 GGUF, or a name from the config.")
    ],
    quantization: Annotated[str, Option("--quantization", "-q", metavar="TYPE", help="F16, Q8_0, ...")] = "Q4_K_M",
    output: Annotated[Path | None, Option("--output", "-o", help="[default: NAME.TYPE.gguf]")] = None,
    imatrix: Annotated[Path | None, Option(help="An importance matrix from llama-imatrix.")] = None,
    output_type: Annotated[str | None, Option(metavar="TYPE", help="The output layer's own type.")] = None,
    embedding_type: Annotated[str | None, Option(metavar="TYPE", help="The token embeddings' own type.")] = None,
    llama_cpp: Annotated[Path | None, Option(metavar="FOLDER", help="Your own llama.cpp checkout.")] = None,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Turn a checkpoint into a quantized GGUF."""
    from slmgate.release.build import build

    built = build(
        checkpoint,
        quantization=quantization,
        output=output,
        imatrix=imatrix,
        output_type=output_type,
        embedding_type=embedding_type,
        llama_cpp=llama_cpp,
        config=config,
    )
    emit(built, json, lazily("runs", "show_build"))
