"""Checkpoints and installations for tests of what is pinned."""

import json

from slmgate.backends.checkpoint import locate
from slmgate.settings import Place


def variant(source, folder, file="config.json", changes=None):
    """Links `source` into `folder`, with `changes` to the keys of one of its JSON files."""
    folder.mkdir(parents=True, exist_ok=True)
    for path in locate(str(source), Place()).iterdir():
        (folder / path.name).symlink_to(path.resolve())
    if changes:
        values = json.loads((folder / file).read_text()) if (folder / file).exists() else {}
        (folder / file).unlink(missing_ok=True)
        (folder / file).write_text(json.dumps(values | changes))
    return folder


def unloadable(folder, weights=b"weights", **config):
    """Enough of a checkpoint to be pinned."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.safetensors").write_bytes(weights)
    (folder / "config.json").write_text(json.dumps({"max_position_embeddings": 2048, **config}))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": "{{ messages[-1].content }}"}))
    return folder


def seemingly_installed(folder, versions):
    """A folder for Python's path, with the metadata of packages and none of their code."""
    for package, version in versions.items():
        info = folder / f"{package.replace('-', '_')}-{version}.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Name: {package}\nVersion: {version}\n")
    return str(folder)
