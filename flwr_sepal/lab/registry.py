"""Tables of names: the attacks, triggers and defenses that settings can choose."""

import inspect
import pkgutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import entry_points
from importlib.util import resolve_name
from pathlib import Path
from typing import Any, NamedTuple, Self

from flwr_sepal.adversary.attack import Attack
from flwr_sepal.adversary.trigger import Trigger
from flwr_sepal.defense import Defense
from flwr_sepal.errors import SetupError, suggest
from flwr_sepal.factories import Factory
from flwr_sepal.options import Options, kebab


class Entry(NamedTuple):
    """A ``module:Class`` and its paper. `summary` replaces the first lines of its docstring."""

    target: str
    paper: str = ""
    summary: str = ""


class NameTable[Kind]:
    """Maps names to subclasses of `base`. A module is imported only when its name is chosen.

    Besides its own entries, whose modules may be relative to `package`, a table accepts the names
    in the entry point group ``flwr_sepal.<kind>s``, ``module:Class`` and ``FILE.py:Class``.
    `defaults` replace those of every class that has such an option.
    """

    def __init__(
        self,
        base: type[Kind],
        package: str,
        entries: Mapping[str, Entry | str],
        defaults: Mapping[str, Any] = {},
    ) -> None:
        self.base, self.kind, self.package = base, base.__name__.lower(), package
        self.entries = {k: Entry(v) if isinstance(v, str) else v for k, v in entries.items()}
        self.defaults = defaults

    def __iter__(self) -> Iterator[str]:
        """Iterate over the built-in names."""
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    @cached_property
    def registered(self) -> dict[str, set[str]]:
        """Each name that installed packages register, with the classes that they mean by it."""
        found: dict[str, set[str]] = {}
        for point in entry_points(group=f"flwr_sepal.{self.kind}s"):
            found.setdefault(point.name, set()).add(point.value)
        return found

    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.entries, *sorted(self.registered)]))

    def lookup(self, name: str) -> type[Kind]:
        if factory := self.outside(name):
            found = factory.load()
        else:
            found = pkgutil.resolve_name(resolve_name(self.entries[name].target, self.package))
        if not (isinstance(found, type) and issubclass(found, self.base)):
            raise SetupError(
                f"{self.kind}={name!r} is no subclass of flwr_sepal.{self.base.__name__}"
            )
        return found

    def build[Configurable: Options](
        self: NameTable[Configurable], name: str, options: Mapping[str, Any]
    ) -> Configurable:
        """Make an attack or a defense with validated options."""
        found = self.lookup(name)
        known = set(map(kebab, found.model_fields))
        values = {key: value for key, value in self.defaults.items() if key in known}
        values |= {kebab(str(key)): value for key, value in options.items()}
        return found.parse(values, prefix=f"{self.kind}-options.")

    def describe(self, name: str) -> tuple[str, str]:
        """Return one line on what a name stands for, and its paper."""
        found, entry = self.lookup(name), self.entries.get(name, Entry(""))
        text = entry.summary or inspect.cleandoc(found.__doc__ or "")
        return " ".join(text.partition("\n\n")[0].split()), entry.paper

    def outside(self, name: str) -> Factory | None:
        """Return where a name's code is, unless it is built in."""
        if ":" in name:
            return Factory.parse(name, Path.cwd(), self.kind)
        targets = sorted(self.registered.get(name, ()))
        if len(targets) + (name in self.entries) > 1:
            meanings = ["a built-in one"] * (name in self.entries) + targets
            raise SetupError(
                f"{self.kind}={name!r} means both {' and '.join(meanings)}; "
                "give the module:Class instead, or uninstall the package that took the name"
            )
        if targets:
            module, _, attribute = targets[0].partition(":")
            return Factory(None, module.strip(), attribute.strip(), self.kind)
        if name not in self.entries:
            remedy = "write FILE.py:Class" if name.endswith(".py") else suggest(name, self.names())
            raise SetupError(f"{self.kind}={name!r} is unknown; {remedy}")
        return None


@dataclass(frozen=True)
class Catalog:
    """The three tables. An app that Flower ships brings its own, so that edits to it count."""

    attacks: NameTable[Attack]
    triggers: NameTable[Trigger]
    defenses: NameTable[Defense]

    @classmethod
    def installed(cls) -> Self:
        tables = ("attacks:ATTACKS", "attacks:TRIGGERS", "strategies:DEFENSES")
        return cls(*(pkgutil.resolve_name(f"flwr_sepal.{table}") for table in tables))
