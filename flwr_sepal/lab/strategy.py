"""Build the Flower strategy that settings describe."""

from flwr_sepal.flower.aggregators import make_aggregator
from flwr_sepal.flower.defended import Defended
from flwr_sepal.lab.registry import Catalog
from flwr_sepal.lab.task import Task


def build_strategy(task: Task, secret: str | None, catalog: Catalog) -> Defended:
    """The defense gets the model and the server's clean data, and nothing else of the task."""
    settings = task.settings
    clean = task.clean_data().to("cpu")
    strategy = Defended(
        make_aggregator(settings.aggregator, settings.sampled, settings.proximal_mu),
        model=task.initial_model(),
        input_shape=task.dataset.shape,
        defense=catalog.defenses.build(settings.defense, settings.defense_options),
        clean_data=(clean.images, clean.labels) if len(clean) else None,
        secret=secret,
        node_timeout=settings.timeout,
    )
    if not strategy.defense.retracts:
        strategy.guard.books.budget = 0
    return strategy
