"""The key of some code changes with what that code does, and with nothing else."""

import shutil
import sys

import pytest

from flwr_sepal.store.code_key import code_key

FILES = {
    "keyed.py": (
        "import json\nimport beside\nfrom lazy import Used\n"
        "def rule(x):\n    from pack.inner import late\n    return x + 1, 'a'\n"
    ),
    "beside.py": "import keyed\nimport lazy\nsize = lazy.Named\n",
    "apart.py": "",
    "pack/inner/__init__.py": "",
    "pack/inner/late.py": "from ..sibling import *\n",
    "pack/sibling.py": "",
    "pack/other.py": "",
    "lazy/__init__.py": (
        "from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n"
        "    from .used import Used\n    from .named import Named\n    from .unused import Unused\n"
    ),
    "lazy/used.py": "",
    "lazy/named.py": "",
    "lazy/unused.py": "",
}
UNREACHED = {"apart.py", "pack/other.py", "lazy/unused.py"}


@pytest.fixture
def code(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (path := tmp_path / "code" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    monkeypatch.syspath_prepend(tmp_path / "code")
    return tmp_path / "code"


def counted(code, **options):
    """Return the files in which one more statement changes the key."""
    before, found = code_key("keyed", **options), set()
    for name, text in FILES.items():
        (code / name).write_text(text + "more = 1\n")
        found |= {name} if code_key("keyed", **options) != before else set()
        (code / name).write_text(text)
    return found


def test_exactly_the_imported_files_count_and_none_is_run(code):
    assert counted(code) == FILES.keys() - UNREACHED
    assert not {"keyed", "beside", "pack", "lazy"} & sys.modules.keys()


def test_ignored_modules_do_not_count_nor_what_only_they_import(code):
    left_out = {"pack/inner/late.py", "pack/sibling.py", "lazy/__init__.py"}
    assert counted(code, ignore=["pack.inner.*", "lazy"]) == FILES.keys() - UNREACHED - left_out


def test_other_installed_packages_do_not_count(code):
    (code / "other-1.0.dist-info").mkdir()
    assert counted(code) == {"keyed.py"}


@pytest.mark.parametrize(
    ("old", "new", "same"),
    [
        ("import json\n", '"""What it is."""\n\n\nimport json  # why\n', True),
        ("rule(x):\n", 'rule(\n    x,\n):\n    """How."""\n', True),
        ("x + 1, 'a'", '((x+1), u"a")', True),
        ("\n", "\r\n", True),
        ("x + 1", "x - 1", False),
        ("x + 1", "x + 1.0", False),
        ("x + 1", "x + True", False),
        ("x + 1", "x + 0", False),
        ("'a'", "'b'", False),
        ("rule(x)", "rule(x=None)", False),
        ("rule(x)", "rule(x: int)", False),
        ("rule(x)", "rule(x", False),
    ],
)
def test_only_the_meaning_of_a_file_counts(code, old, new, same):
    before = code_key("keyed")
    (code / "keyed.py").write_bytes(FILES["keyed.py"].replace(old, new).encode())
    assert (code_key("keyed") == before) == same


def test_the_key_is_the_same_in_any_folder_and_on_any_python(code, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(shutil.move(code, tmp_path / "moved"))
    assert code_key("keyed") == "7789fc3bffdb06a2"


def test_a_file_gives_the_key_of_its_module_without_being_on_the_path(code, monkeypatch):
    keys = [code_key("keyed"), code_key("lazy"), code_key("lazy.used")]
    monkeypatch.undo()
    assert [
        code_key(code / f"{name}.py") for name in ("keyed", "lazy/__init__", "lazy/used")
    ] == keys


def test_a_missing_module_is_an_error():
    with pytest.raises(ModuleNotFoundError, match=r"flwr_sepal\.absent"):
        code_key("flwr_sepal.absent")
