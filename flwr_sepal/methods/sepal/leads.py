"""Recover a pattern that some nodes teach and others do not, and measure it."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from flwr_sepal.methods.sepal import features
from flwr_sepal.methods.sepal.history import Profiles
from flwr_sepal.methods.sepal.probing import Probing
from flwr_sepal.triggers.candidates import FaintVeils, resumed
from flwr_sepal.triggers.recovered import RecoveredTrigger
from flwr_sepal.triggers.search import search

GROUP = 5
"""The most nodes that stand for those that react, or for the bystanders."""

_STARTS = 10
_SURVEY, _PURSUIT, _REFINEMENT = (3, 3), (4, 4), (6, 6)  # steps, and probes in each


@dataclass(frozen=True, eq=False)
class Lead:
    """A pattern that may be a trigger, and the `nodes` that teach it.

    `control` is the best pattern for another class, which shows what ordinary features achieve.
    """

    trigger: RecoveredTrigger
    control: RecoveredTrigger
    nodes: list[int]
    features: dict[str, float]


def find(
    probing: Probing, profiles: Profiles, node: int, kind: type[FaintVeils], reverse: bool = False
) -> Lead:
    """Search what a node teaches, and the half of the others that is least like it does not.

    Where most nodes attack, that half teaches the trigger too. The `reverse` search finds it.
    """
    index, classifier = profiles.nodes.index(node), probing.classifier
    directions = functional.normalize(profiles.deviations @ profiles.sketch)
    likeness = (directions @ directions[index]).index_fill(0, torch.tensor(index), 2)
    unlike = likeness.argsort()[: min(GROUP, len(profiles.nodes) // 2)]
    keen, calm = (unlike, torch.tensor([index])) if reverse else (torch.tensor([index]), unlike)
    whiten = probing.whitener(profiles.mixed(profiles.means[calm]))
    starts = min(_STARTS, classifier.classes)
    change = profiles.contrast(keen, calm)
    contrast = probing.contrast(profiles.as_update(whiten(change)), starts)
    veils = kind(torch.arange(starts, device=classifier.device), classifier.shape)
    for schedule in (_SURVEY, _PURSUIT):
        merits = search(veils, contrast, contrast.examples, *schedule)
        veils = veils[merits.argsort(descending=True)[:2]]
    return refine(probing, profiles, veils.trigger(0), veils.trigger(1))


def refine(
    probing: Probing, profiles: Profiles, trigger: RecoveredTrigger, control: RecoveredTrigger
) -> Lead:
    """Search on, in the nodes that react most to a pattern against those that react least.

    Averaging cancels what is peculiar to each node, so a trigger comes out purer.
    """
    keen, calm = split(profiles.deviations @ profiles.along(probing.slope(trigger)))
    # Those that react least of all are poor in the target class, and would flatter any pattern.
    keen, calm = keen[:GROUP], calm[max(0, min(len(calm) // 3, len(calm) - GROUP)) :][:GROUP]
    whiten = probing.whitener(profiles.mixed(profiles.means[calm]))
    change = profiles.contrast(keen, calm)
    novel = whiten(change)
    contrast = probing.contrast(profiles.as_update(novel))
    veils = resumed([trigger, control], probing.classifier.device)
    search(veils, contrast, contrast.examples, *_REFINEMENT)
    trigger, slope = veils.trigger(0), probing.slope(veils.trigger(0))
    reactions = profiles.along(slope)
    suspects, _ = split(profiles.deviations @ reactions)
    offsets = probing.class_offsets(profiles.changes).roll(-int(veils.targets[0]), 1)
    measured = (
        features.of_pattern(trigger.pattern)
        | features.of_models(probing, veils, contrast)
        | features.of_weights(whiten, change, novel, slope)
        | features.of_nodes(profiles, reactions, suspects, offsets)
    )
    nodes = [profiles.nodes[index] for index in suspects.tolist()]
    return Lead(trigger, veils.trigger(1), nodes, {k: float(v) for k, v in measured.items()})


def split(values: Tensor) -> tuple[Tensor, Tensor]:
    """Cut values in two by Otsu's rule. Return the indices of each side, the outermost first."""
    ranked, order = values.sort()
    below, sums = torch.arange(1, len(values)), ranked.cumsum(0)[:-1]
    above = len(values) - below
    cut = 1 + int((below * above * ((ranked.sum() - sums) / above - sums / below) ** 2).argmax())
    return order[cut:].flip(0), order[:cut]
