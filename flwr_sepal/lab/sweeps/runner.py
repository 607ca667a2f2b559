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
from flwr_sepal.lab.sweeps.results import Results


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
        return Results(self.sweep, [(cell, store.find(settings)) for cell, settings in self.cells])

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
        missing = {store.folder_for(s): (cell, s) for cell, s in self.cells if not store.find(s)}
        show(f"{len(missing)} runs to do, for {len(self.cells)} cells")

        def run_cell(number: int, folder: Path) -> None:
            cell, settings = missing[folder]
            title = f"[{number}/{len(missing)}] {cell}"
            placed = settings.model_copy(update={"out": str(folder), "resume": True})
            try:
                if not in_process:  # refuse or download now, not after Flower has started
                    check(placed.run_config())
                summary = launch(placed, in_process=in_process, cancel=cancel)
            except (SetupError, RunError) as error:
                if not cancel.is_set():
                    show(f"{title}  FAILED: {error}")
            else:
                main, attack = summary["main_accuracy"], summary["attack_success_rate"]
                show(f"{title}  MA {main:.1f}  ASR {attack:.1f}")

        pool = ThreadPoolExecutor(jobs)
        try:
            with suppress(TimeoutError):
                list(pool.map(run_cell, range(1, len(missing) + 1), missing, timeout=seconds))
        finally:
            cancel.set()
            pool.shutdown(cancel_futures=True)
