"""Turn a sweep's summaries into tables and worst-case scores."""

import csv
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from flwr_sepal.lab.sweeps.plan import REFERENCE, UNDEFENDED, Cell, Column, Sweep
from flwr_sepal.store.files import FORMAT_KEY, FORMAT_VERSION
from flwr_sepal.store.folder import Row

FIELDS: dict[Column, str] = {
    "MA": "main_accuracy",
    "ASR": "attack_success_rate",
    "ACC": "total_accuracy",
    "attackers rejected": "attackers_rejected",
    "honest rejected": "honest_rejected",
    "server seconds": "defense_seconds",
    "client seconds": "client_seconds",
    "seconds a round": "round_seconds",
}
WORKING_ATTACK = 50
"""A scenario counts only if its ASR under FedAvg is at least this."""

Labels = tuple[str, ...]


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        plain = (re.sub(r"([\\`*_|<>\[\]&])", r"\\\1", " ".join(cell.split())) for cell in cells)
        return f"| {' | '.join(plain)} |\n"

    return line(header) + "|---" * len(header) + "|\n" + "".join(map(line, rows))


def mean_and_spread(values: Sequence[float]) -> str:
    """Format the mean, with the sample standard deviation if there are several values."""
    if not values:
        return "not run"
    spread = f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else ""
    return f"{statistics.fmean(values):.1f}{spread}"


def _as_text(label: str) -> str:
    """Keep a spreadsheet from reading a label as a formula."""
    formula = re.match(r"\s*[=+@-]", label) and not re.fullmatch(r"-[\d.]+", label)
    return f"'{label}" if formula else label


@dataclass(frozen=True)
class Gap:
    """How far a defense fell short of the reference run in one scenario, averaged over seeds."""

    scenario: str
    over_floor: float
    accuracy_lost: float


@dataclass(frozen=True)
class Results:
    """Each cell of a sweep with its summary, or None if it has not finished."""

    sweep: Sweep
    runs: list[tuple[Cell, Row | None]]

    @property
    def missing(self) -> int:
        return sum(summary is None for _, summary in self.runs)

    @cached_property
    def axes(self) -> list[str]:
        return list(self.runs[0][0].labels)

    @cached_property
    def points(self) -> dict[Labels, dict[int, Row]]:
        """The finished summaries of each point of the grid, by seed."""
        points: dict[Labels, dict[int, Row]] = {}
        for cell, summary in self.runs:
            seeds = points.setdefault(tuple(cell.labels.values()), {})
            if summary is not None:
                seeds[cell.seed] = summary
        return points

    @cached_property
    def scenarios(self) -> dict[str, dict[str, dict[int, Row]]]:
        """The same, by scenario (every axis but the defense) and then by defense."""
        at, grouped = self.axes.index("defense"), defaultdict(dict)  # type: ignore[var-annotated]
        for labels, seeds in self.points.items():
            grouped[", ".join(labels[:at] + labels[at + 1 :]) or "all"][labels[at]] = seeds
        return dict(grouped)

    def table(self) -> str:
        columns = self.sweep.columns
        rows = (
            [*labels, *(mean_and_spread(column(seeds, c)) for c in columns), str(len(seeds))]
            for labels, seeds in self.points.items()
        )
        return markdown_table([*self.axes, *columns, "runs"], rows)

    def weak_scenarios(self) -> dict[str, float]:
        """Return the scenarios whose attack fails undefended, with their ASR under FedAvg."""
        weak = {}
        for scenario, defenses in self.scenarios.items() if self.sweep.scored else ():
            runs = defenses[UNDEFENDED]
            if any(summary["settings"]["attackers"] for summary in runs.values()):
                weak[scenario] = statistics.fmean(column(runs, "ASR"))
        return {scenario: success for scenario, success in weak.items() if success < WORKING_ATTACK}

    def warnings(self) -> list[str]:
        return [
            f"Warning: {scenario} reaches ASR {success:.1f} undefended, under {WORKING_ATTACK}, "
            "so it is left out of the scores. Strengthen the attack."
            for scenario, success in self.weak_scenarios().items()
        ]

    def gaps(self, defense: str) -> list[Gap]:
        """Compare a defense with the reference run of the same scenario and seed."""
        gaps, weak = [], self.weak_scenarios()
        for scenario, defenses in self.scenarios.items():
            runs, references = defenses[defense], defenses[REFERENCE]
            if (seeds := runs.keys() & references.keys()) and scenario not in weak:
                success, accuracy = (
                    statistics.fmean(runs[s][FIELDS[c]] - references[s][FIELDS[c]] for s in seeds)
                    for c in ("ASR", "MA")
                )
                gaps.append(Gap(scenario, success, -accuracy))
        return gaps

    def scores(self) -> str:
        rows = []
        for defense in next(iter(self.scenarios.values())):
            if defense != REFERENCE and (gaps := self.gaps(defense)):
                success = max(gaps, key=lambda gap: gap.over_floor)
                accuracy = max(gaps, key=lambda gap: gap.accuracy_lost)
                rows.append(
                    [
                        defense,
                        f"{success.over_floor:.1f} ({success.scenario})",
                        f"{accuracy.accuracy_lost:.1f} ({accuracy.scenario})",
                        f"{len(gaps)} of {len(self.scenarios)}",
                    ]
                )
        header = ["defense", "worst ASR over the floor", "worst MA lost", "scenarios"]
        return markdown_table(header, rows)

    def markdown(self) -> str:
        sweep = self.sweep
        parts = [f"# {sweep.name}, version {sweep.version}", sweep.description.strip()]
        parts += [self.scores(), *self.warnings()] if sweep.scored else []
        parts += [self.table(), "Mean ± sample standard deviation over seeds."]
        return "\n\n".join(part.strip() for part in parts if part) + "\n"

    def write(self, folder: Path) -> list[Path]:
        """Write NAME.md and NAME.csv. The CSV has every measure, whatever the sweep's columns."""
        folder.mkdir(parents=True, exist_ok=True)
        paths = [folder / f"{self.sweep.name}.{suffix}" for suffix in ("md", "csv")]
        paths[0].write_text(self.markdown(), "utf-8")
        with paths[1].open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file)
            measures = [f"{field}_{kind}" for field in FIELDS.values() for kind in ("mean", "sd")]
            writer.writerow([*map(_as_text, self.axes), "runs", *measures, FORMAT_KEY])
            for labels, seeds in self.points.items():
                numbers = [
                    round(statistic(values), 4) if len(values) >= least else ""
                    for values in (column(seeds, name) for name in FIELDS)
                    for statistic, least in ((statistics.fmean, 1), (statistics.stdev, 2))
                ]
                writer.writerow([*map(_as_text, labels), len(seeds), *numbers, FORMAT_VERSION])
        return paths


def column(runs: dict[int, Row], name: Column) -> list[float]:
    return [summary[FIELDS[name]] for summary in runs.values()]
