"""Commands that build and check the artifact that ships."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import slmgate
from slmgate.cli.options import ConfigFile, Critical, Json, Reports, ShowHeldout, WorkOptions, grouped
from slmgate.cli.output import deliver, emit

commands = typer.Typer()
Artifact = Annotated[
    str, Argument(metavar="MODEL", help="The artifact that ships: a name from the config, or a source.")
]
SustainedSeconds = Annotated[float | None, Option(min=0, help="Seconds of sustained load; 0 skips it. [default: 60]")]


@commands.command()
@grouped
def device(
    model: Artifact,
    reference: Annotated[str, Option(metavar="MODEL", help="The full-precision build to compare with.")],
    work: WorkOptions,
    reports: Reports,
    critical: Critical = None,
    sustained_seconds: SustainedSeconds = None,
    resources: Annotated[
        Path | None, Option(metavar="FILE", help="The output of `measure --json` from the target machine.")
    ] = None,
    show_heldout: ShowHeldout = False,
) -> None:
    """Check the artifact that ships: quality, agreement, speed and memory."""
    decision = slmgate.device(
        model,
        reference,
        sustained_seconds=sustained_seconds,
        resources=resources,
        show_heldout=show_heldout,
        **work.with_critical(critical),
    )
    deliver(decision, reports)


@commands.command()
@grouped
def measure(model: Artifact, work: WorkOptions, sustained_seconds: SustainedSeconds = None, json: Json = False) -> None:
    """Measure one model's speed and memory, with no reference."""
    from slmgate.report.terminal import show

    resources = slmgate.measure(model, sustained_seconds=sustained_seconds, **work.options)
    emit(resources, json, show)


@commands.command()
@grouped
def doctor(
    baseline: Annotated[str, Argument(metavar="A", help="A name from the config, or a source.")],
    candidate: Annotated[str, Argument(metavar="B", help="The same model on another runtime.")],
    work: WorkOptions,
    json: Json = False,
) -> None:
    """Find where two runtimes' prompts differ. Exits 1 if they do."""
    from slmgate.report.terminal import show

    diagnosis = slmgate.doctor(baseline, candidate, **work.options)
    emit(diagnosis, json, show)
    raise typer.Exit(1 if diagnosis.findings else 0 if diagnosis.compared else 3)


@commands.command()
@grouped
def sweep(
    checkpoint: Annotated[str, Argument(help="A folder, a Hub id, an adapter, or a name from the config.")],
    work: WorkOptions,
    quantization: Annotated[
        list[str] | None,
        Option(
            "--quantization",
            "-q",
            metavar="TYPE",
            help="Q4_0, Q4_0:output=Q8_0 or Q4_0:imatrix. Can be repeated. [default: seven common types]",
        ),
    ] = None,
    reference: Annotated[
        str | None, Option(metavar="MODEL", help="The model to compare with. [default: the F16 build]")
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FOLDER", help="The folder for the builds. [default: sweep]")
    ] = None,
    imatrix: Annotated[Path | None, Option(help="An importance matrix from llama-imatrix.")] = None,
    llama_cpp: Annotated[Path | None, Option(metavar="FOLDER", help="Your own llama.cpp checkout.")] = None,
    critical: Critical = None,
    remedies: Annotated[bool, Option("--remedies/--no-remedies", help="Try common fixes on blocked builds.")] = True,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write a self-contained HTML report.")] = None,
    json: Json = False,
) -> None:
    """Find the smallest quantization that passes. Exits 1 if none does."""
    from slmgate.report.html import render_html
    from slmgate.report.terminal import show
    from slmgate.results.base import write_report

    found = slmgate.sweep(
        checkpoint,
        quantizations=quantization or (),
        reference=reference,
        output=output,
        imatrix=imatrix,
        llama_cpp=llama_cpp,
        remedies=remedies,
        **work.with_critical(critical),
    )
    emit(found, json, show)
    if html:
        write_report(html, render_html(found))
    raise typer.Exit(0 if found.smallest else 1 if all(rung.decision == "block" for rung in found.rungs) else 3)


@commands.command()
def build(
    checkpoint: Annotated[
        str, Argument(help="A folder, a Hub id, an adapter, an unquantized export, or a name from the config.")
    ],
    format: Annotated[str, Option(metavar="NAME", help="gguf, onnx, mlx, or safetensors to merge only.")] = "gguf",
    quantization: Annotated[
        str,
        Option(
            "--quantization",
            "-q",
            metavar="TYPE",
            help="GGUF: F16, Q8_0, ... ONNX: F32, INT8, Q8, Q4. MLX: F16, Q8, Q4, ... [default: Q4_K_M, or Q4]",
            show_default=False,
        ),
    ] = "Q4_K_M",
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="Where to write. [default: NAME.TYPE.gguf, or the folder NAME.TYPE-FORMAT]"),
    ] = None,
    imatrix: Annotated[Path | None, Option(help="An importance matrix from llama-imatrix.")] = None,
    output_type: Annotated[
        str | None, Option(metavar="TYPE", help="The quantization type of the output layer.")
    ] = None,
    embedding_type: Annotated[
        str | None, Option(metavar="TYPE", help="The quantization type of the token embeddings.")
    ] = None,
    llama_cpp: Annotated[Path | None, Option(metavar="FOLDER", help="Your own llama.cpp checkout.")] = None,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Turn a checkpoint into a quantized GGUF, ONNX or MLX model."""
    from slmgate.api.build import build
    from slmgate.report.listings import show_build

    built = build(
        checkpoint,
        quantization=quantization,
        output=output,
        imatrix=imatrix,
        output_type=output_type,
        embedding_type=embedding_type,
        llama_cpp=llama_cpp,
        config=config,
        format=format,
    )
    emit(built, json, show_build)
