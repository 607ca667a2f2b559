"""Weigh a round's nodes by their conduct, and by what their updates look like at first sight.

An update is *contrary* if it opposes a united majority, or blunts the output layer while most do
not. Reversed ones do, but so do those of sites with other classes. Which of the two a federation
has shows when contrary nodes come back: their mean response is its `precedent`.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median_high, median_low

import torch
from torch import Tensor

from flwr_sepal.defense.conduct import CLEAR, CLIMBING, DOUBTED, MOST_A_ROUND, Conduct

_IGNORED, _ACCUSED = 0.3, 0.45  # sums of responses
_SLIGHT = 0.03  # a cosine
_LEARNING = 0.15  # the share of the precedent that each response replaces
_LEAST_WEIGHT = 0.01


@dataclass(frozen=True)
class Standing:
    """How an update stands with the round's others."""

    weight: float
    """The share of its example count that it keeps."""
    supported: bool
    """Whether the others point its way, or it both sharpens the model and restores."""
    contrary: bool
    reversed: bool
    """Whether it has climbed for so long that it may be told so."""


def first_precedent(two_classes: bool) -> float:
    """Between two classes, honest sites often oppose each other."""
    return -_SLIGHT if two_classes else _SLIGHT / 2


def precedent_after(precedent: float, conducts: Iterable[Conduct]) -> float:
    for each in conducts:
        if each.contrary and each.response is not None:
            precedent += _LEARNING * (min(each.response, MOST_A_ROUND) - precedent)
    return precedent


def standings(
    conducts: Mapping[int, Conduct], absent: Sequence[Conduct], precedent: float
) -> dict[int, Standing]:
    """Weigh each node by how much more it climbs than the median node, the `absent` included.

    Honest nodes climb too while a new network leaves the saddle that it starts on, but they sharpen
    it, or agree. While reversed and honest updates cancel, the model stands still and shows
    nothing, so a contrary node is set aside if its record and the precedent together say so.
    The latest to have taken part come last in `absent`.
    """
    everyone = *conducts.values(), *absent
    common = max(0.0, median_high(each.climb for each in everyone))
    excess = {node: each.climb - common for node, each in conducts.items()}
    peers = [node for node in conducts if excess[node] < DOUBTED] or list(conducts)
    agreement = _agreements({node: each.direction for node, each in conducts.items()}, peers)
    unity = median_low(agreement[peer] for peer in peers)
    lately = *conducts.values(), *absent[-len(conducts) :]
    most_blunt = _most_blunt(everyone) or _most_blunt(lately)
    precedent = min(CLEAR, precedent_after(precedent, conducts.values()))
    found = {}
    for node, conduct in conducts.items():
        agrees, opposes = agreement[node] > CLEAR, min(-agreement[node], unity) > CLEAR
        sharpens, blunts = conduct.sharpening > _SLIGHT, conduct.sharpening < -_SLIGHT
        contrary = opposes if most_blunt else blunts or (opposes and not sharpens)
        trains = (agrees and unity > -CLEAR and not contrary) or (sharpens and not opposes)
        accused = excess[node] > (CLIMBING if conduct.accused else _ACCUSED)
        weight = (_IGNORED - excess[node]) / (_IGNORED - DOUBTED)
        if trains and not accused:
            weight = 1.0
        first_bar = 0 if opposes else _SLIGHT
        bar = first_bar if conduct.response is None else CLEAR
        if contrary and precedent + conduct.climb > bar:
            weight = 0.0
        weight = min(max(weight, _LEAST_WEIGHT), 1.0)
        named = accused and not (sharpens or agrees)
        supported = weight == 1 and (agrees or (sharpens and conduct.restores))
        found[node] = Standing(weight, supported, contrary, named)
    return found


def _most_blunt(conducts: Iterable[Conduct]) -> bool:
    """Training does that too, to a model that is sure and wrong, as a new one with norms can be."""
    return median_low(each.sharpening for each in conducts) < -_SLIGHT


def _agreements(directions: Mapping[int, Tensor], peers: list[int]) -> dict[int, float]:
    """Return each direction's median cosine with those of the other peers."""
    rows = torch.stack(list(directions.values())) @ torch.stack([directions[p] for p in peers]).T
    return {
        node: median_high([c for peer, c in zip(peers, row, strict=True) if peer != node] or [0.0])
        for node, row in zip(directions, rows.tolist(), strict=True)
    }
