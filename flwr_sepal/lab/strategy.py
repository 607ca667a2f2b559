"""Build the Flower strategy that settings describe."""

from collections.abc import Mapping
from pathlib import Path

from flwr_sepal.factories import Factory
from flwr_sepal.flower.aggregators import make_aggregator
from flwr_sepal.flower.defended import Defended
from flwr_sepal.lab.registry import Catalog
from flwr_sepal.lab.task import Task


def build_strategy(
    task: Task,
    secret: str | None,
    catalog: Catalog,
    folder: str = "",
    names: Mapping[int, str] | None = None,
) -> Defended:
    """The defense gets the model and the server's clean data, and nothing else of the task."""
    settings = task.settings
    clean = task.clean_data().to("cpu")
    alert = settings.on_alert and Factory.parse(settings.on_alert, Path.cwd(), "on-alert").load()
    strategy = Defended(
        make_aggregator(settings.aggregator, settings.sampled, settings.proximal_mu),
        model=task.initial_model(),
        input_shape=task.dataset.shape,
        defense=catalog.defenses.build(settings.defense, settings.defense_options),
        clean_data=(clean.images, clean.labels) if len(clean) else None,
        secret=secret,
        node_timeout=settings.timeout,
        mode=settings.mode,
        folder=folder,
        names=settings.names if names is None else names,
        on_alert=alert or None,
    )
    if not (folder or strategy.defense.retracts):  # nobody can ban, so nothing is retracted
        strategy.guard.books.budget = 0
    return strategy
