"""What every page is given, and what it answers with."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar
from urllib.parse import urlencode

from slmgate.config.loading import load_config
from slmgate.config.spec import Config
from slmgate.errors import UsageError
from slmgate.store.store import Store
from slmgate.viewer.catalog import Memory, RunCatalog

T = TypeVar("T")


@dataclass
class Site:
    """What `slmgate view` was started with, and what it keeps between pages. `by` is the reviewer's name."""

    config: Path | None = None
    show_heldout: bool = False
    sheets: Sequence[Path] = ()
    by: str = ""
    memory: Memory = field(default_factory=Memory)
    queues: dict[str, Any] = field(default_factory=dict)


class Visit:
    """One request. `fields` are those of its address or, for a POST, of its form."""

    def __init__(self, site: Site, fields: Iterable[tuple[str, str]]) -> None:
        self.site, self.cleanup = site, ExitStack()
        # A browser sends each line break of a form as CR LF.
        self.fields = [(name, value.replace("\r\n", "\n")) for name, value in fields]

    def __getitem__(self, name: str) -> str:
        """The field's last value, or "" without one."""
        return dict(self.fields).get(name, "")

    def every(self, name: str) -> list[str]:
        return [value for key, value in self.fields if key == name]

    def link(self, to: str, /, **changes: object) -> str:
        """The address `to` with this visit's fields, some of them changed. A list starts again at its first page."""
        kept = {name: self.every(name) for name, _ in self.fields if name not in ("page", "said")}
        return address(to, **kept | changes)

    @cached_property
    def config(self) -> Config:
        return load_config(self.site.config)

    @property
    def has_store(self) -> bool:
        """Opening a store would make one, and looking at a page changes nothing."""
        return (self.config.store_folder / "store.sqlite").exists()

    @cached_property
    def catalog(self) -> RunCatalog:
        if not self.has_store:
            raise UsageError("This project has no runs yet. `slmgate run MODEL` makes the first.")
        return RunCatalog(self.cleanup.enter_context(Store(self.config.store_folder)), self.site.memory)


class Page(NamedTuple):
    template: str
    values: dict[str, Any]


class Redirect(NamedTuple):
    """The answer to a form, so that a reload does not send it again."""

    to: str


Handler = Callable[[Visit], Page | Redirect]


class Paged(Generic[T]):
    """The part of a list that the visit's `page` field asks for."""

    def __init__(self, items: Sequence[T], visit: Visit, size: int) -> None:
        self.total, self.pages = len(items), max(1, -(-len(items) // size))
        asked = visit["page"][:9]
        self.number = min(max(int(asked), 1), self.pages) if asked.isdecimal() else 1
        self.items = items[(self.number - 1) * size : self.number * size]


def address(to: str, /, **fields: object) -> str:
    """All pages are in one folder, whose name is the token, so every address is relative."""
    query = urlencode({name: value for name, value in fields.items() if value not in (None, "", [], [""])}, doseq=True)
    return f"./{to}?{query}" if query else f"./{to}"
