"""MARS (Wan et al., 2025)."""

import math
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import NonNegativeFloat, PrivateAttr
from scipy.stats import wasserstein_distance
from torch import nn

from flwr_sepal import Defense, Round, SetupError, Verdict, Workbench
from flwr_sepal.toolkit import Fraction, Weights, layer_inputs

Values = NDArray[np.float64]


def split_in_two(energies: Values) -> tuple[NDArray[np.bool_], float]:
    """Run 2-means on rows by Wasserstein distance. Return the higher cluster and the gap."""
    rows = np.sort(energies)  # the barycentre of distributions is the mean of their sorted values
    centres = rows[np.argsort(rows.mean(1))[[0, -1]]]
    for _ in range(20):
        distances = np.array([[wasserstein_distance(row, c) for c in centres] for row in rows])
        high = distances[:, 1] < distances[:, 0]
        if not high.any():
            return high, 0.0
        previous, centres = centres, np.stack([rows[~high].mean(0), rows[high].mean(0)])
        if np.array_equal(previous, centres):
            break
    return high, float(wasserstein_distance(*centres))


def _scales(norm: str | None, state: Weights) -> bool:
    return {f"{norm}.weight", f"{norm}.running_var"} <= state.keys()


class MARS(Defense):
    """Cluster models by their channels' largest Lipschitz constants; drop the higher group."""

    top_share: Fraction = 0.05
    """Kappa, the share of each layer's channels that count."""
    gap: NonNegativeFloat = 0.03
    """Epsilon: clusters nearer than this are both kept."""

    rebuilt = ("_layers",)
    _layers: list[tuple[str, str | None]] = PrivateAttr()

    def prepare(self, bench: Workbench) -> None:
        model, state = bench.classifier.model, bench.classifier.weights
        names: dict[object, str] = {layer: name for name, layer in model.named_modules()}
        with layer_inputs(model, (nn.Conv2d, nn.BatchNorm2d)) as seen:
            bench.classifier.logits(torch.zeros(2, *bench.classifier.shape))
        self._layers = [
            (names[layer], names[after] if _scales(names.get(after), state) else None)
            for layer, after in pairwise([*(layer for layer, _ in seen), None])
            if isinstance(layer, nn.Conv2d) and f"{names[layer]}.weight" in state
        ]
        if not self._layers:
            raise SetupError("MARS reads convolution filters, and the exchanged weights hold none")

    def energy(self, weights: Weights) -> Values:
        """Return the top singular values of each layer's strongest BatchNorm-scaled filters."""
        strongest = []
        for convolution, norm in self._layers:
            values = torch.linalg.matrix_norm(weights[f"{convolution}.weight"].flatten(2), ord=2)
            if norm is not None:
                deviations = (weights[f"{norm}.running_var"] + 1e-5).sqrt()
                values = values * weights[f"{norm}.weight"].abs() / deviations
            strongest.append(values.topk(math.ceil(self.top_share * len(values))).values)
        return torch.cat(strongest).double().numpy()

    def judge(self, round: Round) -> list[Verdict]:
        energies = np.stack([self.energy(update.weights) for update in round.updates])
        high, gap = split_in_two(energies)
        return [
            Verdict.unless(
                bool(inside) and gap > self.gap,
                "high backdoor energy",
                score=float(energy.mean()),
                evidence={"cluster-gap": gap},
            )
            for inside, energy in zip(high, energies, strict=True)
        ]
