"""What `sepal list` shows: every name that a setting or a sweep can take."""

import re
from collections.abc import Iterator
from typing import Any

from flwr_sepal.errors import SetupError, suggest
from flwr_sepal.lab.registry import Catalog, NameTable
from flwr_sepal.lab.sweeps.plan import SHIPPED, Sweep
from flwr_sepal.models import MODELS

Line = tuple[str, str, str]
"""A name, what it stands for, and its paper."""

_PAPERS = {"suda": "SuDA", "flsad": "FLSAD"}


def listing(kind: str | None = None) -> dict[str, list[Line]]:
    catalog = Catalog.installed()
    kinds = {
        "attacks": _classes(catalog.attacks),
        "triggers": _classes(catalog.triggers),
        "defenses": _classes(catalog.defenses),
        "models": ((name, model.summary, model.paper) for name, model in MODELS.items()),
        "sweeps": _sweeps(),
    }
    if kind is not None and kind not in kinds:
        raise SetupError(f"there is no list of {kind!r}; {suggest(kind, kinds)}")
    return {name: list(lines) for name, lines in kinds.items() if kind in (None, name)}


def _classes(table: NameTable[Any]) -> Iterator[Line]:
    for name in table.names():
        try:
            yield name, *table.describe(name)
        except SetupError as error:  # one broken package must not hide the rest
            yield name, f"Unusable: {error}", ""


def _sweeps() -> Iterator[Line]:
    names = [file.stem for file in SHIPPED.glob("*.yaml")]
    for name in sorted(names, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(3), name)):
        yield name, Sweep.load(name).description.strip(), _PAPERS.get(name.split("-")[0], "")
