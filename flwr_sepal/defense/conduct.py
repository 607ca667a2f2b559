"""Tell updates that descend a loss from those that climb it, with no data.

Training is a restoring force. When the global model moves by s, the update u of a node that
descends a convex loss changes so that <u' - u, s> <= 0, however unusual the node's data. Reversed
updates show the opposite sign. Networks are not convex and updates are noisy, so the cosine of
that pair, the node's *response*, is summed over rounds. All vectors here are sketches.
"""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor
from torch.nn import functional

CLEAR = 0.1
"""A cosine that is no accident of sketching or of noise."""
DOUBTED = 0.17
"""A sum of responses."""

_STRONG, _MOST_A_ROUND = 0.3, 0.2  # cosines
_FADING, _LOWEST, _CLIMBING = 0.8, -0.35, 0.05


def cosine(first: Tensor, second: Tensor) -> float:
    return float(functional.cosine_similarity(first.double(), second.double(), dim=0, eps=1e-12))


@dataclass(frozen=True)
class Conduct:
    """A node's latest update as `Measures` describes it, and the model that it answered."""

    direction: Tensor
    position: Tensor
    length: float
    sharpening: float = 0.0
    skew: float = 0.0
    balance: float = 0.0
    trained: bool = False
    response: float | None = None
    """None until the node has been seen twice."""
    climb: float = 0.0
    """The fading sum of the responses. Its floor keeps a good past from hiding a bad present."""
    pushed: float = 0.0
    """How far its latest update moved the model."""
    evidence: float = 0.0
    """Its `Standing.evidence` when it was last weighed."""
    resists: bool = False
    """Whether it holds the other class of two. Such a node opposes the rest as a reversed one does.
    But it pushed harder when the model moved against it, and has kept its direction since."""
    earlier_imbalance: float = 0.0

    def after(self, latest: Self, two_classes: bool) -> Self:
        """The node's own part of the step is left out, since its noise would look like a restoring
        force. The rest tells only as far as it points the way that the model really went."""
        moved = latest.position - self.position
        step = moved - self.pushed * self.direction
        change = latest.length * latest.direction - self.length * self.direction
        response = cosine(change, step) * cosine(step, moved)
        pushed_back = two_classes and cosine(self.direction, step) < -_STRONG and response < -CLEAR
        steady = cosine(latest.direction, self.direction) > _STRONG
        resists = steady and (self.resists or pushed_back)
        counted = min(response, -CLEAR if resists else _MOST_A_ROUND)
        climb = max(_LOWEST, _FADING * self.climb + counted)
        return replace(
            latest,
            response=response,
            climb=climb,
            evidence=self.evidence,
            resists=resists,
            earlier_imbalance=self.imbalance,
        )

    @property
    def signs(self) -> tuple[float, ...]:
        """What a reversal negates. The first is the vote that every node has."""
        return 1.0, self.sharpening, self.skew, self.balance, self.response or 0.0

    @property
    def imbalance(self) -> float:
        """From 0 to 1, how reversed its balance has lately been. Long steps show no balance."""
        return max(0, -self.balance, _FADING * self.earlier_imbalance - max(0, self.balance))

    @property
    def climbs(self) -> bool:
        return self.climb > _CLIMBING

    @property
    def restores(self) -> bool:
        return self.climb < -CLEAR
