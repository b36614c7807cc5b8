"""`pack` and `unpack`: carry runs from one store to another."""

from pathlib import Path

from slmgate.config.loading import load_config
from slmgate.errors import UsageError
from slmgate.lookback.listing import listed
from slmgate.progress import log
from slmgate.results.history import RunList
from slmgate.runs import packs
from slmgate.runs.project import PACK_SUFFIX
from slmgate.store.store import Store


def pack(*runs: str, output: str | Path, config: str | Path | None = None) -> RunList:
    """Writes the runs, with their manifests, examples, outputs and scores, to one file."""
    path = Path(output)
    if not runs or path.suffix != PACK_SUFFIX:
        raise UsageError(f"Name at least one run, and a file that ends in {PACK_SUFFIX}: that is how a pack is known.")
    with Store(load_config(config).store_folder) as store:
        loaded = list({run.id: run for run in map(store.load_run, runs)}.values())
        packs.write_pack(loaded, path)
        if any(outcome.example.split == "heldout" for run in loaded for outcome in run.outcomes):
            log.warning("%s holds held-out examples. Keep it as private as the dataset.", path)
        return listed(store, loaded)


def unpack(file: str | Path, *, config: str | Path | None = None) -> RunList:
    """Merges a pack into the store."""
    with Store(load_config(config).store_folder) as store:
        return listed(store, packs.unpack(store, Path(file)))
