"""The plain strategies that an experiment's defense can wrap."""

from typing import Any

from flwr.serverapp.strategy import FedAvg, FedProx

from flwr_sepal.flower.fednova import FedNova


def make_aggregator(name: str, sampled: int, proximal_mu: float) -> FedAvg:
    """Return `fedavg`, `fedprox` or `fednova`, set to sample exactly `sampled` nodes a round."""
    sampling: dict[str, Any] = {
        "fraction_train": 1e-9,  # Flower samples the larger of this share and the minimum
        "min_train_nodes": sampled,
        "min_available_nodes": sampled,
    }
    if name == "fedprox":
        return FedProx(**sampling, proximal_mu=proximal_mu)
    return (FedNova if name == "fednova" else FedAvg)(**sampling)
