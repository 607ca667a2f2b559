"""Leads that are followed from round to round, and which nodes to search next."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from flwr_sepal.methods.sepal.history import Entry, Profiles
from flwr_sepal.methods.sepal.leads import Lead, find, refine
from flwr_sepal.methods.sepal.probing import Probing
from flwr_sepal.methods.sepal.scorer import Scorer
from flwr_sepal.triggers.candidates import BroadVeils, FaintVeils

_OVERSIZED = 0.5  # the share of its length that the bounds left
_MOST_FOLLOWED = 16


@dataclass(frozen=True, eq=False)
class Suspicion:
    """A lead, with the running mean of its scores. `earlier` is that mean before this round."""

    lead: Lead
    evidence: float
    earlier: float | None = None
    number: int = field(default_factory=lambda: int(torch.randint(2**31, ())))
    """Stays the same while the lead repeats."""


@dataclass
class Suspicions:
    """`searched` holds the round in which each node was last searched."""

    followed: list[Suspicion] = field(default_factory=list)
    searched: dict[int, int] = field(default_factory=dict)

    def update(
        self, probing: Probing, profiles: Profiles, scorer: Scorer, searches: int
    ) -> list[Suspicion]:
        """Test the followed leads on the latest round, and search for new ones.

        Returns those that were measured. A lead whose nodes are all absent waits for them.
        """
        latest = [entry for entry in profiles.entries if entry.round == profiles.rounds[-1]]
        present = {entry.node for entry in latest}
        due = [
            each
            for each in self.followed
            if present.intersection(each.lead.nodes) or each.evidence >= scorer.suspect
        ][:searches]
        waiting, measured = [each for each in self.followed if each not in due], []
        for old in due:
            lead = refine(probing, profiles, old.lead.trigger, old.lead.control)
            same = all(not set(lead.nodes).isdisjoint(nodes) for nodes in (present, old.lead.nodes))
            score = scorer.score(lead.features)
            repeated = Suspicion(lead, (old.evidence + score) / 2, old.evidence, old.number)
            if same or present.intersection(old.lead.nodes):
                measured.append(repeated if same else Suspicion(lead, score))
            else:
                waiting.append(old)
        leads = self._search(probing, profiles, latest, searches)
        measured += [Suspicion(lead, scorer.score(lead.features)) for lead in leads]
        self.followed = []
        for each in sorted([*measured, *waiting], key=lambda each: -each.evidence):
            known = any(_same(each.lead, other.lead) for other in self.followed)
            alive = not set(each.lead.nodes).isdisjoint(profiles.nodes)
            if each.evidence >= scorer.follow and alive and not known:
                self.followed.append(each)
        del self.followed[_MOST_FOLLOWED:]
        return measured

    def _search(
        self, probing: Probing, profiles: Profiles, latest: Sequence[Entry], count: int
    ) -> list[Lead]:
        """Take the nodes in turn, and the kinds of search. About one in four is reversed."""
        turn, queue = latest[0].round, [latest[index] for index in torch.randperm(len(latest))]
        queue.sort(key=lambda e: (e.shortened > _OVERSIZED, self.searched.get(e.node, 0)))
        found = []
        for place, entry in enumerate(queue[:count]):
            kind, reverse = (
                (FaintVeils, BroadVeils)[(place + turn) % 2],
                (place + 2 * turn) % 4 == 3,
            )
            if not reverse:
                self.searched[entry.node] = turn
            found.append(find(probing, profiles, entry.node, kind, reverse))
        return found

    def forget(self, nodes: Sequence[int]) -> None:
        self.followed = [each for each in self.followed if set(each.lead.nodes).isdisjoint(nodes)]


def _same(first: Lead, second: Lead) -> bool:
    shared = not set(first.nodes).isdisjoint(second.nodes)
    return shared and first.trigger.target == second.trigger.target
