"""A round's updates, measured against the global model and what earlier rounds have left."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

from torch import Tensor

from flwr_sepal.defense import Round
from flwr_sepal.defense.anchors import Anchor
from flwr_sepal.defense.buffers import Buffer
from flwr_sepal.defense.conduct import DOUBTED, Conduct
from flwr_sepal.defense.measures import Ruler
from flwr_sepal.defense.standing import UNKNOWN, Standing, standings

_FIRST_LENGTH = 0.05  # of the model's norm; a first round's usual length is 0.01 to 0.4 of it
_FAR = 8.0  # a ratio of lengths
_ABSURD_CLAIM = 1000.0  # times the median


@dataclass(frozen=True)
class Member:
    """What is remembered of a node."""

    conduct: Conduct
    claim: float = 0.0
    """The example count that its latest update claimed, or 0 if that was rejected."""
    size: float = 1.0
    """How many times the median count that update counted for, and at least 1."""

    @property
    def proven(self) -> bool:
        """Whether it was accepted before, and is not in doubt."""
        return self.claim > 0 and self.conduct.climb < DOUBTED


@dataclass
class History:
    """What earlier rounds anchor the bounds in."""

    seed: int = 0
    length: Anchor | None = None
    buffers: dict[str, Anchor] = field(default_factory=dict)
    members: dict[int, Member] = field(default_factory=dict)
    position: Tensor | None = None
    median_length: float = 0.0
    """The latest round's model as a sketch, and the median length of its updates."""
    spread: float | None = None
    """How unequal the lengths have lately been, as `anchors.spread` measures it."""
    moments: Tensor | None = None
    """The fading sum of the accepted updates' `Standing.moments`."""
    levelled_until: int = 0
    """The round from which a node may count for more than is ordinary again."""


class Census:
    """Each method answers for the given nodes alone, so that the others have no influence."""

    def __init__(self, round: Round, history: History) -> None:
        model, keys = round.model, round.bench.parameter_keys
        self.ruler = Ruler(model, keys, history.seed)
        self.anchor = history.length or Anchor(_FIRST_LENGTH * self.ruler.norm)
        self.sent = {update.node: update for update in round.updates}
        self.measures = {node: self.ruler.measure(u.weights) for node, u in self.sent.items()}
        self.lengths = {node: each.length for node, each in self.measures.items()}
        self.buffers = {
            key: Buffer(
                key,
                model,
                {u.node: u.weights[key] for u in round.updates},
                history.buffers.get(key),
            )
            for key in sorted(model.keys() - keys)
        }
        self._moments = history.moments
        self.members = {node: self._member(node, history.members.get(node)) for node in self.sent}
        # They count toward medians, so that an unlucky sample changes little.
        self._absent = [each for node, each in history.members.items() if node not in self.sent]
        connected = round.federation.nodes() if round.federation else []
        self._unseen = len(set(connected) - history.members.keys() - self.sent.keys())

    def lengths_of(self, nodes: Collection[int]) -> list[float]:
        return [self.lengths[node] for node in nodes]

    def voters(self, nodes: Collection[int]) -> list[int]:
        """Leave out the far too short, which could otherwise stop the others."""
        centre = self.anchor.centre(self.lengths_of(nodes))
        return [node for node in nodes if self.lengths[node] >= centre / _FAR]

    def claims(self, nodes: Collection[int]) -> list[float]:
        earlier = (member.claim for member in self._absent if member.claim)
        return [*earlier, *(self.sent[node].examples for node in nodes)]

    def claimed_size(self, node: int, usual: float) -> float:
        """Return a claim in multiples of the usual one, or 1 if it is less, or beyond belief."""
        size = self.sent[node].examples / usual
        return size if 1 < size <= _ABSURD_CLAIM else 1.0

    def mostly_trained(self, nodes: Collection[int]) -> bool:
        """Tell whether training shows in one of these updates, and in most nodes' latest."""
        present = [self.members[node].conduct.trained for node in nodes]
        trained = present + [member.conduct.trained for member in self._absent]
        return any(present) and 2 * sum(trained) > len(trained)

    def standings(self, nodes: Collection[int]) -> dict[int, Standing]:
        """Noise shows nothing of how training looks, so it must not outvote those that train."""
        trained = any(self.measures[node].trained for node in nodes)
        telling = (node for node in nodes if not (trained and self.measures[node].noise))
        conducts = {node: self.members[node].conduct for node in telling}
        absent = [member.conduct.evidence for member in self._absent] + [0.0] * self._unseen
        found = standings(conducts, absent, self._moments, self.ruler.two_classes)
        return {node: found.get(node, UNKNOWN) for node in nodes}

    def _member(self, node: int, earlier: Member | None) -> Member:
        its = self.measures[node]
        signs = its.sharpening, its.skew, its.balance
        seen = Conduct(its.direction, self.ruler.position, its.length, *signs, its.trained)
        if earlier is None:
            return Member(seen)
        return replace(earlier, conduct=earlier.conduct.after(seen, self.ruler.two_classes))
