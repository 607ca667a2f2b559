"""A table of names, such as the app's defenses or attacks."""

from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Any, Generic, TypeVar

from flwr_sepal.errors import SetupError, suggest
from flwr_sepal.options import Options

Entry = TypeVar("Entry", bound=Options)


class NameTable(Generic[Entry]):
    """Maps names to ``module:Class``. A module is imported only when its name is chosen."""

    def __init__(self, kind: str, entries: Mapping[str, str]) -> None:
        self.kind, self.entries = kind, dict(entries)

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def lookup(self, name: str) -> type[Entry]:
        if name not in self:
            raise SetupError(f"{self.kind}={name!r} is unknown; {suggest(name, self)}")
        module, _, attribute = self.entries[name].partition(":")
        entry: type[Entry] = getattr(import_module(module), attribute)
        return entry

    def build(self, name: str, options: Mapping[str, Any]) -> Entry:
        return self.lookup(name).parse(options, prefix=f"{self.kind}-options.")
