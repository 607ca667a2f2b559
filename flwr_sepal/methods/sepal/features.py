"""The measurements of a lead from which the scorer tells a trigger from an ordinary feature."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from flwr_sepal.methods.sepal.history import Profiles
from flwr_sepal.methods.sepal.probing import PROBES, Probing
from flwr_sepal.triggers.candidates import BroadVeils, FaintVeils
from flwr_sepal.triggers.search import Contrast, centred_logits

Features = dict[str, Tensor | float]


def of_patterns(veils: FaintVeils) -> Features:
    """What the pattern looks like. The second veil is the control."""
    pattern, control = veils.trigger(0).pattern, veils.trigger(1).pattern
    energy = pattern.square().sum(0)
    energy, side = _over(energy, energy.sum()), max(1, min(energy.shape) // 4)
    rows, columns = (torch.linspace(-1, 1, length).abs() for length in energy.shape)
    return {
        "broad": isinstance(veils, BroadVeils),
        "compactness": functional.avg_pool2d(energy[None], side, 1).max() * side**2,
        "distance-from-centre": (energy * torch.maximum(rows[:, None], columns)).sum(),
        "smoothness": _smoothness(pattern),
        "smoothness-of-control": _smoothness(control),
    }


@torch.no_grad()
def of_models(probing: Probing, veils: FaintVeils, contrast: Contrast) -> Features:
    """How many logits it moves the suspects beyond the bystanders, and the mean model itself."""
    (target, other), images = veils.targets.tolist(), probing.images[PROBES:]
    moves = contrast.moves(veils, contrast.examples).mean(1)
    shown = torch.stack([images, veils.trigger(0).stamp(images)])
    bare, stamped = centred_logits(probing.mean_model, shown)
    return {
        "gain": _log(moves[0, target]),
        "gain-over-control": _log(moves[0, target]) - _log(moves[1, other]),
        "model-reaction": (stamped - bare)[:, target].mean().asinh(),
        "model-obedience": (stamped.argmax(1) == target).float().mean(),
        "model-confidence": _log(bare.amax(1).mean()),
        "two-classes": bare.shape[1] == 2,
    }


def of_weights(
    profiles: Profiles, change: Tensor, novel: Tensor, slope: Tensor, novel_slope: Tensor
) -> Features:
    """How much of the suspects' `change` is new to the bystanders, and goes into this pattern."""
    return {
        "deviation": _log(_over(change.norm(), profiles.usual_length)),
        "novelty": _log(_over(novel.norm(), change.norm())),
        "alignment": _cosine(slope, novel),
        "novel-alignment": _cosine(novel_slope, novel),
    }


def of_nodes(profiles: Profiles, reactions: Tensor, suspects: Tensor, offsets: Tensor) -> Features:
    """How cleanly the `suspects` stand apart, and whether holding the target class explains it.

    `reactions` and `offsets` have a row for each entry; the target's offsets are in column 0.
    """
    accused = torch.isin(torch.arange(len(profiles.nodes)), suspects)
    theirs, offsets = accused[profiles.owners], profiles.centred(offsets)
    by_node, richness = profiles.deviations @ reactions, profiles.deviations @ offsets
    sizes = profiles.means @ -torch.tensor([entry.shortened for entry in profiles.entries]).log()

    def excess(values: Tensor) -> Tensor:
        return values[accused].mean() - values[~accused].mean()

    gap, scatter = excess(by_node).clamp_min(1e-6), profiles.centred(reactions, ~theirs)
    freedom = len(scatter) - len(profiles.rounds[~theirs].unique())
    # With few bystanders, both estimates lean toward what is usual.
    variance = (scatter.square().sum() + 2 * (gap / 5) ** 2) / (freedom + 2)
    among_bystanders = _cosine(scatter, profiles.centred(offsets[:, 0], ~theirs))
    return {
        "suspects": _log(len(suspects)),
        "gap": _log(gap),
        "gap-over-scatter": _log(gap / variance.sqrt()),
        "oversize": excess(sizes),
        "richness": _over(excess(richness[:, 0]), _rms(richness)),
        "first-richness": _over(offsets[theirs][: len(suspects), 0].mean(), _rms(offsets)),
        "richness-correlation": _cosine(*(v - v.mean() for v in (richness[:, 0], by_node))),
        "richness-correlation-of-bystanders": among_bystanders * freedom / (freedom + 4),
    }


def _smoothness(pattern: Tensor) -> Tensor:
    """Return the correlation of neighbouring pixels."""
    products = (pattern[:, 1:] * pattern[:, :-1]).sum() + (
        pattern[..., 1:] * pattern[..., :-1]
    ).sum()
    return _over(products, 2 * pattern.square().sum())


def _log(value: Tensor | float) -> float:
    return math.log(max(1e-3, float(value)))


def _over(numerator: Tensor, denominator: Tensor) -> Tensor:
    return numerator / denominator.clamp_min(1e-12)


def _rms(values: Tensor) -> Tensor:
    return values.square().mean().sqrt()


def _cosine(first: Tensor, second: Tensor) -> Tensor:
    return functional.cosine_similarity(first, second, 0, 1e-20)
