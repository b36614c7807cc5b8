"""Reads YAML without implicit type conversions, and records the line of each key."""

import re
from pathlib import Path
from typing import Any

import yaml

from slmgate.errors import ConfigError
from slmgate.files.text import read_text
from slmgate.limits import MAX_CONFIG_VALUES, MAX_NESTING
from slmgate.settings import Place

_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}


def read_yaml(path: Path) -> tuple[Any, Place]:
    reader = _Reader(path)
    try:
        root = yaml.compose(read_text(path), Loader=yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(f"{path}, line {line}: not valid YAML: {error.problem}.") from None
    except RecursionError:
        raise ConfigError(f"{path}: the values are nested too deeply.") from None
    except yaml.YAMLError as error:
        raise ConfigError(f"{path}: not valid YAML: {error}") from None
    return reader.value(root, reader.top) if root else None, reader.top


def _scalar(node: yaml.ScalarNode) -> Any:
    """A number only if it prints back unchanged.

    `no`, `1.10` and `007` stay text until a setting needs another type.
    """
    text: str = node.value
    if node.style:
        return text
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if re.fullmatch(r"0|-?[1-9]\d{0,17}", text):
        return int(text)
    if re.fullmatch(r"-?\d+\.\d+", text) and repr(float(text)) == text:
        return float(text)
    return text


class _Reader:
    def __init__(self, path: Path) -> None:
        self.lines: dict[tuple[str, ...], int] = {}
        self.top = Place(path, (), self.lines)
        self.values = 0

    def value(self, node: yaml.Node, place: Place) -> Any:
        self.values += 1
        if self.values > MAX_CONFIG_VALUES or len(place.keys) > MAX_NESTING:
            raise ConfigError(f"{self.top}: more than {MAX_CONFIG_VALUES} values or {MAX_NESTING} levels of nesting.")
        self.lines.setdefault(place.keys, node.start_mark.line + 1)
        if isinstance(node, yaml.ScalarNode):
            return _scalar(node)
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item, place / index) for index, item in enumerate(node.value)]
        return self.mapping(node, place)

    def mapping(self, node: yaml.Node, place: Place) -> dict[str, Any]:
        own: dict[str, Any] = {}
        for key, item in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise ConfigError(f"{place}: a value that starts with {{{{ needs quotes.")
            self.lines[(place / key.value).keys] = key.start_mark.line + 1
            if key.value in own:
                raise ConfigError(f"{place / key.value}: the key is repeated.")
            own[key.value] = self.value(item, place / key.value)
        merged = own.pop("<<", [])
        for inherited in merged if isinstance(merged, list) else [merged]:
            if not isinstance(inherited, dict):
                raise ConfigError(f"{place / '<<'}: only mappings can be merged.")
            own = inherited | own
        return own
