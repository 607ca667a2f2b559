"""``python -m benchmarks.population``: run, measure and fit. docs/results.md has the method."""

import json
import logging
from pathlib import Path

import typer

from benchmarks.population import calibration, runs
from benchmarks.population import fit as fitting
from flwr_sepal.methods.sepal import defense, scorer

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def quiet() -> None:
    """DATA is a folder with fashion-mnist.npz, mnist.npz, cifar10.npz and cifar100.npz."""
    logging.getLogger("flwr").setLevel(logging.ERROR)


@app.command()
def run(
    data: Path,
    part: str,
    defenses: list[str],
    clean: int = 100,
    attacked: int = 250,
    label: str = "",
    working_only: bool = False,
) -> None:
    """Run the first so many clean and attacked draws of a part under each defense, fedavg first."""
    numbers = sorted([*range(0, 2 * clean, 2), *range(1, 2 * attacked, 2)])
    for name in defenses:
        runs.run(data, part, name, numbers, label or name, working_only and name != "fedavg")


@app.command()
def measure(data: Path, cache: Path) -> None:
    """Store the leads that the defense finds in the calibration draws. CACHE takes about 4 GiB."""
    cache.mkdir(parents=True, exist_ok=True)
    calibration.measure(calibration.draws(), data, cache).save()


@app.command()
def fit() -> None:
    """Fit the scorer to the stored leads, and note its false alarms on the published part."""
    fitted, caught = fitting.fit(fitting.Leads.load())
    defense.FALSE_ALARMS.write_text(json.dumps(runs.false_alarms("sepal")) + "\n")
    scorer.FILE.write_text(fitted.model_dump_json() + "\n")
    print(f"By cross-validation, it excludes attackers in {caught:.0%} of the attacked draws.")


app()
