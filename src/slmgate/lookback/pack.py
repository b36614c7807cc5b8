"""`pack` and `unpack`: carry runs from one store to another."""

from pathlib import Path

from slmgate.config.arguments import verb
from slmgate.config.loading import load_config
from slmgate.errors import UsageError
from slmgate.lookback.listing import listed
from slmgate.progress import log
from slmgate.results.history import RunList
from slmgate.runs import packs
from slmgate.runs.project import PACK_SUFFIX
from slmgate.store.store import Store


@verb
def pack(*runs: str, output: str | Path, config: str | Path | None = None) -> RunList:
    """Writes runs to one file, with their manifests, examples, outputs and scores.

    Args:
        runs: The runs' ids.
        output: The file, whose name ends in `.slmpack`.
        config: The config file, if it is not slmgate.yaml in this folder or above.

    Example:
        >>> run_id = slmgate.run("next").runs[0].id
        >>> len(slmgate.pack(run_id, output="next.slmpack").runs)
        1
    """
    path = Path(output)
    if not runs or path.suffix != PACK_SUFFIX:
        raise UsageError(
            f"Name at least one run, and a file that ends in {PACK_SUFFIX}. Packs are recognized by that suffix."
        )
    with Store(load_config(config).store_folder) as store:
        loaded = list({run.id: run for run in map(store.load_run, runs)}.values())
        packs.write_pack(loaded, path)
        if any(outcome.example.split == "heldout" for run in loaded for outcome in run.outcomes):
            log.warning("%s holds held-out examples. Keep it as private as the dataset.", path)
        return listed(store, loaded)


@verb
def unpack(file: str | Path, *, config: str | Path | None = None) -> RunList:
    """Merges packed runs into the store.

    Args:
        file: A file that `pack` wrote.
        config: The config file, if it is not slmgate.yaml in this folder or above.

    Example:
        >>> _ = slmgate.pack(slmgate.run("next").runs[0].id, output="next.slmpack")
        >>> [run.model for run in slmgate.unpack("next.slmpack").runs]
        ['next']
    """
    with Store(load_config(config).store_folder) as store:
        return listed(store, packs.unpack(store, Path(file)))
