"""Run the cells of a sweep that have not finished yet."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from flwr_sepal.errors import RunError, SetupError, gathered
from flwr_sepal.lab.launch import launch
from flwr_sepal.lab.preflight import check
from flwr_sepal.lab.settings import Settings
from flwr_sepal.lab.sweeps.cache import RunStore
from flwr_sepal.lab.sweeps.plan import Cell, Sweep
from flwr_sepal.report.results import Outcome, Results


@dataclass(frozen=True)
class Plan:
    """A sweep whose every cell has passed the checks that need no data."""

    sweep: Sweep
    cells: list[tuple[Cell, Settings]]

    @classmethod
    def of(cls, sweep: Sweep) -> Self:
        valid = []
        with gathered() as problems:
            for cell in sweep.cells():
                with problems.catch():
                    valid.append((cell, check(cell.values, with_data=False).fitted()))
        return cls(sweep, valid)

    def results(self, out: Path) -> Results:
        """Read what is stored."""
        store = RunStore(out / "runs")
        folders = [(cell, store.folder_for(settings)) for cell, settings in self.cells]
        return self.sweep.results(
            [Outcome(cell.labels, cell.seed, f.summary(), f.report_path) for cell, f in folders]
        )

    def run(
        self,
        out: Path,
        show: Callable[[str], None],
        *,
        jobs: int,
        in_process: bool,
        seconds: float | None = None,
    ) -> None:
        """Run or resume what is missing, for at most `seconds`. A cell that fails is reported,
        and the rest go on."""
        store, cancel = RunStore(out / "runs"), threading.Event()
        placed = {store.folder_for(settings): (cell, settings) for cell, settings in self.cells}
        missing = [pair for folder, pair in placed.items() if not folder.summary()]
        show(f"{len(missing)} runs to do, for {len(self.cells)} cells")

        def run_cell(number: int) -> None:
            cell, settings = missing[number]
            title = f"[{number + 1}/{len(missing)}] {cell}"
            try:
                folder = RunStore(store.path).folder_for(settings)  # for the code as it is by now
                settings = settings.model_copy(update={"out": str(folder.path), "resume": True})
                if not in_process:  # refuse now, not after Flower has started
                    check(settings.run_config())
                summary = folder.summary() or launch(settings, in_process=in_process, cancel=cancel)
            except (SetupError, RunError) as error:
                if not cancel.is_set():
                    show(f"{title}  FAILED: {error}")
            else:
                main, attack = summary["main_accuracy"], summary["attack_success_rate"]
                show(f"{title}  MA {main:.1f}  ASR {attack:.1f} (means of the last rounds)")

        pool = ThreadPoolExecutor(jobs)
        try:
            with suppress(TimeoutError):
                list(pool.map(run_cell, range(len(missing)), timeout=seconds))
        finally:
            cancel.set()
            pool.shutdown(cancel_futures=True)
