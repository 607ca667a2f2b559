"""Bound the length of updates."""

from torch import Tensor

from flwr_sepal.defense import Verdict


def median_norm(changes: Tensor) -> float:
    return float(changes.norm(dim=1).quantile(0.5))


def clipped(change: Tensor, bound: float, weight: float | None = None) -> Verdict:
    """Accept an update, shortened to the bound if it is longer."""
    norm = float(change.norm())
    scale = bound / norm if norm > bound else 1.0
    return Verdict(weight=weight, scale=scale, evidence={"norm": norm, "clip-bound": bound})
