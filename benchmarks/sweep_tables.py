"""The docs' tables of sweeps, from their records."""

from collections.abc import Sequence
from functools import cache

from benchmarks.record import Records
from benchmarks.store import marked_table
from flwr_sepal.lab.settings import Settings
from flwr_sepal.report.measures import MEASURES, Column, column, mean_and_spread
from flwr_sepal.report.results import REFERENCE, UNDEFENDED, Results, Seeds


@cache
def _stored(name: str, *defenses: str) -> Results:
    return Records(name).results({"defense": list(defenses)} if defenses else {})


def _row(cells: Sequence[str], *shown: Seeds) -> tuple[Sequence[str], bool]:
    return cells, all(summary["current"] for seeds in shown for summary in seeds.values())


def _figures(runs: Seeds, *names: Column) -> str:
    return " / ".join(mean_and_spread(column(runs, name)) for name in names) if runs else "not run"


def whole(name: str) -> str:
    """The table that `sepal sweep` writes."""
    table, points = _stored(name).table(), _stored(name).points.values()
    return marked_table(table.header, list(map(_row, table.rows, points, strict=True)))


def arena() -> str:
    """One row for each defense."""
    scenarios = _stored("arena").scenarios
    shown: list[Column] = ["MA", "ASR", "honest rejected"]
    rows = []
    for defense in scenarios["poison"]:
        own = [runs[defense] for runs in scenarios.values()]
        seconds = _figures(scenarios["poison"][defense], "server seconds")
        rows.append(_row([defense, *(_figures(runs, *shown) for runs in own), seconds], *own))
    return marked_table(["defense", *scenarios, "server seconds"], rows)


def against_reference(name: str, *shown: str) -> str:
    """The default defense beside the reference. Gaps are by seed, and the worst one is given."""
    default, rows = Settings().defense, []
    for scenario, runs in _stored(name).scenarios.items():
        gaps = [gap for gap in _stored(name).gaps(default) if gap.scenario == scenario]
        worst = [
            f"{max(values):.1f}" if values else "not run"
            for values in ([gap.over_floor for gap in gaps], [gap.accuracy_lost for gap in gaps])
        ]
        own = [runs[each] for each in (*shown, REFERENCE, default)]
        figures = (_figures(each, "MA", "ASR") for each in own)
        rejected = _figures(runs[default], "honest rejected")
        rows.append(_row([scenario, *figures, *worst, rejected, str(len(gaps))], *own))
    measures = ["ASR over the floor", "MA lost", "honest rejected", "seeds"]
    return marked_table(["scenario", *shown, REFERENCE, default, *measures], rows)


def rivals(*defenses: str) -> str:
    """Other defenses on the gauntlet's own seed."""
    results, rows = _stored("gauntlet", *defenses), []
    for scenario, runs in results.scenarios.items():
        own = [runs[each] for each in (UNDEFENDED, *defenses)]
        rows.append(_row([scenario, *(_figures(each, "MA", "ASR") for each in own)], *own))
    return "\n".join([marked_table(["scenario", UNDEFENDED, *defenses], rows), *results.warnings()])


def runtime() -> str:
    """The runs of the SuDA paper's attack that went through Flower's own runtime."""
    rows = [
        _row([defense, f"{run['round_seconds'] * run['settings']['rounds'] / 60:.1f}"], runs)
        for defense, runs in _stored("arena").scenarios["replacement"].items()
        for run in runs.values()
        if run["grid"] != "LocalGrid"
    ]
    return marked_table(["defense", "minutes"], rows)


def flsad_seeds() -> str:
    """FLSAD beside the reference runs of the same seeds."""
    rows, spell = [], MEASURES["ASR"].spell
    for scenario, defenses in _stored("flsad-seeds").scenarios.items():
        runs, reference = defenses["flsad"], defenses[REFERENCE]
        lost = [reference[seed]["main_accuracy"] - runs[seed]["main_accuracy"] for seed in runs]
        cells = [_figures(runs, "MA"), spell(column(runs, "ASR")), _figures(reference, "ASR")]
        worst = f"{max(lost):.1f}" if lost else "not run"
        rows.append(_row([scenario, *cells, worst, str(len(runs))], runs, reference))
    return marked_table(["scenario", "MA", "ASR", "floor", "most MA lost", "seeds"], rows)
