"""Read settings from YAML files and KEY=VALUE pairs."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from flwr_sepal.data.names import DATASETS
from flwr_sepal.errors import SetupError
from flwr_sepal.factories import Factory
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


def parse_pairs(pairs: Iterable[str]) -> dict[str, Any]:
    """Read KEY=VALUE arguments. A dotted key such as ``defense-options.steps`` nests."""
    values: dict[str, Any] = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals:
            raise SetupError(f"{pair!r} is not of the form KEY=VALUE")
        # Anything else stays text, so that a path may hold '#' or ': '; the schema converts it.
        value = parse_yaml(text, key) if text.startswith(("[", "{", '"', "'")) else text
        values = merge(values, hyphenate(nest(key.strip(), value)))
    return values


def nest(key: str, value: Any) -> dict[str, Any]:
    """Turn a dotted key and its value into nested mappings."""
    outer, dot, rest = key.partition(".")
    return {outer: nest(rest, value) if dot else value}


def merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Lay changes over settings. Choosing another defense or attack drops the old one's options."""
    merged = dict(base)
    for kind in ("defense", "attack"):
        if kind in base and changes.get(kind, base[kind]) != base[kind]:
            merged.pop(f"{kind}-options", None)
    for key, value in changes.items():
        old = merged.get(key)
        nested = isinstance(old, Mapping) and isinstance(value, Mapping)
        merged[key] = merge(old, value) if nested else value  # type: ignore[arg-type]
    return merged


def anchor_paths(values: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Make the paths among settings absolute, since the app runs in another directory."""
    anchored = dict(values)
    for key in ("dataset", "data-dir", "out"):
        if isinstance(text := values.get(key), str) and text:
            path = folder / Path(text).expanduser()
            like_path = path.exists() or path.suffix or len(Path(text).parts) > 1
            if key != "dataset" or (text not in DATASETS and like_path):
                anchored[key] = str(path.resolve())
    if isinstance(model := values.get("model"), str) and ":" in model:
        anchored["model"] = str(Factory.parse(model, folder))
    return anchored


def read_experiment(arguments: Sequence[str]) -> dict[str, Any]:
    """Read an optional file and then KEY=VALUE pairs. A file's paths start at its own folder."""
    values: dict[str, Any] = {}
    if arguments and ("=" not in arguments[0] or Path(arguments[0]).is_file()):
        path, arguments = Path(arguments[0]), arguments[1:]
        values = anchor_paths(read_mapping(path), path.parent)
    return merge(values, anchor_paths(parse_pairs(arguments), Path.cwd()))
