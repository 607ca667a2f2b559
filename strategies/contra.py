"""CONTRA (Awan, Luo and Li, 2021)."""

from collections.abc import Sequence

from pydantic import PositiveInt, PrivateAttr
from torch import Tensor

from flwr_sepal.toolkit import Fraction

from .foolsgold import FoolsGold, pardon


class Contra(FoolsGold):
    """FoolsGold on the mean of the top cosines, with a reputation that steers sampling."""

    neighbours: PositiveInt = 10
    """k, how many of the most similar histories are averaged."""
    threshold: Fraction = 0.5
    """t: a node whose mean cosine is above it loses reputation, and any other gains."""
    step: Fraction = 0.1
    """Delta, the change in reputation."""
    base_chance: Fraction = 0.1
    """C, the relative chance of being sampled that a node with no reputation keeps."""

    _reputation: dict[int, float] = PrivateAttr(default_factory=dict)

    def pardon(self, node: int) -> None:
        super().pardon(node)
        self._reputation.pop(node, None)

    def preferences(self, nodes: Sequence[int]) -> list[float]:
        base = self.base_chance
        return [base + base * (1 - base) * self._reputation.get(node, 1.0) for node in nodes]

    def suspicion(self, nodes: list[int]) -> Tensor:
        everyone = nodes + [node for node in self._history if node not in nodes]
        similarity = self.similarity(everyone)
        count = max(1, min(self.neighbours, len(everyone) - 1))
        alignment = similarity.topk(count).values.mean(1)
        for node, level in zip(nodes, alignment.tolist(), strict=False):
            moved = self._reputation.get(node, 1.0) + self.step * (
                -1 if level > self.threshold else 1
            )
            self._reputation[node] = min(1.0, max(0.0, moved))
        return pardon(similarity, alignment).topk(count).values.mean(1)[: len(nodes)]
