"""Name code by what it says, so that a stored result can be tied to the code that made it."""

import ast
import hashlib
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name, spec_from_file_location
from itertools import takewhile
from pathlib import Path
from typing import TypeGuard

_NO_BEARING = ("flwr_sepal", "flwr_sepal.lab", "flwr_sepal.report", "flwr_sepal.report.*")
"""The tables of public names, and the pages, decide no result."""


def code_key(*roots: str | Path, ignore: Collection[str] = ()) -> str:
    """Return 64 bits of a digest of some modules, and of all their own code that they import.

    A root is a module's name or its file. Own code is Sepal, the roots' packages, and whatever lies
    beside them outside a folder of installed packages. Comments, docstrings, formatting and the
    files' places do not count, nor do imported modules that match a pattern in `ignore`. Nothing is
    run, so only `import` statements are followed, wherever in a file they stand. A JSON file with a
    module's name counts as a part of it.
    """
    specs = list(map(_root_spec, roots))
    beside = [root.resolve().parent for root in roots if isinstance(root, Path)]
    search = _Search(specs, beside, (*_NO_BEARING, *ignore))
    for spec in specs:
        search.count(spec)
        search.follow(spec.parent or "")
    return hashlib.sha256("".join(sorted(search.digests)).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class _Source:
    """`uses` are the dotted names that a module imports. `lends` are those that it names for type
    checkers alone, which is how a package declares the names that it loads on first use."""

    digest: str
    uses: frozenset[str]
    lends: dict[str, str]


class _Search:
    def __init__(
        self, roots: Collection[ModuleSpec], beside: list[Path], ignore: Collection[str]
    ) -> None:
        self.ignore, self.digests, self._followed = ignore, set[str](), {""}
        self._packages = {"flwr_sepal", *(root.name.partition(".")[0] for root in roots)}
        folders = dict.fromkeys([*map(_top_folder, roots), *beside])
        self._folders = [str(each) for each in folders if not any(each.glob("*.dist-info"))]

    def count(self, spec: ModuleSpec) -> None:
        source = _source(spec)
        self.digests.add(Path(str(spec.origin)).name + source.digest)
        if (fitted := Path(str(spec.origin)).with_suffix(".json")).is_file():
            self.digests.add(hashlib.sha256(b"".join(fitted.read_bytes().split())).hexdigest())
        for each in source.uses:
            self.follow(each)

    def follow(self, dotted: str) -> None:
        """Count the modules along a name such as `package.module.Class`."""
        if dotted in self._followed:
            return
        self._followed.add(dotted)
        parent, _, last = dotted.rpartition(".")
        self.follow(parent)
        if _has_file(spec := self._spec(dotted)):
            if not any(fnmatchcase(dotted, pattern) for pattern in self.ignore):
                self.count(spec)
        elif parent and _has_file(lender := self._spec(parent)):
            self.follow(_source(lender).lends.get(last, ""))

    def _spec(self, name: str) -> ModuleSpec | None:
        if parent := name.rpartition(".")[0]:
            return _inside(self._spec(parent), name)
        beside = None if name == "flwr_sepal" else PathFinder.find_spec(name, self._folders)
        return beside or (_installed(name) if name in self._packages else None)


def _root_spec(root: str | Path) -> ModuleSpec:
    if isinstance(root, Path):
        file = root.resolve()
        packages = takewhile(lambda folder: (folder / "__init__.py").exists(), file.parents)
        parts = [file.stem, *(folder.name for folder in packages)]
        spec = spec_from_file_location(".".join(reversed(parts)).removesuffix(".__init__"), file)
    else:
        spec = _installed(root)
    if not _has_file(spec):
        raise ModuleNotFoundError(f"there is no module {root}")
    return spec


def _installed(name: str) -> ModuleSpec | None:
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    parent = name.rpartition(".")[0]
    return _inside(_installed(parent), name) if parent else find_spec(name)


def _inside(package: ModuleSpec | None, name: str) -> ModuleSpec | None:
    """Find a package's module, without importing the package."""
    last = name.rpartition(".")[2]
    places = list(package.submodule_search_locations or ()) if package else []
    if _has_file(found := PathFinder.find_spec(last, places)):
        return spec_from_file_location(name, found.origin)
    folders = [str(Path(place, last)) for place in places if Path(place, last).is_dir()]
    (namespace := ModuleSpec(name, None)).submodule_search_locations = folders
    return namespace if folders else None


def _has_file(spec: ModuleSpec | None) -> TypeGuard[ModuleSpec]:
    return spec is not None and spec.has_location


def _top_folder(spec: ModuleSpec) -> Path:
    """Return the folder from which a module's top-level package is imported."""
    file = Path(str(spec.origin))
    return file.parents[min(_depth(spec.parent), len(file.parents) - 1)]


def _source(spec: ModuleSpec) -> _Source:
    file = Path(str(spec.origin))
    return _read(file.read_bytes(), file.suffix, spec.parent)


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
