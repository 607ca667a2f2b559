"""A confirmed trigger, and the nodes that are excluded for it."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from flwr_sepal.defense import Verdict
from flwr_sepal.methods.sepal import verdicts
from flwr_sepal.methods.sepal.history import Profiles
from flwr_sepal.methods.sepal.leads import GROUP, Lead
from flwr_sepal.methods.sepal.probing import Probing
from flwr_sepal.triggers.candidates import resumed
from flwr_sepal.triggers.recovered import RecoveredTrigger
from flwr_sepal.triggers.search import search

_BAR, _SCATTERS = 0.4, 8.0  # of the signature's reaction, and of the bystanders' lower quartile
_TRACKING = 3, 6  # steps, and probes in each
_RENEWAL = 0.3  # of the signature, by each round's updates that teach the trigger


@dataclass(eq=False)
class Case:
    """`signature` is the mean update of the nodes that teach the trigger.

    `strikes` counts, for each excluded node, the clean updates that it has yet to send. `since`
    holds the round from which a node's updates are retracted, and outlasts its exclusion.
    `bystanders` are some free nodes that are indifferent to the trigger. It has proved
    `ordinary` if even they all teach it.
    """

    trigger: RecoveredTrigger
    signature: Tensor
    strikes: dict[int, int] = field(default_factory=dict)
    since: dict[int, int] = field(default_factory=dict)
    bystanders: list[int] = field(default_factory=list)
    ordinary: bool = False

    @classmethod
    def of(cls, lead: Lead, profiles: Profiles, probation: int) -> Self:
        signature = profiles.of(lead.nodes).mean(0)
        return cls(lead.trigger, signature, dict.fromkeys(lead.nodes, probation))

    def judge(
        self, probing: Probing, profiles: Profiles, probation: int, excluded: Collection[int]
    ) -> dict[int, Verdict]:
        """Return verdicts on the latest round's updates. `excluded` nodes are no bystanders."""
        scores = self._scores(probing, profiles, excluded)
        accused = self.strikes.keys() - self.since.keys()
        for node, mean in zip(profiles.nodes, (profiles.means @ scores).tolist(), strict=True):
            if mean >= 1 and node not in self.since:
                self.strikes.setdefault(node, min(probation, int(mean)))
        judged = {}
        for entry, score in zip(profiles.entries, scores.tolist(), strict=True):
            if entry.round == profiles.rounds[-1]:
                strikes = self.strikes.get(entry.node, 0)
                judged[entry.node] = verdicts.measured(
                    self.trigger, score, score >= 1 or strikes > 0
                )
                served = entry.node not in accused and entry.node in self.since
                self.strikes[entry.node] = min(
                    probation, strikes + (int(score) if score >= 1 else -served)
                )
        self.strikes = {node: left for node, left in self.strikes.items() if left > 0}
        for node in self.strikes.keys() - self.since.keys():
            self.since[node] = _onset(node, profiles, scores)
        if (teaching := profiles.latest & (scores >= 1)).any():
            self.signature = self.signature.lerp(profiles.changes[teaching].mean(0), _RENEWAL)
        return judged

    def _scores(self, probing: Probing, profiles: Profiles, excluded: Collection[int]) -> Tensor:
        """Return each entry's reaction over the bar that excludes it.

        The trigger is tuned every other round, since the model and the attackers both move.
        """
        slope = probing.slope(self.trigger)
        # A retraction blunts the updates that it took out. The same nodes' newer ones still tell.
        rivals = [self.signature.to(slope.device), profiles.of(list(self.strikes)).mean(0)]
        self.signature = max(rivals, key=lambda each: float((each @ slope).nan_to_num(-math.inf)))
        sizes = (profiles.means @ profiles.along(slope)).abs()
        ranked = [profiles.nodes[index] for index in sizes.argsort().tolist()]
        self.bystanders = [node for node in ranked if node not in excluded][:GROUP]
        if not self.bystanders:
            return torch.zeros(len(profiles.entries))
        references = profiles.of(self.bystanders)
        self.ordinary = bool(0 < _BAR * (self.signature @ slope) < (references @ slope).min())
        whiten = probing.whitener(references)
        if profiles.rounds[-1] % 2:
            novel = whiten(self.signature - references.mean(0))
            contrast = probing.contrast(profiles.as_update(novel))
            veils = resumed([self.trigger], probing.classifier.device)
            search(veils, contrast, contrast.examples, *_TRACKING)
            self.trigger = veils.trigger(0)
            slope = probing.slope(self.trigger)
        slope = whiten(slope)
        reactions = profiles.along(slope)
        free = torch.tensor([entry.node not in excluded for entry in profiles.entries])
        level = float(self.signature @ slope)
        noise = _SCATTERS * float(reactions[free].abs().quantile(0.25))
        if not level > noise:  # the trigger no longer tells even its own teachers from the rest
            return torch.zeros_like(reactions)
        return reactions / max(_BAR * level, noise)


def _onset(node: int, profiles: Profiles, scores: Tensor) -> int:
    """Return the first round in which a node showed the trigger, or 0 if it always has."""
    own = [(e.round, s) for e, s in zip(profiles.entries, scores, strict=True) if e.node == node]
    first = next((number for number, score in own if score >= 0.5), 0)
    return first if own and first > own[0][0] else 0
