"""Read a sweep file into its grid of experiments."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import Field, NonNegativeInt, PositiveInt, PrivateAttr

from flwr_sepal.errors import SetupError, suggest
from flwr_sepal.lab.config_files import anchor_paths, merge, nest
from flwr_sepal.lab.settings import Settings
from flwr_sepal.options import Options, kebab
from flwr_sepal.report.measures import Column
from flwr_sepal.report.results import REFERENCE, UNDEFENDED, Outcome, Results
from flwr_sepal.store.mappings import hyphenate, parse_yaml, read_mapping

SHIPPED = Path(__file__).with_name("shipped")
MOST_RUNS = 5000
_SEED_KEYS = {"seed", "seeds"}

Points = dict[str, dict[str, Any]]
Axes = dict[str, Points]


def _shipped(name: str) -> Path:
    names = sorted(file.stem for file in SHIPPED.glob("*.yaml"))
    if name not in names:
        raise SetupError(f"{name!r} is no shipped sweep; {suggest(name, names)}")
    return SHIPPED / f"{name}.yaml"


def _read(path: Path) -> dict[str, Any]:
    """Labels are names rather than keys of settings, so they keep their spelling."""
    values = read_mapping(path)
    if isinstance(grid := parse_yaml(path.read_bytes()).get("grid"), dict):
        for axis, points in grid.items():
            if isinstance(points, dict):
                labelled = {str(label): hyphenate(each) for label, each in points.items()}
                values["grid"][kebab(str(axis))] = labelled
    return values


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


@dataclass(frozen=True)
class Cell:
    """One run: its label on each axis of the grid, its seed, and its settings."""

    labels: dict[str, str]
    seed: int
    values: dict[str, Any]

    def __str__(self) -> str:
        return " ".join(f"{k}={v}" for k, v in (self.labels | {"seed": self.seed}).items())


class Sweep(Options):
    """A grid of settings, run on several seeds."""

    name: str = Field(pattern=r"^\w[\w.+-]*$")
    """Names the tables."""
    version: PositiveInt = 1
    """Raised whenever the grid changes, so that scores are compared only within one version."""
    description: str = ""
    """A sentence to put above the table."""
    needs_gpu: bool = False
    """Marks a sweep that is too slow for a CPU."""
    settings: dict[str, Any] = {}
    """What all runs share."""
    grid: dict[str, list[Any] | Points] = {}
    """Each axis is a setting with a list of values, or a name with labelled groups of settings."""
    seeds: list[NonNegativeInt] = Field([0], min_length=1)
    """Each point of the grid runs once for each."""
    columns: list[Column] = Field(["MA", "ASR", "ACC"], min_length=1)
    """What the table shows."""
    scored: bool = False
    """Also run `oracle` and `fedavg`, and score each defense by its worst case."""
    extends: str = ""
    """A shipped sweep to start from. A list on one of its axes picks among that axis's labels."""

    _axes: Axes = PrivateAttr()
    _overrides: dict[str, Any] = PrivateAttr(default_factory=dict)

    @classmethod
    def load(cls, source: str, changes: Mapping[str, Any] = {}) -> Self:
        """Read a file or a shipped sweep, and apply the command line's changes.

        A change to an axis, or one that is a list, picks the points of that axis. Any other change
        applies to every run.
        """
        path = Path(source) if Path(source).suffix or Path(source).is_file() else _shipped(source)
        values, axes = {"name": "-".join(path.stem.split())} | _read(path), {}
        if isinstance(shared := values.get("settings"), dict):
            values["settings"] = anchor_paths(shared, path.parent)
        if values.get("extends"):
            parent = cls.load(str(_shipped(str(values["extends"]))))
            values, axes = merge(parent.model_dump(exclude={"grid"}), values), parent._axes
        for key in changes.keys() & _SEED_KEYS:
            values["seeds"] = _listed(changes[key])
        sweep = cls.parse(values)
        sweep._axes = axes
        for axis, points in sweep.grid.items():
            sweep._set_axis(axis, points, path.parent)
        for key, change in changes.items():
            if key in _SEED_KEYS:
                continue
            if key in axes or isinstance(change, list):
                sweep._set_axis(key, _listed(change), Path.cwd())
            else:
                sweep._overrides |= anchor_paths({key: change}, Path.cwd())
        return sweep

    def _set_axis(self, axis: str, points: Points | list[Any], folder: Path) -> None:
        if isinstance(points, list):
            known = {kebab(label): each for label, each in self._axes.get(axis, {}).items()}
            if known and axis.partition(".")[0] not in map(kebab, Settings.model_fields):
                for label in points:
                    if kebab(str(label)) not in known:
                        remedy = suggest(str(label), self._axes[axis])
                        raise SetupError(f"the axis {axis} has no point {label!r}; {remedy}")
            points = {str(v): known.get(kebab(str(v)), nest(axis, v)) for v in points}
        self._axes[axis] = {label: anchor_paths(each, folder) for label, each in points.items()}

    def cells(self) -> list[Cell]:
        axes = dict(self._axes)
        if "seed" in axes or "seed" in self.settings:
            raise SetupError("a sweep takes its seeds from the top-level list 'seeds'")
        if self.scored:
            if "defense" not in axes:
                raise SetupError("a scored sweep needs 'defense' as an axis of its grid")
            added = {name: {"defense": name} for name in (REFERENCE, UNDEFENDED)}
            axes["defense"] = added | axes["defense"] | added
        seeds = list(dict.fromkeys(self.seeds))
        count = len(seeds) * math.prod(map(len, axes.values()))
        if not 0 < count <= MOST_RUNS:
            raise SetupError(f"the sweep has {count} runs; it must have 1 to {MOST_RUNS}")
        cells = []
        for point in itertools.product(*axes.values()):
            labels, values = dict(zip(axes, point, strict=True)), self.settings
            for axis, label in labels.items():
                values = merge(values, axes[axis][label])
            values = merge(values, self._overrides)
            if values.get("folder"):
                raise SetupError("a sweep's runs must not share a memory; leave out 'folder'")
            if self.scored and labels["defense"] in (REFERENCE, UNDEFENDED):
                values.pop("defense-options", None)
            cells += [Cell(labels, seed, values | {"seed": seed}) for seed in seeds]
        return cells

    def results(self, runs: Sequence[Outcome]) -> Results:
        return Results(self.name, runs, self.version, self.description, self.columns, self.scored)
