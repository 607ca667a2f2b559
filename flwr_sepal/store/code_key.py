"""Name code by what it says, so that a stored result can be tied to the code that made it."""

import ast
import hashlib
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path

_NO_BEARING = ("flwr_sepal", "flwr_sepal.report", "flwr_sepal.report.*")
"""The table of public names, and the pages, decide no result."""


def code_key(*modules: str, ignore: Collection[str] = ()) -> str:
    """Return 64 bits of a digest of the named modules and of all their own code that they import.

    Own code is Sepal, the packages of those modules, and whatever lies beside them outside a folder
    of installed packages. Comments, docstrings, formatting and the files' places do not count, nor
    do modules that match a pattern in `ignore`. Nothing is imported, so only `import` statements
    are followed, wherever in a file they stand.
    """
    search = _Search(modules, (*_NO_BEARING, *ignore))
    for module in modules:
        search.follow(module)
    return hashlib.sha256("".join(sorted(set(search.digests.values()))).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class _Source:
    """`uses` are the dotted names that a module imports. `lends` are those that it names for type
    checkers alone, which is how a package declares the names that it loads on first use."""

    digest: str
    uses: frozenset[str]
    lends: dict[str, str]


class _Search:
    def __init__(self, roots: Collection[str], ignore: Collection[str]) -> None:
        if missing := [name for name in roots if not _spec(name)]:
            raise ModuleNotFoundError(f"there is no module {missing[0]}", name=missing[0])
        self.ignore, self.digests = ignore, dict[str, str]()
        self.packages = {"flwr_sepal", *(name.partition(".")[0] for name in roots)}
        folders = {_folder(name.partition(".")[0]) for name in roots}
        self.folders = {each for each in folders if each and not any(each.glob("*.dist-info"))}
        self._followed: set[str] = set()

    def follow(self, dotted: str) -> None:
        """Count each module along a name such as `package.module.Class`."""
        if dotted in self._followed:
            return
        self._followed.add(dotted)
        parts = dotted.split(".")
        if parts[0] not in self.packages and _folder(parts[0]) not in self.folders:
            return
        for length in range(1, len(parts) + 1):
            if not (spec := _spec(name := ".".join(parts[:length]))):
                return
            if not (spec.origin and spec.has_location):  # a folder without __init__.py
                continue
            file = Path(spec.origin)
            source = _read(file.read_bytes(), file.suffix, spec.parent)
            uses = [source.lends[part] for part in parts[length:][:1] if part in source.lends]
            if name not in self.digests and not any(fnmatchcase(name, p) for p in self.ignore):
                self.digests[name] = file.name + source.digest
                uses += source.uses
            for each in uses:
                self.follow(each)


def _spec(name: str) -> ModuleSpec | None:
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    if not (parent := name.rpartition(".")[0]):
        return find_spec(name)
    places = getattr(_spec(parent), "submodule_search_locations", None)
    return PathFinder.find_spec(name, list(places)) if places else None


def _folder(top_level: str) -> Path | None:
    """Return the folder in which a top-level module or package lies."""
    spec = _spec(top_level)
    places = spec and (spec.submodule_search_locations or [spec.origin] * spec.has_location)
    return Path(str(next(iter(places)))).resolve().parent if places else None


@lru_cache(maxsize=1024)
def _read(content: bytes, suffix: str, package: str | None) -> _Source:
    try:
        tree = ast.parse(content) if suffix == ".py" else None
    except SyntaxError:  # it may never be imported
        tree = None
    if tree is None:
        return _Source(hashlib.sha256(content).hexdigest(), frozenset(), {})
    for_checkers = [node for node in tree.body if _is_for_checkers(node)]
    tree.body = [node for node in tree.body if node not in for_checkers]
    bound = list(_imports(tree, package))
    modules = dict(bound)
    attributes = {
        f"{modules[node.value.id]}.{node.attr}"
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute)
        and isinstance(node.value, ast.Name)
        and node.value.id in modules
    }
    return _Source(
        hashlib.sha256(_spell(tree).encode()).hexdigest(),
        frozenset({dotted for _, dotted in bound} | attributes),
        dict(pair for block in for_checkers for pair in _imports(block, package)),
    )


def _is_for_checkers(node: ast.stmt) -> bool:
    return (
        isinstance(node, ast.If)
        and not node.orelse
        and ast.unparse(node.test) in ("TYPE_CHECKING", "typing.TYPE_CHECKING")
    )


def _imports(tree: ast.AST, package: str | None) -> Iterator[tuple[str, str]]:
    """Yield each imported name, with the dotted name that it stands for."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.asname or alias.name, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= _depth(package):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from ((a.asname or a.name, f"{module}.{a.name}") for a in node.names)


def _depth(package: str | None) -> int:
    return package.count(".") + 1 if package else 0


def _spell(node: object) -> str:
    """Write a syntax tree without its docstrings and empty fields. Unlike `ast.dump`, this stays
    the same when a new Python adds a field."""
    if isinstance(node, list):
        return "".join(f"{_spell(each)}," for each in node if not _is_prose(each))
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.AST):
        fields = (f"{name}={_spell(value)};" for name, value in ast.iter_fields(node) if value)
        return f"{type(node).__name__}({''.join(f for f in fields if not f.endswith('=;'))})"
    return ascii(node)


def _is_prose(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
