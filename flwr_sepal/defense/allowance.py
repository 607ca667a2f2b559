"""Decide how far each update may move the model, and how many examples it counts for."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from statistics import median_high, median_low

import torch

from flwr_sepal.defense import Evidence, Update
from flwr_sepal.defense.anchors import spread, within
from flwr_sepal.defense.census import Census, History, Member
from flwr_sepal.defense.conduct import CLEAR, cosine

_TENSOR_SLACK = 3.0  # a ratio of lengths
# Powers of a spread. For log-normal sizes, they reach 2 and 2.7 deviations above the median.
_LONGEST, _LARGEST = 3, 4
_OVERSHOT = 1.5  # times the previous round's median length
_LEVELLED = 10  # rounds
_SURE = 4.0  # log-odds
_LAGGING = 2.0  # times the highest usual length so far


@dataclass(frozen=True)
class Limits:
    """The user's settings."""

    clip: float
    claim: float
    size: float


class Allowance:
    """Some nodes' `updates`, held to bounds that only they and the history have set.

    `members` holds what to remember of them, and `voters` those that set the usual length.
    """

    def __init__(
        self, census: Census, history: History, limits: Limits, number: int, nodes: Collection[int]
    ) -> None:
        self._census, self._limits, self._number = census, limits, number
        self.standings = census.standings(nodes)
        best = max(each.weight for each in self.standings.values())
        self.peers = [node for node in nodes if self.standings[node].weight >= best / 2]
        self.voters = census.voters(self.peers)
        training = [node for node in self.peers if not census.measures[node].noise]
        lengths = census.lengths_of(training or self.peers)
        self.median_length, unequal = median_low(lengths), spread(lengths)
        self.spread = math.sqrt(unequal * (history.spread or unequal))
        self._usual, self._widest = self._usual_lengths(nodes)
        if self._overruled():
            self._widest = self._usual
        claims = census.claims(self.voters)
        self._claim = median_low(claims)
        self._ordinary = min(spread(claims), limits.claim ** (2 / _LARGEST)) ** _LARGEST
        overshot = self._overshot(history)
        self.levelled_until = number + _LEVELLED if overshot else history.levelled_until
        self._shares = self._tensor_shares()

        self.members = {node: self._promoted(node) for node in nodes}
        rooms = {node: self._room(node) for node in nodes}
        self.evidence: dict[int, Evidence] = {}
        self.updates = {node: self._bounded(node, rooms[node]) for node in nodes}
        for key, buffer in census.buffers.items():
            for node, value in buffer.bound(self.peers, rooms).items():
                self.updates[node].weights[key] = value

    def _usual_lengths(self, nodes: Collection[int]) -> tuple[float, float]:
        """Return the usual length, and the same widened by how much lengths evidently differ.

        A majority that climbs or sends noise cannot be refused, but must not slow the rest. The
        nodes that have lost weight still hold the anchor, since they may be the honest ones.
        """
        census = self._census
        lengths = census.lengths_of(self.voters)
        wide = (1 + 1 / len(lengths)) * self.spread**_LONGEST  # a few lengths show little spread
        usual = census.anchor.usual(lengths)
        sound = [
            n for n in nodes if not (census.members[n].conduct.climbs or census.measures[n].noise)
        ]
        if 0 < 2 * len(sound) <= len(nodes):
            usual = max(usual, census.anchor.usual(census.lengths_of(sound)))
        usual = min(usual, census.anchor.ceiling(census.lengths_of(nodes)))
        return usual, max(usual, census.anchor.capped(wide * usual))

    def _overruled(self) -> bool:
        """Tell whether the widening would let a few long updates turn the step against most."""
        census, bound = self._census, self._limits.clip * self._widest
        directions = torch.stack([census.measures[node].direction for node in self.peers])
        step = torch.tensor(census.lengths_of(self.peers)).clamp_max(bound) @ directions
        return median_high(cosine(each, step) for each in directions) < 0

    def _overshot(self, history: History) -> bool:
        """Tell whether a large node has taken too long a step: updates grow, and point back."""
        if all(member.size <= self._limits.claim for member in history.members.values()):
            return False
        if history.position is None or self.median_length <= _OVERSHOT * history.median_length:
            return False
        step, measures = self._census.ruler.position - history.position, self._census.measures
        return median_low(cosine(measures[node].direction, step) for node in self.peers) < -CLEAR

    def _tensor_shares(self) -> torch.Tensor:
        """Each tensor's part in the voters' lengths, or in the model's size if that is more."""
        census, sizes = self._census, self._census.ruler.sizes
        voters = [n for n in self.voters if not census.measures[n].noise] or self.voters
        shares = torch.stack([census.measures[n].lengths / census.lengths[n] for n in voters])
        return shares.median(0).values.maximum((sizes / sizes.sum()).sqrt())

    def _promoted(self, node: int) -> Member:
        """A claim beyond the ordinary is believed step by step, while its node is supported."""
        member, standing, limits = self._census.members[node], self.standings[node], self._limits
        if self._number < self.levelled_until:
            earned = 1.0
        elif standing.supported:
            earned = limits.claim * member.size
        else:
            earned = max(member.size, limits.claim) if member.proven else 1.0
        earned = max(earned, self._ordinary) if standing.weight == 1 else 1.0
        size = min(earned, self._census.claimed_size(node, self._claim), limits.size)
        claim = self._census.sent[node].examples
        return replace(member, claim=claim, size=max(1.0, min(size, self._backed(node))))

    def _backed(self, node: int) -> float:
        """The size that a length can back. A claim must not let a short update slow the rest."""
        if self._census.ruler.two_classes:  # there a large site's update is short by turns
            return math.inf
        shortest = min(self._usual, self.median_length) * self._usual / self._widest
        return self._limits.claim * self._census.lengths[node] / shortest

    def _room(self, node: int) -> float:
        """More examples make more steps. The room lags the size, so a new claim gains little."""
        size = self.members[node].size
        return math.sqrt(size * min(size, max(self._ordinary, self._census.members[node].size)))

    def _counterweight(self, node: int, bound: float) -> float:
        """The further length with which a node that resists the others can just cancel them.

        The more the model favours the majority's class, the shorter the usual update. Held to that
        length, the other class could never pull it back.
        """
        census = self._census
        if not census.members[node].conduct.resists:
            return 0.0
        direction, others = census.measures[node].direction, [n for n in self.peers if n != node]
        pulls = (
            cosine(direction, census.measures[n].direction) * min(census.lengths[n], bound)
            for n in others
        )
        return -sum(min(0, pull) for pull in pulls)

    def _bounded(self, node: int, room: float) -> Update:
        census, member, standing = self._census, self.members[node], self.standings[node]
        longest = max(self._widest, self._usual * room, census.anchor.capped(self._widest * room))
        sure = standing.evidence > _SURE
        if sure and census.members[node].proven:  # a site with classes of its own stays unfitted
            longest = max(longest, _LAGGING * (census.anchor.peak or 0))
        if doubted := standing.evidence < 0 and member.conduct.response is not None:
            longest = self._usual * room
        length, bound = census.lengths[node], self._limits.clip * longest
        bound += self._counterweight(node, bound)
        examples = min(member.claim, self._claim * min(member.size, self._backed(node)))
        # Shortened, an update that agrees or restores is of use. Any other also loses weight.
        plausible = bound
        if census.members[node].proven:
            plausible = max(2 * bound, self._usual * census.claimed_size(node, self._claim))
        trusted = standing.supported or sure or (member.conduct.restores and not doubted)
        weight = standing.weight * (1 if trusted else within(length, plausible) ** 2)
        examples = examples * weight if weight < 1 else examples
        self.evidence[node] = {
            "norm": length,
            "clip-bound": bound,
            "examples-counted": examples,
            "climb": member.conduct.climb,
        }
        return replace(self._shortened(node, bound), examples=examples)

    def _shortened(self, node: int, bound: float) -> Update:
        """No tensor may take much more than its share of the bound. Otherwise the whole length
        could be spent on one small, sensitive layer."""
        ruler, update = self._census.ruler, self._census.sent[node]
        lengths, limits = self._census.measures[node].lengths, _TENSOR_SLACK * self._shares * bound
        factors = torch.where(lengths > limits, limits / lengths, 1)
        factors *= within(float((factors * lengths).norm()), bound)
        shortened = {
            key: ruler.model[key].lerp(update.weights[key], factor)
            for key, factor in zip(ruler.keys, factors.tolist(), strict=True)
            if factor < 1
        }
        left = float((factors * lengths).norm()) / self._census.lengths[node]
        return replace(update, weights=update.weights | shortened, shortened=left)
