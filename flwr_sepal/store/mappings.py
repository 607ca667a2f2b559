"""Read the YAML of settings files, whether a person or a run wrote them."""

from collections.abc import Hashable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from flwr_sepal.errors import SetupError
from flwr_sepal.options import kebab
from flwr_sepal.store.files import FORMAT_KEY, check_format

LARGEST_FILE = 1 << 20
MOST_VALUES, DEEPEST = 50_000, 32


class _LimitError(Exception):
    pass


class _Loader(yaml.SafeLoader):
    """Refuses a key given twice, and reads numbers as people mean them: 010 is ten.

    The limits count an alias as all that it stands for, since every later step will see it so.
    """

    _values = _characters = _depth = 0

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        alias = self.check_event(yaml.AliasEvent)
        self._count(1, 0, self._depth)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if node and (alias or isinstance(node, yaml.ScalarNode)):
            self._count_content(node, self._depth)
        return node

    def _count_content(self, node: yaml.Node, depth: int) -> None:
        if isinstance(node, yaml.ScalarNode):
            self._count(0, len(node.value), depth)
            return
        if node.end_mark is None:  # it is still being read
            raise _LimitError("has an alias that refers to itself")
        for child in chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value:
            self._count(1, 0, depth + 1)
            self._count_content(child, depth + 1)

    def _count(self, values: int, characters: int, depth: int) -> None:
        self._values += values
        self._characters += characters
        if depth > DEEPEST:
            raise _LimitError(f"is nested deeper than the limit of {DEEPEST} levels")
        if self._values > MOST_VALUES or self._characters > LARGEST_FILE:
            raise _LimitError(
                f"is over the limit of {MOST_VALUES:,} values or 1 MiB, counting its aliases"
            )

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
    except _LimitError as error:
        raise SetupError(f"{source} {error}") from None
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "; it holds a no-break space" if "\\xa0" in repr(text) else ""
        raise SetupError(f"{source} is not valid YAML{line}: {error.problem}{hint}") from None
    except yaml.YAMLError as error:
        raise SetupError(f"{source} is not text in UTF-8; save it as such") from error
    except (ValueError, TypeError, LookupError, OverflowError) as error:  # as from `!!bool 7`
        raise SetupError(f"{source} has a value that does not fit its YAML type") from error


def hyphenate(value: Any) -> Any:
    """Spell the keys of nested mappings with hyphens. What an option holds stays as it is."""
    if not isinstance(value, Mapping):
        return value
    spelt = {}
    for key, inner in value.items():
        if (name := kebab(str(key))).endswith("-options") and isinstance(inner, Mapping):
            spelt[name] = {kebab(str(option)): held for option, held in inner.items()}
        else:
            spelt[name] = hyphenate(inner)
    return spelt


def read_mapping(path: Path, *, hyphens: bool = True) -> dict[str, Any]:
    """Read an experiment or sweep file. Without `hyphens`, keys stay as they were written."""
    try:
        with path.open("rb") as file:
            text = file.read(LARGEST_FILE + 1)  # a pipe has no size to ask for
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from error
    if len(text) > LARGEST_FILE:
        raise SetupError(f"{path} is over the limit of 1 MiB for a settings file")
    content = parse_yaml(text, str(path))
    if not isinstance(content, dict):
        raise SetupError(f"{path} must hold lines of the form 'key: value'")
    values: dict[str, Any] = hyphenate(content) if hyphens else content
    if FORMAT_KEY in values:
        check_format(values.pop(FORMAT_KEY), path)
        if values.get("defense") == "sepal" and isinstance(values.get("defense-options"), dict):
            values["defense-options"].pop("vaccinate", None)  # release 0.1 stored it with each run
    return values
