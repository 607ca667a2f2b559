"""Turn the summaries of a grid of runs into tables and worst-case scores."""

import csv
import re
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from flwr_sepal.report.measures import MEANS_ARE, MEASURES, WORKING_ATTACK, Column, column
from flwr_sepal.report.table import Table, markdown_paragraph
from flwr_sepal.store.files import FORMAT_KEY, FORMAT_VERSION
from flwr_sepal.store.folder import Row

REFERENCE, UNDEFENDED = "oracle", "fedavg"

Labels = tuple[str, ...]
Seeds = dict[int, Row]
"""Finished runs' summaries, by seed."""


@dataclass(frozen=True)
class Outcome:
    """A run's label on each axis of the grid, its seed, and its summary once it has finished."""

    labels: Mapping[str, str]
    seed: int
    summary: Row | None
    page: Path | None = None


@dataclass(frozen=True)
class Gap:
    """How far a run fell short of the reference run of the same scenario and seed."""

    scenario: str
    seed: int
    over_floor: float
    accuracy_lost: float


@dataclass(frozen=True)
class Results:
    name: str
    runs: Sequence[Outcome]
    version: int = 1
    description: str = ""
    columns: Sequence[Column] = ("MA", "ASR", "ACC")
    scored: bool = False

    @property
    def missing(self) -> int:
        return sum(run.summary is None for run in self.runs)

    @cached_property
    def axes(self) -> list[str]:
        return list(self.runs[0].labels)

    @cached_property
    def points(self) -> dict[Labels, Seeds]:
        """The finished summaries of each point of the grid."""
        points: dict[Labels, Seeds] = {}
        for run in self.runs:
            seeds = points.setdefault(tuple(run.labels.values()), {})
            if run.summary is not None:
                seeds[run.seed] = run.summary
        return points

    @cached_property
    def scenarios(self) -> dict[str, dict[str, Seeds]]:
        """The same, by scenario (every axis but the defense) and then by defense."""
        at, grouped = self.axes.index("defense"), defaultdict[str, dict[str, Seeds]](dict)
        for labels, seeds in self.points.items():
            grouped[", ".join(labels[:at] + labels[at + 1 :]) or "all"][labels[at]] = seeds
        return dict(grouped)

    def table(self) -> Table:
        rows = [
            [*labels, *(MEASURES[c].spell(column(seeds, c)) for c in self.columns), str(len(seeds))]
            for labels, seeds in self.points.items()
        ]
        header = [*self.axes, *(f"{c}{MEASURES[c].unit}" for c in self.columns), "runs"]
        caption = f"Mean ± sample standard deviation over seeds, and the worst run. {MEANS_ARE}"
        return Table(caption, header, rows, len(self.axes))

    @cached_property
    def weak_scenarios(self) -> dict[str, float]:
        """The scenarios whose attack fails undefended, with their ASR under FedAvg."""
        weak = {}
        for scenario, defenses in self.scenarios.items() if self.scored else ():
            runs = defenses[UNDEFENDED]
            if any(summary["settings"]["attackers"] for summary in runs.values()):
                weak[scenario] = statistics.fmean(column(runs, "ASR"))
        return {scenario: success for scenario, success in weak.items() if success < WORKING_ATTACK}

    def warnings(self) -> list[str]:
        return [
            f"Warning: {scenario} reaches ASR {success:.1f} undefended, under {WORKING_ATTACK}, "
            "so it is left out of the scores. Strengthen the attack."
            for scenario, success in self.weak_scenarios.items()
        ]

    def gaps(self, defense: str) -> list[Gap]:
        return [
            Gap(
                scenario,
                seed,
                run["attack_success_rate"] - reference["attack_success_rate"],
                reference["main_accuracy"] - run["main_accuracy"],
            )
            for scenario, defenses in self.scenarios.items()
            for seed, run in defenses[defense].items()
            if (reference := defenses[REFERENCE].get(seed)) and scenario not in self.weak_scenarios
        ]

    def scores(self) -> Table:
        several, rows = len({run.seed for run in self.runs}) > 1, []

        def worst(gaps: Sequence[Gap], measure: str) -> str:
            gap = max(gaps, key=lambda each: getattr(each, measure))
            return f"{getattr(gap, measure):.1f} ({gap.scenario}{f', seed {gap.seed}' * several})"

        for defense in next(iter(self.scenarios.values())):
            if defense != REFERENCE and (gaps := self.gaps(defense)):
                covered = f"{len({gap.scenario for gap in gaps})} of {len(self.scenarios)}"
                rows.append(
                    [defense, worst(gaps, "over_floor"), worst(gaps, "accuracy_lost"), covered]
                )
        return Table(
            f"Each defense's worst run, in percentage points from {REFERENCE} on the same "
            "scenario and seed.",
            ["defense", "worst ASR over the floor", "worst MA lost", "scenarios"],
            rows,
        )

    def tables(self) -> dict[str, Table]:
        return ({"scores": self.scores()} if self.scored else {}) | {"results": self.table()}

    def markdown(self) -> str:
        prose = self.description, *self.warnings()
        parts = [f"# {markdown_paragraph(self.name)}, version {self.version}"]
        parts += map(markdown_paragraph, prose)
        for table in self.tables().values():
            parts += [table.markdown(), table.caption]
        return "\n\n".join(part.strip() for part in parts if part) + "\n"

    def write(self, folder: Path) -> list[Path]:
        """Write NAME.md and NAME.csv. The CSV has every measure, whatever the columns."""
        folder.mkdir(parents=True, exist_ok=True)
        paths = [folder / f"{self.name}.{suffix}" for suffix in ("md", "csv")]
        paths[0].write_text(self.markdown(), "utf-8")
        with paths[1].open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file)
            kinds = "mean", "sd", "worst"
            header = [f"{measure.field}_{kind}" for measure in MEASURES.values() for kind in kinds]
            writer.writerow([*map(_as_text, self.axes), "runs", *header, FORMAT_KEY])
            for labels, seeds in self.points.items():
                numbers = [
                    round(statistic(values), 4) if len(values) >= least else ""
                    for name, measure in MEASURES.items()
                    for values in [column(seeds, name)]
                    for statistic, least in (
                        (statistics.fmean, 1),
                        (statistics.stdev, 2),
                        (measure.worst, 1),
                    )
                ]
                writer.writerow([*map(_as_text, labels), len(seeds), *numbers, FORMAT_VERSION])
        return paths


def _as_text(label: str) -> str:
    """Keep a spreadsheet from reading a label as a formula."""
    formula = re.match(r"\s*[=+@-]", label) and not re.fullmatch(r"-[\d.]+", label)
    return f"'{label}" if formula else label
