"""Build the Flower strategy that settings describe."""

from typing import Any

from flwr.serverapp.strategy import FedAvg, FedProx

from flwr_sepal.flower.defended import Defended
from flwr_sepal.flower.fednova import FedNova
from flwr_sepal.lab.registry import Catalog
from flwr_sepal.lab.task import Task


def build_strategy(task: Task, secret: str | None, catalog: Catalog) -> Defended:
    """The defense gets the model and the server's clean data, and nothing else of the task."""
    settings = task.settings
    sampling: dict[str, Any] = {
        "fraction_train": 1e-9,  # Flower samples the larger of this share and the minimum
        "min_train_nodes": settings.sampled,
        "min_available_nodes": settings.sampled,
    }
    if settings.aggregator == "fedprox":
        inner: FedAvg = FedProx(**sampling, proximal_mu=settings.proximal_mu)
    else:
        inner = (FedNova if settings.aggregator == "fednova" else FedAvg)(**sampling)
    clean = task.clean_data().to("cpu")
    return Defended(
        inner,
        model=task.initial_model(),
        input_shape=task.dataset.shape,
        defense=catalog.defenses.build(settings.defense, settings.defense_options),
        clean_data=(clean.images, clean.labels) if len(clean) else None,
        secret=secret,
        node_timeout=settings.timeout,
    )
