"""Rewrite every generated table in the README and the docs: ``python -m benchmarks.publish``.

Figures come from benchmarks/records, and the reference of settings from the schemas.
"""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from attacks import ATTACKS, Attack
from benchmarks import tables
from flwr_sepal.lab import check
from flwr_sepal.lab.registry import NameTable
from flwr_sepal.lab.settings import Settings
from flwr_sepal.lab.sweeps.cache import RunStore
from flwr_sepal.lab.sweeps.plan import REFERENCE, UNDEFENDED, Column, Sweep
from flwr_sepal.lab.sweeps.results import Results, column, markdown_table, mean_and_spread
from flwr_sepal.options import Options, kebab
from flwr_sepal.store.folder import Row
from strategies import DEFENSES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_BLOCK = re.compile(r"(<!-- table: ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def stored(name: str, changes: Mapping[str, Any] = {}) -> Results:
    sweep, store = Sweep.load(name, changes), RunStore(ROOT / "benchmarks" / "records" / "runs")
    settings = [check(cell.values, with_data=False) for cell in sweep.cells()]
    found = [store.find(each.on_nodes(each.nodes)) for each in settings]
    return Results(sweep, list(zip(sweep.cells(), found, strict=True)))


def _figures(runs: dict[int, Row], *names: Column) -> str:
    return " / ".join(mean_and_spread(column(runs, name)) for name in names) if runs else "not run"


def arena(*defenses: str) -> str:
    """One row for each defense. The headline version, for some defenses, has MA and ASR only."""
    scenarios = stored("arena").scenarios
    shown: list[Column] = ["MA", "ASR"] if defenses else ["MA", "ASR", "honest rejected"]
    rows = [
        [
            defense,
            *(_figures(runs[defense], *shown) for runs in scenarios.values()),
            _figures(scenarios["poison"][defense], "server seconds"),
        ]
        for defense in defenses or scenarios["poison"]
    ]
    return markdown_table(["defense", *scenarios, "server seconds"], rows)


def against_reference(name: str, *shown: str) -> str:
    """The default defense beside the reference. Gaps are by seed, and the worst one is given."""
    default, rows = Settings().defense, []
    for scenario, runs in stored(name).scenarios.items():
        pairs = [
            (run, runs[REFERENCE][s]) for s, run in runs[default].items() if s in runs[REFERENCE]
        ]
        gaps = [
            f"{max(sign * (run[key] - floor[key]) for run, floor in pairs):.1f}"
            if pairs
            else "not run"
            for key, sign in (("attack_success_rate", 1), ("main_accuracy", -1))
        ]
        figures = (_figures(runs[each], "MA", "ASR") for each in (*shown, REFERENCE, default))
        rejected = _figures(runs[default], "honest rejected")
        rows.append([scenario, *figures, *gaps, rejected, str(len(pairs))])
    measures = ["ASR over the floor", "MA lost", "honest rejected", "seeds"]
    return markdown_table(["scenario", *shown, REFERENCE, default, *measures], rows)


def rivals(*defenses: str) -> str:
    """Other defenses on the gauntlet's own seed."""
    results = stored("gauntlet", {"defense": list(defenses)})
    rows = [
        [scenario, *(_figures(runs[each], "MA", "ASR") for each in (UNDEFENDED, *defenses))]
        for scenario, runs in results.scenarios.items()
    ]
    return "\n".join(
        [markdown_table(["scenario", UNDEFENDED, *defenses], rows), *results.warnings()]
    )


def runtime() -> str:
    """The runs of the SuDA paper's attack that went through Flower's own runtime."""
    rows = [
        [defense, f"{summary['round_seconds'] * summary['settings']['rounds'] / 60:.1f}"]
        for defense, runs in stored("arena").scenarios["replacement"].items()
        for summary in runs.values()
        if summary["grid"] != "LocalGrid"
    ]
    return markdown_table(["defense", "minutes"], rows)


def _option_rows(options: type[Options], skipped: type[Options] = Options) -> list[str]:
    rows = []
    for name, field in options.model_fields.items():
        if name not in skipped.model_fields and field.default_factory is None:
            meaning = " ".join((field.description or "").split())
            rows.append(f"| `{kebab(name)}` | `{json.dumps(field.default)}` | {meaning} |\n")
    return rows


def _options_table(rows: list[str], *first: str) -> str:
    return markdown_table([*first, "key", "default", "meaning"], []) + "".join(rows)


def _named_options(table: NameTable[Any], skipped: type[Options]) -> str:
    rows = []
    for name in table:
        entry = table.lookup(name)
        rows += [f"| `{name}` {row}" for row in _option_rows(entry, skipped)]
    return _options_table(rows, table.kind)


TABLES: dict[str, Callable[[], str]] = {
    "headline": lambda: arena(UNDEFENDED, "suda", "flsad", "suda+flsad", "sepal", REFERENCE),
    "arena": arena,
    "runtime": runtime,
    "gauntlet": lambda: against_reference("gauntlet-seeds"),
    "rivals": lambda: rivals("flsad"),
    "other-data": lambda: against_reference("other-data", UNDEFENDED),
    "sepal-ablation": lambda: stored("sepal-ablation").table(),
    "no-attack": lambda: stored("no-attack").table(),
    "baselines-clean": lambda: stored("baselines-clean").table(),
    "flsad-ablation": lambda: stored("flsad-ablation-small").table(),
    "plain-app": tables.plain_app,
    "scan-outside": lambda: tables.repairs("outside"),
    "scan-backdoored": lambda: tables.repairs("backdoored", "run"),
    "scan-clean": tables.false_alarms,
    "speed": tables.speed,
    "speed-baselines": lambda: tables.seconds("baselines", "defense"),
    "speed-waits": lambda: tables.seconds("waits", "wait"),
    "settings": lambda: _options_table(_option_rows(Settings)),
    "defense-options": lambda: _named_options(DEFENSES, Options),
    "shared-attack-options": lambda: _options_table(_option_rows(Attack)),
    "attack-options": lambda: _named_options(ATTACKS, Attack),
}


def render(page: Path) -> str:
    return _BLOCK.sub(
        lambda block: block[1] + TABLES[block[2]]() + block[3], page.read_text("utf-8")
    )


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(render(path), "utf-8")
