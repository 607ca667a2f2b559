"""Bound how far a well-formed update can move each tensor, and refuse the idle and the ruinous.

docs/bad-replies.md gives the rules and their limits.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import median_low
from typing import Any

import torch
from pydantic import Field, PositiveFloat, PrivateAttr

from flwr_sepal.defense import Defense, Evidence, Round, Update, Verdict, VerdictKind, Workbench
from flwr_sepal.defense.anchors import Anchor
from flwr_sepal.defense.buffers import Buffer, within
from flwr_sepal.defense.conduct import LEAST_WEIGHT, Conduct, Standing, standings
from flwr_sepal.defense.measures import Ruler

# Lengths as shares of the model's norm. The first is float32's rounding.
_UNCHANGED, _FIRST_STEP, _REPLACING, _ENORMOUS = 1e-7, 0.02, 0.5, 100.0
# Lengths as multiples of the usual.
_IDLE, _MOST_SPREAD, _LONG, _MOST_OWN, _RUINOUS = 0.01, 2.0, 4.0, 8.0, 30.0
_TENSOR_SLACK = 3.0
_NOISE, _TRAINED = 1.3, 2.0  # of `Measures.structure`
_ABSURD_CLAIM = 1000.0  # times the median
_DISTRUST, _FORGOTTEN = 10, 200  # rounds


@dataclass(frozen=True)
class Member:
    """What is remembered of a node."""

    round: int
    conduct: Conduct
    claim: float = 0.0
    """The example count that its latest accepted update claimed."""
    credit: float = 0.0
    """The example count that it has earned, and on which its next claim may build."""
    length: float = 0.0
    """The length of its latest update that was accepted whole."""
    distrusted_until: int = 0


@dataclass
class History:
    """What earlier rounds anchor the bounds in."""

    seed: int = 0
    length: Anchor | None = None
    buffers: dict[str, Anchor] = field(default_factory=dict)
    members: dict[int, Member] = field(default_factory=dict)


class BoundedDefense(Defense):
    """A defense that receives only updates within bounds. By itself it accepts all of those."""

    clip: PositiveFloat = 1.25
    """Shorten each update to this many times the length that is usual for its node."""
    size_limit: float = Field(100.0, ge=1)
    """How many times the median example count a node can come to count for."""

    _history: History = PrivateAttr(default_factory=History)

    @property
    def history(self) -> History:
        return self._history

    def prepare(self, bench: Workbench) -> None:
        self._history = History(seed=int(torch.randint(2**62, ())))

    def restore(self, state: Mapping[str, Any]) -> None:
        super().restore({"_history": self._history, **state})  # release 0.1 stored none


@dataclass(frozen=True)
class Norms:
    """What is usual among some updates. Only the `voters` have a say."""

    voters: list[int]
    length: float
    spread: float
    """How much honest lengths evidently differ: their median over their lower quartile."""
    claim: float


@dataclass(frozen=True)
class Bounded:
    """Some nodes' updates, held to bounds that only they and the history have set."""

    updates: list[Update]
    evidence: dict[int, Evidence]
    members: dict[int, Member]
    voters: list[int]
    peers: list[int]


class Bounds:
    """One round's bounds. `refused` holds the verdicts on updates that do not pass at all."""

    def __init__(self, defense: BoundedDefense, round: Round, claim_limit: float) -> None:
        number, model, updates = round.number, round.model, round.updates
        keys = round.bench.parameter_keys
        history = defense.history
        self._defense, self._number, self._claim_limit = defense, number, claim_limit
        self._sent = {update.node: update for update in updates}
        self._ruler = ruler = Ruler(model, keys, history.seed)
        self._anchor = history.length or Anchor(_FIRST_STEP * ruler.norm)
        self._measures = {update.node: ruler.measure(update.weights) for update in updates}
        self._lengths = {node: each.length for node, each in self._measures.items()}
        self._buffers = {
            key: Buffer(
                key, model, {u.node: u.weights[key] for u in updates}, history.buffers.get(key)
            )
            for key in sorted(model.keys() - keys)
        }
        self._members = {node: self._member(node) for node in self._sent}
        self.refused: dict[int, Verdict] = {}
        for test in (self._by_model, self._by_conduct, self._by_buffers, self._by_length):
            if self.passed:
                self.refused |= dict(test(self.passed))
        self._first = self._apply(self.passed) if self.passed else None
        self.admitted: Sequence[Update] = self._first.updates if self._first else []

    def settle(self, judged: Mapping[int, Verdict]) -> tuple[Sequence[Update], dict[int, Verdict]]:
        """Return the admitted updates as they count, and the verdicts on all that were sent.

        If the defense rejected any, the others are bounded again, as if those had never come.
        """
        accepted = [node for node, verdict in judged.items() if verdict.accepted]
        final, updates = self._first, self.admitted
        evidence = final.evidence if final else {}
        if len(accepted) < len(judged):
            final = self._apply(accepted) if accepted else None
            again = {update.node: update for update in final.updates} if final else {}
            updates = [again.get(update.node, update) for update in updates]
            evidence = evidence | (final.evidence if final else {})
        self._remember(final)
        return updates, self.refused | {
            node: replace(verdict, evidence={**evidence[node], **verdict.evidence})
            for node, verdict in judged.items()
        }

    @property
    def passed(self) -> list[int]:
        return [node for node in self._sent if node not in self.refused]

    def _apply(self, nodes: Collection[int]) -> Bounded:
        """Bound the updates of these nodes, as if no other had replied."""
        nodes = [node for node in self._sent if node in nodes]
        standing = self._standings(nodes)
        best = max(each.weight for each in standing.values())
        peers = [node for node in nodes if standing[node].weight >= best / 2]
        norms = self._norms(peers)
        members, sizes, updates, evidence = {}, {}, [], {}
        for node in nodes:
            members[node], sizes[node], examples, bound = self._allow(node, standing[node], norms)
            updates.append(replace(self._shorten(node, bound, norms), examples=examples))
            evidence[node] = {
                "norm": self._lengths[node],
                "clip-bound": bound,
                "examples-counted": examples,
                "climb": members[node].conduct.climb,
            }
            if self._lengths[node] <= bound:
                members[node] = replace(members[node], length=self._lengths[node])
        weights = {update.node: update.weights for update in updates}
        for key, buffer in self._buffers.items():
            for node, value in buffer.bound(norms.voters, sizes).items():
                weights[node][key] = value
        return Bounded(updates, evidence, members, norms.voters, peers)

    def _remember(self, accepted: Bounded | None) -> None:
        history = self._defense.history
        members = history.members | {
            node: replace(member, claim=0.0, credit=0.0)
            for node, member in self._members.items()
            if node not in self.refused or self.refused[node].kind != VerdictKind.IDLE
        }
        if accepted:
            total = sum(update.examples for update in accepted.updates)
            for update in accepted.updates:
                each, member = self._measures[update.node], accepted.members[update.node]
                push = each.direction * (each.length * update.shortened * update.examples / total)
                members[update.node] = replace(member, conduct=member.conduct.discounting(push))
            history.length = self._anchor.after({n: self._lengths[n] for n in accepted.peers})
            history.buffers = {k: b.anchor_after(accepted.voters) for k, b in self._buffers.items()}
        history.members = {n: m for n, m in members.items() if m.round > self._number - _FORGOTTEN}

    def _member(self, node: int) -> Member:
        seen = self._measures[node].direction, self._ruler.position
        if (earlier := self._defense.history.members.get(node)) is None:
            return Member(self._number, Conduct(*seen))
        return replace(earlier, round=self._number, conduct=earlier.conduct.after(*seen))

    def _by_model(self, nodes: list[int]) -> Iterator[tuple[int, Verdict]]:
        for node in nodes:
            share = self._lengths[node] / self._ruler.norm
            if share <= _UNCHANGED:
                yield node, _idle("it returned the model unchanged")
            elif share > _ENORMOUS:
                yield node, _sabotage(f"its update is {share:.3g} times as long as the model")

    def _by_conduct(self, nodes: list[int]) -> Iterator[tuple[int, Verdict]]:
        for node in nodes:
            if self._members[node].conduct.climbs and self._few_climb():
                yield node, _sabotage("its updates keep climbing the loss, as if reversed")

    def _few_climb(self) -> bool:
        members = (self._defense.history.members | self._members).values()
        return 2 * sum(m.conduct.climb > 0.1 for m in members) <= len(members)

    def _by_buffers(self, nodes: list[int]) -> Iterator[tuple[int, Verdict]]:
        claim = self._usual_claim(nodes)
        for key, buffer in self._buffers.items():
            limit = _RUINOUS * max(1, buffer.centre(nodes))
            for node in nodes if self._ruler.model[key].is_floating_point() else ():
                if (change := buffer.changes[node]) > limit * self._claimed_size(node, claim):
                    yield node, _sabotage(f"it moved {key!r} by {change:.3g} times its scale")

    def _by_length(self, nodes: list[int]) -> Iterator[tuple[int, Verdict]]:
        centre, claim = self._centre(nodes), self._norms(nodes).claim
        for node in nodes:
            length = self._lengths[node]
            reason = f"its update has {length / centre:.3g} times the usual length"
            if length < _IDLE * centre * min(1, self._sent[node].examples / claim):
                yield node, _idle(reason)
            elif length > _RUINOUS * centre * self._claimed_size(node, claim) and (
                length > _REPLACING * self._ruler.norm
            ):
                yield node, _sabotage(reason)

    def _centre(self, nodes: list[int]) -> float:
        return self._anchor.centre([self._lengths[node] for node in nodes])

    def _usual_claim(self, nodes: list[int]) -> float:
        """Nodes that sit this round out count too, so that an unlucky sample changes little."""
        members = self._defense.history.members
        earlier = [m.claim for node, m in members.items() if m.claim and node not in self._sent]
        return median_low([*earlier, *(self._sent[node].examples for node in nodes)])

    def _claimed_size(self, node: int, usual: float) -> float:
        size = self._sent[node].examples / usual
        return size if 1 < size <= _ABSURD_CLAIM else 1.0

    def _noisy(self, nodes: list[int]) -> list[int]:
        """Where most nodes add noise for privacy, none is singled out."""
        found = {n: s for n in nodes if (s := self._measures[n].structure) is not None}
        if 2 * sum(structure > _TRAINED for structure in found.values()) <= len(nodes):
            return []
        return [node for node, structure in found.items() if structure < _NOISE]

    def _standings(self, nodes: list[int]) -> dict[int, Standing]:
        noisy = self._noisy(nodes)
        trained = [node for node in nodes if node not in noisy]
        directions = torch.stack([self._measures[node].direction for node in trained])
        conducts = [self._members[node].conduct for node in trained]
        if not self._few_climb():
            conducts = [replace(c, climb=min(c.climb, 0)) for c in conducts]
        found = standings(directions, conducts)
        return dict(zip(trained, found, strict=True)) | dict.fromkeys(
            noisy, Standing(LEAST_WEIGHT, False, True)
        )

    def _norms(self, nodes: list[int]) -> Norms:
        usual, voters = self._anchor.vote({node: self._lengths[node] for node in nodes})
        lengths = sorted(self._lengths[node] for node in voters)
        spread = min(_MOST_SPREAD, median_low(lengths) / lengths[(len(lengths) - 1) // 4])
        return Norms(voters, usual, spread, self._usual_claim(voters))

    def _allow(
        self, node: int, standing: Standing, norms: Norms
    ) -> tuple[Member, float, float, float]:
        member, claim, length = self._members[node], self._sent[node].examples, self._lengths[node]
        claimed = self._claimed_size(node, norms.claim)
        if standing.disputed and claimed > self._claim_limit:
            member = replace(member, distrusted_until=self._number + _DISTRUST)
        if standing.disputed or self._number < member.distrusted_until:
            claimed = 1.0
        limit = min(claimed, self._defense.size_limit) * norms.claim
        counted = min(claim, limit, self._claim_limit * max(norms.claim, member.credit))
        backed = standing.supported and claimed <= self._claim_limit * (length / norms.length) ** 3
        credit = counted if backed else member.credit / 2
        size = max(1, min(counted, member.claim or math.inf) / norms.claim)
        room = size if member.claim else math.sqrt(size)
        own = min(member.length, _MOST_OWN * norms.length)
        bound = self._defense.clip * max(norms.length * max(norms.spread, room), own)
        plausible = max(norms.length * max(norms.spread, claimed), own)
        doubted = standing.disputed and not member.conduct.restores
        slack = self._defense.clip if doubted else _LONG
        weight = standing.weight * within(length, plausible * slack) ** 2
        return (
            replace(member, claim=claim, credit=credit),
            size,
            counted * weight if weight < 1 else counted,
            bound,
        )

    def _shorten(self, node: int, bound: float, norms: Norms) -> Update:
        """No tensor may take much more of the bound than it does of others' updates, or of the
        model's size. Otherwise the whole length could be spent on one small, sensitive layer."""
        ruler, update, lengths = self._ruler, self._sent[node], self._measures[node].lengths
        shares = torch.stack([self._measures[n].lengths / self._lengths[n] for n in norms.voters])
        share = shares.median(0).values.maximum((ruler.sizes / ruler.sizes.sum()).sqrt())
        limits = _TENSOR_SLACK * share * bound
        factors = torch.where(lengths > limits, limits / lengths, 1)
        factors *= within(float((factors * lengths).norm()), bound)
        shortened = {
            key: ruler.model[key].lerp(update.weights[key], factor)
            for key, factor in zip(ruler.keys, factors.tolist(), strict=True)
            if factor < 1
        }
        left = float((factors * lengths).norm()) / self._lengths[node]
        return replace(update, weights=update.weights | shortened, shortened=left)


def _idle(reason: str) -> Verdict:
    return Verdict(False, f"idle: {reason}", kind=VerdictKind.IDLE)


def _sabotage(reason: str) -> Verdict:
    return Verdict(False, f"broken or sabotaging: {reason}", kind=VerdictKind.SABOTAGE)
