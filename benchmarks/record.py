"""Bring a sweep's records up to date: ``python -m benchmarks.record SWEEP [KEY=VALUE ...]``.

benchmarks/records/SWEEP.jsonl has a line for each run: its labels, its seed and its summary. This
runs the cells that have none, or one of other code or settings. Pairs narrow the sweep.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import typer

from benchmarks.store import RECORDS
from flwr_sepal.lab.config_files import parse_pairs
from flwr_sepal.lab.provenance import Provenance
from flwr_sepal.lab.settings import Settings
from flwr_sepal.lab.sweeps.plan import Cell, Sweep
from flwr_sepal.lab.sweeps.runner import Plan
from flwr_sepal.report.results import Outcome, Results
from flwr_sepal.store.files import FORMAT_KEY, check_format, write_whole
from flwr_sepal.store.folder import Row


@dataclass(frozen=True)
class Records:
    """The stored runs of one sweep, which is given by its name or its file."""

    source: str
    folder: Path = RECORDS

    @property
    def path(self) -> Path:
        return self.folder / f"{Path(self.source).stem}.jsonl"

    def results(self, changes: Mapping[str, Any] = {}) -> Results:
        """Each summary also says whether it is `current`: of today's settings and code."""
        plan = Plan.of(Sweep.load(self.source, changes))
        return plan.sweep.results(
            [Outcome(cell.labels, cell.seed, record) for cell, _, record in self._matched(plan)]
        )

    def update(self, changes: Mapping[str, Any], out: Path, **running: Any) -> None:
        plan, published = (Plan.of(Sweep.load(self.source, each)) for each in (changes, {}))
        fixed = {_place(cell.labels, cell.seed): s.portable() for cell, s in published.cells}
        due = [(c, s) for c, s, record in self._matched(plan) if not (record and record["current"])]
        for cell, settings in due:
            if (
                fixed.get(_place(cell.labels, cell.seed), settings.portable())
                != settings.portable()
            ):
                raise typer.BadParameter(f"{cell} would not have the settings of {self.source}")
        plan = replace(plan, cells=due)
        try:
            plan.run(out, typer.echo, **running)
        finally:  # an interrupted sweep keeps what it has finished
            records = self._read() | {
                _place(run.labels, run.seed): {
                    "labels": run.labels,
                    "seed": run.seed,
                    **run.summary,
                }
                for run in plan.results(out).runs
                if run.summary
            }
            lines = (json.dumps(each, separators=(",", ":")) + "\n" for each in records.values())
            write_whole(self.path, "".join(lines).encode())

    def _matched(self, plan: Plan) -> Iterator[tuple[Cell, Settings, Row | None]]:
        records, provenance = self._read(), Provenance()
        for cell, settings in plan.cells:
            if record := records.get(_place(cell.labels, cell.seed)):
                same = "keys" in record and record["settings"] == settings.portable()
                record["current"] = same and record["keys"]["code"] == provenance.code(settings)
            yield cell, settings, record

    def _read(self) -> dict[str, dict[str, Any]]:
        lines = self.path.read_bytes().splitlines() if self.path.exists() else []
        records = list(map(json.loads, lines))
        for record in records:
            check_format(record.get(FORMAT_KEY), self.path)
        return {_place(record["labels"], record["seed"]): record for record in records}


def _place(labels: Mapping[str, str], seed: int) -> str:
    return json.dumps([labels, seed], sort_keys=True)


def main(
    sweep: str,
    pairs: Annotated[list[str] | None, typer.Argument()] = None,
    out: Annotated[Path, typer.Option(help="Where the run folders go.")] = Path("runs/sweeps"),
    jobs: int = 1,
    in_process: bool = True,
) -> None:
    Records(sweep).update(parse_pairs(pairs or []), out, jobs=jobs, in_process=in_process)


if __name__ == "__main__":
    typer.run(main)
