"""FoolsGold (Fung et al., 2020)."""

import torch
from pydantic import PositiveFloat, PrivateAttr
from torch import Tensor

from flwr_sepal import Defense, Round, Verdict
from flwr_sepal.toolkit import cosines


def pardon(similarity: Tensor, suspicion: Tensor) -> Tensor:
    """Discount a node's similarity to those more suspect than itself, by the ratio of the two."""
    ratio = suspicion[:, None] / suspicion
    return torch.where((ratio < 1) & (suspicion > 0), similarity * ratio, similarity)


class FoolsGold(Defense):
    """Down-weight nodes whose summed output-layer updates point the same way as another's."""

    confidence: PositiveFloat = 1.0
    """Kappa, the steepness of the logit that spreads the weights."""

    _history: dict[int, Tensor] = PrivateAttr(default_factory=dict)

    def pardon(self, node: int) -> None:
        self._history.pop(node, None)

    def judge(self, round: Round) -> list[Verdict]:
        for update in round.updates:
            change = round.change(update.weights, round.bench.output_keys)
            self._history[update.node] = change + self._history.get(update.node, 0)
        suspicion = self.suspicion([update.node for update in round.updates])
        trust = (1 - suspicion).clamp(0, 1)
        trust = torch.where(trust > 1e-9, trust / trust.max(), 0).clamp_max(0.99)
        weights = (self.confidence * (trust.logit() + 0.5)).clamp(0, 1)
        return [
            Verdict.unless(weight == 0, "history too like another's", score=score, weight=weight)
            for score, weight in zip(suspicion.tolist(), weights.tolist(), strict=True)
        ]

    def similarity(self, nodes: list[int]) -> Tensor:
        return cosines(torch.stack([self._history[node] for node in nodes])).fill_diagonal_(0)

    def suspicion(self, nodes: list[int]) -> Tensor:
        """Return each node's largest cosine to another, after pardoning."""
        similarity = self.similarity(nodes)
        return pardon(similarity, similarity.amax(1)).amax(1)
