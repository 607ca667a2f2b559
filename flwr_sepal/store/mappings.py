"""Read the YAML of settings files, whether a person or a run wrote them."""

from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import yaml

from flwr_sepal.errors import SetupError
from flwr_sepal.options import kebab
from flwr_sepal.store.files import FORMAT_KEY, FORMAT_VERSION, check_format

LARGEST_FILE = 1 << 20


class _Loader(yaml.SafeLoader):
    """Refuses a key given twice, and reads numbers as people mean them: 010 is ten."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            name = kebab(str(key.value))
            if name in seen:
                raise yaml.MarkedYAMLError(None, None, f"{name} is given twice", key.start_mark)
            seen.add(name)
        return super().construct_mapping(node, deep)


def _decimal(_: yaml.SafeLoader, node: yaml.ScalarNode) -> int | str:
    try:
        return int(node.value)
    except ValueError:
        return str(node.value)


_Loader.add_constructor("tag:yaml.org,2002:int", _decimal)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def parse_yaml(text: str | bytes, source: str = "the value") -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "; it holds a no-break space" if "\\xa0" in repr(text) else ""
        raise SetupError(f"{source} is not valid YAML{line}: {error.problem}{hint}") from None
    except yaml.YAMLError as error:
        raise SetupError(f"{source} is not text in UTF-8; save it as such") from error


def hyphenate(value: Any) -> Any:
    """Spell the keys of nested mappings with hyphens."""
    if not isinstance(value, Mapping):
        return value
    return {kebab(str(key)): hyphenate(inner) for key, inner in value.items()}


def read_mapping(path: Path) -> dict[str, Any]:
    """Read an experiment or sweep file."""
    try:
        if path.stat().st_size > LARGEST_FILE:
            raise SetupError(f"{path} is over the limit of 1 MiB for a settings file")
        content = parse_yaml(path.read_bytes(), str(path))
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from error
    if not isinstance(content, dict):
        raise SetupError(f"{path} must hold lines of the form 'key: value'")
    values: dict[str, Any] = hyphenate(content)
    check_format(values.pop(FORMAT_KEY, FORMAT_VERSION), path)
    return values
