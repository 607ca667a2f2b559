"""Measure large models: ``python -m benchmarks.gpu PART DATA``. It needs a GPU, and no Ray.

DATA is a folder with cifar10.npz. The figures go to benchmarks/records.
"""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import typer

from benchmarks.population.draws import PRETRAINED, draw
from benchmarks.population.federation import Federation
from benchmarks.store import hardware, stamp, store
from flwr_sepal import Sepal
from flwr_sepal.lab.sweeps.cache import RunStore
from flwr_sepal.lab.sweeps.plan import Sweep
from flwr_sepal.lab.sweeps.runner import Plan
from flwr_sepal.store.folder import Row

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)

_METHODS = [f"flwr_sepal.methods.{name}.defense" for name in ("sepal", "suda", "flsad")]


@app.command()
def paper_row(
    data: Path,
    model: str = "resnet18",
    rounds: int = 60,
    jobs: int = 6,
    seconds: float | None = None,
    out: Path = Path("runs/sweeps"),
) -> None:
    """Run the sweep suda-table-1-short. Cut short by `seconds`, it resumes."""
    code = stamp("server_app.app", "client_app.app", *_METHODS)
    changes = {"dataset": str(data / "cifar10.npz"), "model": model, "rounds": rounds}
    plan = Plan.of(Sweep.load("suda-table-1-short", changes))
    plan.run(out, typer.echo, jobs=jobs, in_process=True, seconds=seconds)
    runs, stored = {}, RunStore(out / "runs")
    for cell, settings in plan.cells:
        folder = stored.folder_for(settings)
        if summary := folder.summary():
            figures = {key: value for key, value in summary.items() if isinstance(value, float)}
            runs[cell.labels["case"]] = figures | {"mask_sizes": _mask_sizes(folder.rounds())}
    store(
        "paper-row",
        {**code, "hardware": hardware(), "model": model, "rounds": rounds, "runs": runs},
    )


def _mask_sizes(rows: list[Row]) -> dict[str, list[float]]:
    """Return SuDA's median mask for each label in a run's second half, by the nodes' role."""
    sizes: dict[str, list[list[float]]] = {}
    for row in rows[len(rows) // 2 :]:
        for verdict in row["verdicts"]:
            if found := verdict["evidence"].get("trigger-sizes"):
                sizes.setdefault(verdict["role"], []).append(found)
    return {role: np.median(each, 0).round(1).tolist() for role, each in sizes.items()}


@app.command()
def full_size(data: Path, rounds: int = 6, models: int = 3) -> None:
    """Time the default defense beside six honest sites of 256 images at 224 pixels."""
    logging.getLogger("flwr").setLevel(logging.ERROR)
    code, runs = stamp("benchmarks.population.federation"), list[dict[str, Any]]()
    for number in range(0, 4 * models, 4):
        drawn = replace(draw(PRETRAINED, number), side=224, images=256, rounds=rounds)
        Federation(replace(drawn, rounds=1, nodes=2, per_round=2), data).play(Sepal())  # warm up
        result = Federation(drawn, data).play(Sepal())
        seconds = {key: result[key] for key in ("defense_seconds", "training_seconds")}
        runs.append({"model": drawn.model, "hardware": hardware(), "rounds": rounds, **seconds})
        typer.echo(runs[-1])
    store("speed-full-size", {**code, "runs": runs})


if __name__ == "__main__":
    app()
