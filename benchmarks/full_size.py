"""Time the default defense beside pretrained models at 224 pixels, and their sites' training.

python -m benchmarks.full_size DATA [MODEL ...], where DATA holds cifar10.npz. It needs no Ray.
"""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.population.draws import PRETRAINED, draw
from benchmarks.population.federation import Federation
from benchmarks.population.pretrained import PRETRAINED_MODELS
from benchmarks.store import hardware, stamp, store
from flwr_sepal import Sepal


def main(
    data: Path,
    models: Annotated[list[str] | None, typer.Argument()] = None,
    sites: int = 4,
    rounds: int = 5,
) -> None:
    """The sites are honest, and hold 256 images each."""
    logging.getLogger("flwr").setLevel(logging.ERROR)
    code = stamp("benchmarks.population.federation", "flwr_sepal.methods.sepal.defense")
    for model in models or PRETRAINED_MODELS:
        drawn = draw(PRETRAINED, 4 * list(PRETRAINED_MODELS).index(model))
        drawn = replace(drawn, side=224, images=256, nodes=sites, per_round=sites, rounds=rounds)
        federation = Federation(drawn, data)
        federation.sites = replace(federation.sites, test=federation.sites.test[:16])
        result = federation.play(Sepal())
        run = {key: result[key] for key in ("defense_seconds", "training_seconds", "rejected")}
        typer.echo(f"{model}: {run}")
        run |= {**code, "hardware": hardware(), "sites": sites, "rounds": rounds}
        store(f"speed-full-size-{model}", run)


if __name__ == "__main__":
    typer.run(main)
