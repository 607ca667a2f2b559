"""Imports point one way, and the app uses the library as any user would."""

import ast
import runpy
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

import flwr_sepal
from flwr_sepal import lab, toolkit

ROOT = Path(__file__).parents[1]
LIBRARY = ROOT / "flwr_sepal"
APP = ["attacks", "strategies", "client_app", "server_app"]
ROOMS = [
    *("lazy", "errors", "options", "factories", "nn", "models", "data", "store"),
    *("triggers", "repair", "defense", "inspection", "methods", "adversary", "toolkit"),
    *("report", "flower", "__init__", "lab", "cli"),
]
"""Lowest first. Each may import only from itself and those before it."""


def imports_of(file):
    """Yield each import's module and name, those inside functions included."""
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (("." * node.level + (node.module or ""), each.name) for each in node.names)
        elif isinstance(node, ast.Import):
            yield from ((each.name, None) for each in node.names)


def misplaced_imports(library):
    for file in sorted(library.rglob("*.py")):
        path = file.relative_to(library.parent)
        room = path.parts[1].removesuffix(".py")
        for module, name in imports_of(file):
            target = f"{resolve_name(module, '.'.join(path.parent.parts))}.{name}"
            package, other, *_ = target.split(".")
            if package == "flwr_sepal":
                wrong = ROOMS.index(other if other in ROOMS else "__init__") > ROOMS.index(room)
            else:
                wrong = package in APP or (package == "flwr" and room != "flower")
            if wrong:
                yield f"{path.as_posix()} imports {module}"


def test_every_room_has_its_place():
    files = (file.relative_to(LIBRARY) for file in LIBRARY.rglob("*.py"))
    assert {file.parts[0].removesuffix(".py") for file in files} == set(ROOMS)


def test_imports_point_down_and_one_room_imports_flower():
    assert not list(misplaced_imports(LIBRARY))


@pytest.mark.parametrize(
    ("line", "faults"),
    [
        ("from flwr_sepal.nn.images import Examples", 0),
        ("from . import records", 0),
        ("def late():\n    from flwr_sepal.lab.task import Task", 1),
        ("from ..report import pages", 1),
        ("from flwr_sepal import Defended, lab", 2),
        ("import flwr.app", 1),
        ("import strategies", 1),
    ],
)
def test_a_misplaced_import_is_seen_however_it_is_written(tmp_path, line, faults):
    (room := tmp_path / "flwr_sepal/defense").mkdir(parents=True)
    (room / "new.py").write_text(line)
    assert len(list(misplaced_imports(room.parent))) == faults


@pytest.mark.parametrize("folder", APP)
def test_the_app_uses_public_names_only(folder):
    public = {(p.__name__, name) for p in (flwr_sepal, lab, toolkit) for name in p.__all__}
    # A wheel installs these two under another name, so they reach their own files relatively.
    guarded = {"flwr_sepal"} | ({"attacks", "strategies"} if "app" not in folder else set())
    private = [
        (file.name, module, name)
        for file in (ROOT / folder).rglob("*.py")
        for module, name in imports_of(file)
        if module.partition(".")[0] in guarded and (module, name) not in public
        # Adaptive attackers run the defense's own search.
        if not (folder == "attacks" and module.startswith("flwr_sepal.triggers."))
    ]
    assert not private


@pytest.mark.parametrize("package", [flwr_sepal, lab])
def test_lazy_names_are_those_that_type_checkers_see(package):
    declared = {name: module for module, name in imports_of(Path(package.__file__))}
    declared = {n: m for n, m in declared.items() if m.startswith("flwr_sepal") and n != "exports"}
    assert sorted(declared) == package.__all__
    for name, module in declared.items():
        assert getattr(package, name) is getattr(sys.modules[module], name)


def test_the_api_reference_is_current_and_has_every_public_name():
    page = runpy.run_path(str(ROOT / "docs/write_api.py"))["render"]()
    assert (ROOT / "docs/api.md").read_text("utf-8") == page, "run: python docs/write_api.py"
    assert all(f"\n### {name}\n" in page for name in [*flwr_sepal.__all__, *toolkit.__all__])
