"""Read settings from YAML files and KEY=VALUE pairs."""

import difflib
import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from flwr_sepal.data.names import DATASETS
from flwr_sepal.errors import SetupError
from flwr_sepal.factories import Factory
from flwr_sepal.lab.settings import Settings
from flwr_sepal.options import kebab
from flwr_sepal.store.mappings import DEEPEST, hyphenate, parse_yaml, read_mapping

PLUG_INS = ("attack", "trigger", "defense")
"""The settings that name a class, each with its own table of options."""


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


def option_as_pair(option: str, arguments: Sequence[str], near: Iterable[str]) -> str | None:
    """Rewrite an unknown option such as ``--rounds 2`` as the pair that was meant. None if it is
    like no setting, or more like one of the real options in `near`."""
    head, dot, rest = kebab(option.lstrip("-")).partition(".")
    keys = [kebab(key) for key in (*Settings.model_fields, "seeds")]
    real = [each.lstrip("-") for each in near]
    meant = difflib.get_close_matches(head, keys + real, n=1, cutoff=0.75)
    if not meant or meant[0] in real:
        return None
    words = [part for word in arguments for part in word.split("=", word.startswith("-"))]
    value = next(iter(words[words.index(option) + 1 :] if option in words else ()), "--")
    return shlex.quote(f"{meant[0]}{dot}{rest}={'VALUE' if value.startswith('--') else value}")


def nest(key: str, value: Any) -> dict[str, Any]:
    """Turn a dotted key and its value into nested mappings."""
    if key.count(".") > DEEPEST:
        raise SetupError(
            f"the key {key[:40]}... is nested deeper than the limit of {DEEPEST} levels"
        )
    outer, dot, rest = key.partition(".")
    return {outer: nest(rest, value) if dot else value}


def merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Lay changes over settings. Choosing another plug-in drops the old one's options."""
    merged = dict(base)
    for kind in PLUG_INS:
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
    for key in ("dataset", "data-dir", "initial-model", "folder", "out"):
        if isinstance(text := values.get(key), str) and text:
            path = folder / Path(text).expanduser()
            like_path = path.exists() or path.suffix or len(Path(text).parts) > 1
            if key != "dataset" or (text not in DATASETS and like_path):
                anchored[key] = str(path.resolve())
    for key in ("model", "on-alert", *PLUG_INS):
        if isinstance(text := values.get(key), str) and ":" in text:
            anchored[key] = str(Factory.parse(text, folder, key))
    return anchored


def read_experiment(arguments: Sequence[str]) -> dict[str, Any]:
    """Read an optional file and then KEY=VALUE pairs. A file's paths start at its own folder."""
    values: dict[str, Any] = {}
    if arguments and ("=" not in arguments[0] or Path(arguments[0]).is_file()):
        path, arguments = Path(arguments[0]), arguments[1:]
        if not path.exists() and path.name.replace("-", "_") in Settings.model_fields:
            raise SetupError(f"{path} is a setting; write {path}=VALUE, without spaces")
        values = anchor_paths(read_mapping(path), path.parent)
    return merge(values, anchor_paths(parse_pairs(arguments), Path.cwd()))
