"""Keep well-formed updates from ruining the model. docs/bad-replies.md gives the rules."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import torch
from pydantic import Field, PositiveFloat, PrivateAttr

from flwr_sepal.defense import Defense, Round, Update, Verdict, VerdictKind, Workbench
from flwr_sepal.defense.allowance import Allowance, Limits
from flwr_sepal.defense.census import Census, History, Member
from flwr_sepal.defense.refusals import refusals
from flwr_sepal.defense.standing import inverted, moments_after

_MOST_MEMBERS = 1000  # of 32 KiB each
_LEAST_PEAK = 0.01  # of the model's norm, so that a learning rate can warm up from nothing


class BoundedDefense(Defense):
    """A defense that receives only updates within bounds. By itself it accepts all of those.

    The bounds read state dicts alone, so they suit any model. A subclass that overrides `prepare`
    or `pardon` must call this class's.
    """

    clip: PositiveFloat = 1.25
    """Shorten each update to this many times the longest that is usual for a node of its size."""
    size_limit: float = Field(100.0, ge=1)
    """How many times the median example count a node can come to count for."""

    _history: History = PrivateAttr(default_factory=History)

    @property
    def history(self) -> History:
        return self._history

    def prepare(self, bench: Workbench) -> None:
        self._history = History(seed=int(torch.randint(2**62, ())))

    def pardon(self, node: int) -> None:
        self._history.members.pop(node, None)


class Bounds:
    """One round's bounds. The defense judges the `admitted` updates, then `settle` follows."""

    def __init__(self, defense: BoundedDefense, round: Round, claim_limit: float) -> None:
        self._history, self._number = defense.history, round.number
        self._limits = Limits(defense.clip, claim_limit, defense.size_limit)
        self._census = Census(round, self._history)
        self._refused = refusals(self._census)
        self._first = self._allow([node for node in self._census.sent if node not in self._refused])
        self.admitted: Sequence[Update] = list(self._first.updates.values()) if self._first else []

    def settle(self, judged: Mapping[int, Verdict]) -> tuple[Sequence[Update], dict[int, Verdict]]:
        """Return the admitted updates as they count, and the verdicts on all that were sent.

        If the defense rejected any, the others are bounded again, as if those had never come.
        """
        accepted = [node for node, verdict in judged.items() if verdict.accepted]
        final, updates = self._first, self.admitted
        evidence = final.evidence if final else {}
        if len(accepted) < len(judged) and (final := self._allow(accepted)):
            updates = [final.updates.get(update.node, update) for update in updates]
            evidence = evidence | final.evidence
        self._remember_nodes(final)
        if final:
            self._remember_sizes(final)
        return updates, self._refused | {
            node: replace(verdict, evidence={**evidence[node], **verdict.evidence})
            for node, verdict in judged.items()
        }

    def _allow(self, nodes: Collection[int]) -> Allowance | None:
        if not nodes:
            return None
        return Allowance(self._census, self._history, self._limits, self._number, nodes)

    def _remember_nodes(self, accepted: Allowance | None) -> None:
        """A rejected node's conduct is still followed, so that it can clear itself."""
        census, updates = self._census, accepted.updates if accepted else {}
        total, members = sum(each.examples for each in updates.values()), self._history.members
        for node, member in census.members.items():
            if node in self._refused and self._refused[node].kind == VerdictKind.IDLE:
                continue
            members.pop(node, None)  # the longest silent come first
            members[node] = Member(member.conduct)
            if accepted and (update := updates.get(node)):
                pushed = census.lengths[node] * update.shortened * update.examples / total
                evidence = accepted.standings[node].evidence
                conduct = replace(member.conduct, pushed=pushed, evidence=evidence)
                members[node] = replace(accepted.members[node], conduct=conduct)
        self._history.members = dict(list(members.items())[-_MOST_MEMBERS:])

    def _remember_sizes(self, accepted: Allowance) -> None:
        census, history = self._census, self._history
        centre = census.anchor.centre(census.lengths_of(accepted.updates))
        lengths = [min(length, centre) for length in census.lengths_of(accepted.voters)]
        history.length = census.anchor.after(lengths, _LEAST_PEAK * census.ruler.norm)
        history.buffers = {k: b.anchor_after(accepted.peers) for k, b in census.buffers.items()}
        history.levelled_until, history.spread = accepted.levelled_until, accepted.spread
        moments = [each.moments for each in accepted.standings.values()]
        history.moments = moments_after(history.moments, moments)
        if inverted(history.moments):
            history.moments[1, :-1] *= -1
            for node, member in history.members.items():
                conduct = replace(member.conduct, evidence=-member.conduct.evidence)
                history.members[node] = replace(member, conduct=conduct)
        history.position, history.median_length = census.ruler.position, accepted.median_length
