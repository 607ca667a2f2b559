"""Rewrite every generated table in the README and the docs: ``python -m benchmarks.publish``.

Figures come from benchmarks/records, and the reference of settings from the schemas. Nothing is
measured: a row whose code has changed since keeps its figures and gets a mark. With
``--check`` nothing is written, and the exit status tells whether anything would be.
"""

import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import bad_replies, paper_row, sweep_tables, tables
from benchmarks.population import tables as population
from flwr_sepal import Attack
from flwr_sepal.lab.registry import Catalog, NameTable
from flwr_sepal.lab.settings import Settings
from flwr_sepal.options import Options, kebab
from flwr_sepal.report.table import markdown_table

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_BLOCK = re.compile(r"(<!-- table: ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def _option_rows(defaults: Options, skipped: type[Options] = Options) -> list[str]:
    rows = []
    for name, field in type(defaults).model_fields.items():
        if name not in skipped.model_fields and field.default_factory is None:
            default, meaning = getattr(defaults, name), " ".join((field.description or "").split())
            rows.append(f"| `{kebab(name)}` | `{json.dumps(default)}` | {meaning} |\n")
    return rows


def _options_table(rows: list[str], *first: str) -> str:
    return markdown_table([*first, "key", "default", "meaning"], []) + "".join(rows)


def _named_options(table: NameTable[Any], skipped: type[Options]) -> str:
    rows = []
    for name in table:
        rows += [f"| `{name}` {row}" for row in _option_rows(table.build(name, {}), skipped)]
    return _options_table(rows, table.kind)


TABLES: dict[str, Callable[[], str]] = {
    "population-clean": population.without_attackers,
    "population-attacked": population.under_attack,
    "population-kinds": population.by_kind,
    "thresholds": population.thresholds,
    "bad-replies": bad_replies.table,
    "arena": sweep_tables.arena,
    "runtime": sweep_tables.runtime,
    "gauntlet": lambda: sweep_tables.against_reference("gauntlet-seeds"),
    "rivals": lambda: sweep_tables.rivals("flsad"),
    "suda-seeds": lambda: sweep_tables.whole("suda-seeds"),
    "flsad-seeds": sweep_tables.flsad_seeds,
    "converged": lambda: sweep_tables.whole("converged"),
    "paper-row": paper_row.table,
    "paper-masks": paper_row.masks_table,
    "baselines-clean": lambda: sweep_tables.whole("baselines-clean"),
    "flsad-ablation": lambda: sweep_tables.whole("flsad-ablation-small"),
    "scan-outside": lambda: tables.repairs("outside"),
    "scan-backdoored": lambda: tables.repairs("backdoored", "run"),
    "scan-clean": tables.false_alarms,
    "speed": tables.speed,
    "speed-baselines": lambda: tables.seconds("baselines", "defense"),
    "speed-waits": lambda: tables.seconds("waits", "wait"),
    "settings": lambda: _options_table(_option_rows(Settings())),
    "defense-options": lambda: _named_options(Catalog.installed().defenses, Options),
    "shared-attack-options": lambda: _options_table(_option_rows(Attack())),
    "attack-options": lambda: _named_options(Catalog.installed().attacks, Attack),
}


def render(page: Path) -> str:
    return _BLOCK.sub(
        lambda block: block[1] + TABLES[block[2]]() + block[3], page.read_text("utf-8")
    )


if __name__ == "__main__":
    changed = {p: text for p in PAGES if (text := render(p)) != p.read_text("utf-8")}
    if changed and sys.argv[1:] == ["--check"]:
        names = ", ".join(page.name for page in changed)
        sys.exit(f"the tables in {names} are out of date; run: python -m benchmarks.publish")
    for path, text in changed.items():
        path.write_text(text, "utf-8")
