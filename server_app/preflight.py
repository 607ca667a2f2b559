"""The checks before round 1 are `flwr_sepal.lab.check`."""

from flwr_sepal.lab import check

__all__ = ["check"]
