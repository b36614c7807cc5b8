"""The client for the harness process, which starts only when an earlier run has not cached what is needed."""

import glob
import weakref
from contextlib import suppress
from functools import cached_property
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import msgspec
from msgspec import Struct

from slmgate.backends.embedded.process import Worker
from slmgate.checks.canary.benchmarks import Benchmark, Order, Pin, files_sha256
from slmgate.errors import MissingExtraError
from slmgate.files.writing import replacing
from slmgate.progress import log
from slmgate.records import Generation, digest

# Without the second setting, `datasets` reports every load to Hugging Face, even of a local file.
_SILENT = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0", "TQDM_DISABLE": "1"}


class _Memo(Struct, frozen=True):
    """The cached pins of an order. They are valid while the files that match `patterns` have this hash."""

    patterns: list[str]
    sha256: str
    pins: list[Pin]
    format: int = 1


def _harness(order: Order) -> object:
    from slmgate.checks.canary.harness import Harness

    return Harness(order)


class HarnessClient:
    def __init__(self, order: Order, memos: Path) -> None:
        self._order, self._memos = order, memos
        self._benchmarks: dict[bool, list[Benchmark]] = {}
        try:
            self._version = version("lm-eval")
        except PackageNotFoundError:
            raise MissingExtraError.naming("The canary", "canary") from None

    def known_pins(self, chat: bool) -> list[Pin] | None:
        """The cached pins, if the harness version, the task files and the local data are unchanged."""
        with suppress(OSError, msgspec.DecodeError):
            memo = msgspec.json.decode(self._memo_path(chat).read_bytes(), type=_Memo)
            return memo.pins if memo.sha256 == self._sha256(memo.patterns) else None
        return None

    def benchmarks(self, chat: bool) -> list[Benchmark]:
        if chat not in self._benchmarks:
            self._benchmarks[chat] = self._worker.call("benchmarks", chat)
            if (patterns := self._worker.call("data_patterns")) is not None:
                memo = _Memo(patterns, self._sha256(patterns), [found.pin for found in self._benchmarks[chat]])
                with replacing(self._memo_path(chat)) as draft:
                    draft.write_bytes(msgspec.json.encode(memo))
        return self._benchmarks[chat]

    def scores(self, name: str, chat: bool, generations: list[list[Generation]]) -> list[dict[str, float]]:
        marks: list[dict[str, float]] = self._worker.call("scores", name, chat, generations)
        return marks

    def close(self) -> None:
        if worker := self.__dict__.pop("_worker", None):
            worker.close()

    @cached_property
    def _worker(self) -> Worker:
        log.info("Loading %s with lm-evaluation-harness %s.", ", ".join(self._order.names), self._version)
        worker = Worker("lm-evaluation-harness", _harness, self._order, env=_SILENT)
        weakref.finalize(self, worker.close)  # A gate may stop before it comes to the canary.
        return worker

    def _memo_path(self, chat: bool) -> Path:
        return self._memos / f"{digest([version('slmgate'), self._version, self._order, chat])[:32]}.json"

    def _sha256(self, patterns: list[str]) -> str:
        root, folder = Path(self._order.root), self._order.folder
        data = [root / found for p in patterns for found in glob.glob(p, root_dir=root, recursive=True)]  # noqa: PTH207
        return files_sha256([*data, *([Path(folder)] if folder else [])])
