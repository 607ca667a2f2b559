"""Run one row of SuDA's Table 1, and its Figure 3a: ``python -m benchmarks.paper_row DATA``.

DATA is a folder with cifar10.npz. It needs no Ray. The figures go to benchmarks/records.
"""

from pathlib import Path
from typing import Any

import numpy as np
import typer

from benchmarks.store import hardware, is_current, marked_table, recall, stamp, store
from flwr_sepal.lab.sweeps.cache import RunStore
from flwr_sepal.lab.sweeps.plan import Sweep
from flwr_sepal.lab.sweeps.runner import Plan
from flwr_sepal.store.folder import Row, RunFolder

_METHODS = [f"flwr_sepal.methods.{name}.defense" for name in ("sepal", "suda", "flsad")]
_SMALL = {"model": "resnet8", "batch-size": 32}
_START = _SMALL | {"rounds": 3, "clients": 2, "per-round": 2, "alpha": 100, "case": ["fedavg"]}
_START |= {"learning-rate": 0.02, "learning-rate-decay": 0.5, "attack": "none", "attackers": 0}
_ROW = _SMALL | {"rounds": 20, "per-round": 10, "learning-rate": 0.004, "poison-ratio": 0.2}
_MEASURES = {"ACC": "total_accuracy", "ASR": "attack_success_rate", "MA": "main_accuracy"}
_PAPER = {"fedavg": "77.8 / 89.6 / 84.7", "suda": "83.9 / 3.7 / 84.1"}  # CIFAR-10, 12 attackers


def main(
    data: Path,
    small: bool = typer.Option(True, help="Go on from a trained ResNet-8, which suits a CPU."),
    jobs: int = 2,
    out: Path = Path("runs/sweeps"),
) -> None:
    """Interrupted, it resumes."""
    code = stamp("server_app.app", "client_app.app", *_METHODS)

    def run(changes: dict[str, Any]) -> dict[str, RunFolder]:
        sweep = Sweep.load("suda-table-1-short", {"dataset": str(data / "cifar10.npz")} | changes)
        (plan := Plan.of(sweep)).run(out, typer.echo, jobs=jobs, in_process=True)
        return {c.labels["case"]: RunStore(out / "runs").folder_for(s) for c, s in plan.cells}

    folders = run(_ROW | {"initial-model": str(run(_START)["fedavg"].path)} if small else {})
    runs = {
        case: {key: value for key, value in summary.items() if isinstance(value, float)}
        for case, folder in folders.items()
        if (summary := folder.summary())
    }
    masks = {
        f"{case}, {role}": sizes
        for case, folder in folders.items()
        for role, sizes in _mask_sizes(folder.rounds()).items()
    }
    record = {**code, "hardware": hardware(), "runs": runs, "mask_sizes": masks}
    store("paper-row-small" if small else "paper-row", record)


def _mask_sizes(rows: list[Row]) -> dict[str, list[float]]:
    """Return SuDA's median mask for each label in a run's second half, by the nodes' role."""
    sizes: dict[str, list[list[float]]] = {}
    for row in rows[len(rows) // 2 :]:
        for verdict in row["verdicts"]:
            if found := verdict["evidence"].get("trigger-sizes"):
                sizes.setdefault(verdict["role"], []).append(found)
    return {role: np.median(each, 0).round(1).tolist() for role, each in sorted(sizes.items())}


def table() -> str:
    record, rows = recall("paper-row-small"), []
    for case, run in record.get("runs", {}).items():
        ours = " / ".join(f"{run[key]:.1f}" for key in _MEASURES.values())
        rejected = (f"{run[key]:.1f}" for key in ("attackers_rejected", "honest_rejected"))
        rows.append(([case, ours, _PAPER.get(case, ""), *rejected], is_current(record)))
    header = ["defense", " / ".join(_MEASURES), "the paper's", "attackers rejected"]
    return marked_table([*header, "honest rejected"], rows)


def masks_table() -> str:
    record = recall("paper-row-small")
    rows = [
        ([models, *(f"{size:.0f}" for size in sizes)], is_current(record))
        for models, sizes in record.get("mask_sizes", {}).items()
    ]
    return marked_table(["models, by label", *map(str, range(10))], rows)


if __name__ == "__main__":
    typer.run(main)
