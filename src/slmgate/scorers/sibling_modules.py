"""Lets a user's file import the modules beside it, without one folder's `helpers` standing in for another's."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType


class SiblingModules:
    """The modules that code has imported from one folder. Python knows of them only while that code runs."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        self._modules: dict[str, ModuleType] = {}
        self._added = [str(self._folder)]  # The user's code may add to the search path too.

    @contextmanager
    def importable(self) -> Iterator[None]:
        """Installed packages come before the folder, and the working directory after it."""
        search_path, working = sys.path, ("", str(Path.cwd()))
        sys.path = sorted([*search_path, *self._added], key=working.__contains__)
        sys.modules.update(self._modules)
        count = len(sys.modules)
        try:
            yield
        finally:
            for name in list(sys.modules)[count:] if len(sys.modules) > count else ():
                if self._holds(name):
                    self._modules[name] = sys.modules[name]
            for name in self._modules:
                sys.modules.pop(name, None)
            self._added = [entry for entry in sys.path if entry not in search_path]
            sys.path = search_path

    def _holds(self, name: str) -> bool:
        """Whether the module, or the package that it is part of, lies in the folder itself."""
        spec = getattr(sys.modules.get(name.partition(".")[0]), "__spec__", None)
        places = (spec.submodule_search_locations or [spec.origin]) if spec else []
        return any(place and Path(place).absolute().parent == self._folder for place in places)
