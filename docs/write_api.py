"""Write docs/api.md from the docstrings of the public names: ``python docs/write_api.py``."""

import ast
import inspect
import re
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from itertools import pairwise
from pathlib import Path

from flwr_sepal.options import Options

PAGE = Path(__file__).with_name("api.md")
MODULES = ("flwr_sepal", "flwr_sepal.defense", "flwr_sepal.toolkit")
_HEAD = """# API reference

`python docs/write_api.py` writes this page from the docstrings. For examples, see
[the library](library.md), [scanning](scanning.md) and [plug-ins](plug-ins.md). The fields of a
defense or an attack are its keyword arguments."""
_WIDEST = 96

Definition = tuple[ast.stmt, str]
"""A statement that defines a name, and its docstring."""


@cache
def _statements(module: str) -> list[ast.stmt]:
    return ast.parse(inspect.getsource(import_module(module))).body


def _definitions(body: list[ast.stmt]) -> dict[str, Definition]:
    found: dict[str, Definition] = {}
    for node, following in pairwise([*body, ast.Pass()]):
        match node, following:
            case ast.ClassDef() | ast.FunctionDef(), _:
                found[node.name] = node, ast.get_docstring(node) or ""
            case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)), _:
                found[name] = node, ast.get_docstring(ast.Module([following], [])) or ""
    return {name: each for name, each in found.items() if name == "__init__" or name[0] != "_"}


def _homes(module: str) -> dict[str, str]:
    """Return the module that defines each public name of a module."""
    homes = dict.fromkeys(own := _definitions(_statements(module)), module)
    for node in ast.walk(ast.Module(_statements(module), [])):
        if isinstance(node, ast.ImportFrom):
            homes |= {alias.name: node.module or "" for alias in node.names}
    names = getattr(import_module(module), "__all__", own)
    return {name: homes[name] for name in sorted(names, key=str.lower)}


def _signature(node: ast.stmt, name: str, widest: float = _WIDEST) -> str:
    if not isinstance(node, ast.FunctionDef):
        return ast.unparse(node)
    arguments = re.sub(r"^(self|cls)(, |$)", "", ast.unparse(node.args))
    result = f" -> {ast.unparse(node.returns)}" if node.returns and node.name != "__init__" else ""
    if any(ast.unparse(each).endswith("property") for each in node.decorator_list):
        return name + result.replace(" ->", ":")
    if len(name + arguments + result) > widest:
        arguments = re.sub(r"(^|, )(?=\*|\w+: )", ",\n    ", arguments)[1:] + ",\n"
    return f"{name}({arguments}){result}"


def _markdown(docstring: str) -> str:
    """Turn the sections of NumPy's layout into lists."""
    text, *sections = re.split(r"^(\w[\w ]*)\n-{3,}\n", docstring.replace("``", "`"), flags=re.M)
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        items = re.sub(r"^(\S.*?) : (.*)", r"- `\1` (\2)", body, flags=re.M)
        items = re.sub(r"^(- .*)\n    ", r"\1: ", items, flags=re.M)
        text += f"{title}:\n\n{items}"
    return text


def _members(kind: type, public: set[str]) -> dict[str, Definition]:
    """Include those of internal bases. An override without a docstring tells nothing new."""
    members: dict[str, Definition] = {}
    for owner in kind.__mro__:
        foreign = owner is Options or not owner.__module__.startswith("flwr_sepal")
        if foreign or (owner is not kind and owner.__name__ in public):
            break
        node = _definitions(_statements(owner.__module__))[owner.__name__][0]
        assert isinstance(node, ast.ClassDef)
        for name, (member, text) in _definitions(node.body).items():
            inherited = any(name in vars(base) for base in kind.__mro__ if base is not owner)
            if text or not inherited or (name == "__init__" and owner is kind):
                members.setdefault(name, (member, text))
    return members


def _entry(name: str, home: str, public: set[str]) -> Iterator[str]:
    node, text = _definitions(_statements(home))[name]
    yield f"### {name}"
    if not isinstance(node, ast.ClassDef):
        yield from (f"```python\n{_signature(node, name)}\n```", _markdown(text))
        return
    members = _members(kind := getattr(import_module(home), name), public)
    if constructor := members.pop("__init__", None):
        yield f"```python\n{_signature(constructor[0], name)}\n```"
    yield _markdown(text)
    if base := next((each.__name__ for each in kind.__mro__[1:] if each.__name__ in public), None):
        yield f"It extends [{base}](#{base.lower()})."
    if members := {k: each for k, each in members.items() if each[1] or f"\n{k} : " not in text}:
        rows = (
            (f"`{_signature(member, key, float('inf'))}`", " ".join(_markdown(meaning).split()))
            for key, (member, meaning) in members.items()
        )
        lines = (" | ".join(cell.replace("|", r"\|") for cell in row) for row in rows)
        yield "\n".join(["| member | meaning |", "|---|---|", *(f"| {line} |" for line in lines)])


def render() -> str:
    homes = {module: _homes(module) for module in MODULES}
    public, shown, parts = {name for each in homes.values() for name in each}, set[str](), [_HEAD]
    for module, names in homes.items():
        new = [name for name in names if name not in shown]
        shown.update(new)
        parts += [f"## {module}", import_module(module).__doc__ or ""]
        parts.append(", ".join(f"[{name}](#{name.lower()})" for name in names))
        parts += [part for name in new for part in _entry(name, names[name], public)]
    return "\n\n".join(part.strip() for part in parts if part) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")
