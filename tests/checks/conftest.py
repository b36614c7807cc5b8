from pathlib import Path

import pytest
from filelock import FileLock
from support import exports as tiny_exports
from support import targets

from slmgate.files.digests import file_sha256


@pytest.fixture(scope="session")
def exports(pytestconfig):
    """Tiny fine-tunes with their exports, built once and kept in pytest's cache. Tests do not change them."""
    folder = pytestconfig.cache.mkdir(f"exports-{file_sha256(Path(tiny_exports.__file__))[:8]}")
    with FileLock(folder / "lock"):
        if not (folder / "done").exists():
            tiny_exports.write_families(folder)
            (folder / "done").touch()
    return folder


@pytest.fixture
def board(tmp_path_factory, monkeypatch):
    with targets.board(tmp_path_factory.mktemp("board"), monkeypatch) as device:
        yield device


@pytest.fixture
def phone(tmp_path_factory, monkeypatch):
    return targets.phone(tmp_path_factory.mktemp("phone"), monkeypatch)
