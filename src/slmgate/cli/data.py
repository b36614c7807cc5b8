"""The `data` commands and `overlap`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import slmgate
from slmgate.cli.options import ConfigFile, Json, ShowHeldout, grouped
from slmgate.cli.output import emit

commands = typer.Typer()
data = typer.Typer(help="Publish and inspect evaluation datasets.", no_args_is_help=True)
commands.add_typer(data, name="data")

File = Annotated[
    Path, Argument(metavar="FILE", help="JSON Lines, JSON, YAML, CSV, TSV, Excel, Parquet, Arrow or CoNLL.")
]
Name = Annotated[str, Option("--name", metavar="NAME", help="The dataset's name.")]
Seed = Annotated[int, Option(help="The same seed draws the same examples.")]


@dataclass
class Source:
    """Options for reading a file whose layout cannot be detected."""

    input: Annotated[str | None, Option("--input", metavar="COL", help="The column or path of inputs.")] = None
    expected: Annotated[str | None, Option("--expected", metavar="COL", help="The column of labels.")] = None
    slice: Annotated[
        list[str] | None, Option(metavar="COL", help="A column to slice by, as COL:VALUE. Can be repeated.")
    ] = None
    id: Annotated[str | None, Option("--id", metavar="COL", help="The column of ids.")] = None
    header: Annotated[str | None, Option(metavar="A,B,..", help="Column names, if the table has no header.")] = None
    sheet: Annotated[str | None, Option(metavar="NAME", help="The sheet of a workbook.")] = None
    separator: Annotated[str | None, Option(metavar="CHAR", help="The separator of a CSV file, or 'tab'.")] = None
    encoding: Annotated[str | None, Option(metavar="NAME", help="The text's encoding, such as cp1250.")] = None
    config: ConfigFile = None
    rows: Annotated[str | None, Option(metavar="PATH", help="Where a JSON or YAML document keeps its rows.")] = None

    @property
    def options(self) -> dict[str, Any]:
        from slmgate.data.examples import Columns
        from slmgate.files.rows import Reading

        separator = "\t" if self.separator in ("tab", "\\t") else self.separator
        names = tuple(self.header.split(",")) if self.header and self.header.strip(", ") else ()
        return {
            "columns": Columns(id=self.id, input=self.input, expected=self.expected, slices=tuple(self.slice or ())),
            "reading": Reading(
                encoding=self.encoding, separator=separator, sheet=self.sheet, columns=names, rows=self.rows
            ),
            "config": self.config,
        }


@data.command()
@grouped
def add(
    file: File,
    name: Name,
    source: Source,
    heldout: Annotated[
        float | None,
        Option(metavar="SHARE", help="The share of new examples to hold out. [default: as before, or 0.2]"),
    ] = None,
    length_buckets: Annotated[
        str | None, Option(metavar="N,N,..", help="Add slices by input length, cut at these numbers of characters.")
    ] = None,
    group: Annotated[
        str | None, Option(metavar="KEY", help="Keep examples with the same value of KEY in the same split.")
    ] = None,
    append: Annotated[bool, Option("--append", help="Keep the latest version's examples too.")] = False,
    json: Json = False,
) -> None:
    """Publish a file as the next version of a dataset."""
    from slmgate.report.listings import show_published

    try:
        edges = None if length_buckets is None else [int(edge) for edge in length_buckets.split(",") if edge]
    except ValueError:
        raise typer.BadParameter("give numbers, such as 100,400", param_hint="--length-buckets") from None
    published = slmgate.data_add(
        file, name=name, heldout=heldout, length_buckets=edges, append=append, group=group, **source.options
    )
    emit(published, json, show_published)


@data.command("list")
def list_datasets(config: ConfigFile = None, json: Json = False) -> None:
    """List every released version."""
    from slmgate.report.listings import show_catalog

    emit(slmgate.data_list(config=config), json, show_catalog)


@data.command()
def show(
    dataset: Annotated[str, Argument(metavar="DATA", help="NAME, NAME@VERSION or a file.")],
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Show the size of each slice, and mark the slices that are too small for a verdict."""
    from slmgate.report.listings import show_summary

    emit(slmgate.data_show(dataset, config=config), json, show_summary)


@data.command()
def diff(
    before: Annotated[
        str,
        Argument(metavar="DATA", help="A dataset version. If given alone, it is compared with the previous version."),
    ],
    after: Annotated[str | None, Argument(metavar="[DATA]", help="A later version, or a file.")] = None,
    show_heldout: ShowHeldout = False,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Show the examples that were added, removed or changed."""
    from slmgate.report.listings import show_diff

    emit(
        slmgate.data_diff(before, after, show_heldout=show_heldout, config=config),
        json,
        show_diff,
    )


@data.command()
def verify(
    datasets: Annotated[list[str] | None, Argument(metavar="[NAME]...", help="[default: all]")] = None,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Check released files against their hashes. Exits 2 if one was edited."""
    from slmgate.report.listings import show_verification

    verification = slmgate.data_verify(*datasets or (), config=config)
    emit(verification, json, show_verification)
    raise typer.Exit(0 if verification.ok else 2)


@data.command()
@grouped
def relabel(file: File, name: Name, source: Source, json: Json = False) -> None:
    """Publish corrected labels, from rows of id and expected. The next run rescores its stored outputs."""
    from slmgate.report.listings import show_published

    emit(slmgate.data_relabel(file, name=name, **source.options), json, show_published)


@data.command()
@grouped
def incident(
    file: Annotated[Path, Argument(metavar="FILE", help="Failing inputs with their labels, or a gate's --json.")],
    name: Name,
    source: Source,
    task: Annotated[str | None, Option(metavar="NAME", help="Take the regressed examples of this task only.")] = None,
    json: Json = False,
) -> None:
    """Add examples to the permanent incident slice, which every gate checks."""
    from slmgate.report.listings import show_published

    emit(slmgate.data_incident(file, name=name, task=task, **source.options), json, show_published)


@data.command()
@grouped
def sample(
    log: Annotated[Path, Argument(metavar="LOG", help="Production traffic, in any format that `add` reads.")],
    output: Annotated[
        Path, Option("--output", "-o", metavar="FILE", help="The sheet to write: .csv, .jsonl or .parquet.")
    ],
    source: Source,
    per_slice: Annotated[int, Option(min=1, help="How many inputs to sample per slice.")] = 50,
    seed: Seed = 0,
    exclude: Annotated[
        list[str] | None, Option(metavar="DATA", help="Skip inputs that are in this dataset. Can be repeated.")
    ] = None,
    json: Json = False,
) -> None:
    """Sample distinct inputs from a traffic log, and write a sheet to label."""
    from slmgate.report.listings import show_sheet

    sheet = slmgate.data_sample(
        log, output=output, per_slice=per_slice, seed=seed, exclude=exclude or (), **source.options
    )
    emit(sheet, json, show_sheet)


@data.command()
def fetch(
    public_set: Annotated[str, Argument(metavar="gsm8k|mmlu")],
    n: Annotated[int, Option("--n", min=1, help="How many examples to draw.")] = 500,
    seed: Seed = 0,
    copy: Annotated[Path | None, Option("--from", help="Read this local file or folder instead of the Hub.")] = None,
    name: Annotated[str | None, Option("--name", metavar="NAME", help="[default: the set's own]")] = None,
    revision: Annotated[str | None, Option(metavar="COMMIT", help="The revision on the Hub.")] = None,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Publish a seeded sample of a public test set, with a task that is ready to run."""
    from slmgate.report.listings import show_published

    published = slmgate.data_fetch(public_set, n=n, seed=seed, copy=copy, name=name, revision=revision, config=config)
    emit(published, json, show_published)


@commands.command()
def overlap(
    training: Annotated[
        list[Path], Argument(metavar="TRAIN...", help="Text, tables or JSON Lines, or folders of them.")
    ],
    against: Annotated[
        list[str] | None, Option(metavar="DATA", help="A dataset, task or file. Can be repeated. [default: all]")
    ] = None,
    ngram: Annotated[int, Option(min=2, help="How many consecutive words count as a match.")] = 13,
    clean: Annotated[
        Path | None, Option(metavar="FILE", help="Write a copy of the training file without the matching rows.")
    ] = None,
    show_heldout: ShowHeldout = False,
    cluster: Annotated[str | None, Option(metavar="ADDRESS", help="Search on this Dask scheduler's workers.")] = None,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Look for evaluation examples in training data. Exits 1 if any is found."""
    from slmgate.report.listings import show_overlap

    report = slmgate.overlap(
        *training,
        against=against or (),
        ngram=ngram,
        clean=clean,
        show_heldout=show_heldout,
        cluster=cluster,
        config=config,
    )
    emit(report, json, show_overlap)
    raise typer.Exit(1 if report.flagged else 0)
