"""The measurements of a lead from which the scorer tells a trigger from an ordinary feature."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from flwr_sepal.methods.sepal.history import Profiles
from flwr_sepal.methods.sepal.probing import PROBES, Probing
from flwr_sepal.nn.whitening import Whitener
from flwr_sepal.triggers.candidates import FaintVeils
from flwr_sepal.triggers.search import Contrast, centred_logits

Features = dict[str, Tensor | float]


def of_pattern(pattern: Tensor) -> Features:
    """What the pattern looks like. Its smoothness is the correlation of neighbouring pixels."""
    energy = pattern.square().sum(0)
    shares, side = _over(energy, energy.sum()), max(1, min(energy.shape) // 4)
    rows, columns = (torch.linspace(-1, 1, length).abs() for length in energy.shape)
    down, across = pattern[:, 1:] * pattern[:, :-1], pattern[..., 1:] * pattern[..., :-1]
    return {
        "compactness": functional.avg_pool2d(shares[None], side, 1).max() * side**2,
        "distance-from-centre": (shares * torch.maximum(rows[:, None], columns)).sum(),
        "smoothness": _over(down.sum() + across.sum(), 2 * energy.sum()),
        "peakedness": _log(_over(pattern.pow(4).mean(), pattern.square().mean() ** 2)),
    }


@torch.no_grad()
def of_models(probing: Probing, veils: FaintVeils, contrast: Contrast) -> Features:
    """How many logits it moves the suspects beyond the bystanders, and the mean model itself.

    The second veil is the control.
    """
    (target, other), images = veils.targets.tolist(), probing.images[PROBES:]
    moves, trigger = contrast.moves(veils, contrast.examples).mean(1), veils.trigger(0)
    shown = torch.stack([images, trigger.stamp(images), trigger.stamp(images, -1)])
    bare, stamped, negated = centred_logits(probing.mean_model, shown)
    gain, shift = moves[0, target].clamp_min(1e-6), (stamped - bare).mean(0)
    return {
        "two-classes": len(shift) == 2,
        "gain": _log(gain),
        "gain-over-control": _log(gain) - _log(moves[1, other]),
        "gain-over-bare": _log(_over(gain, _rms(contrast.bare))),
        "runner-up": moves[0].roll(-target)[1:].max() / gain,
        "model-reaction": shift[target].asinh(),
        "reversed-reaction": _over((negated - bare)[:, target].mean(), _rms(shift)),
        "model-obedience": (stamped.argmax(1) == target).float().mean(),
    }


def of_weights(whiten: Whitener, change: Tensor, novel: Tensor, slope: Tensor) -> Features:
    """How much of the suspects' `change` is new to the bystanders, and goes into this pattern."""
    largest = whiten.largest_layer
    return {
        "novelty": _log(_over(novel.norm(), change.norm())),
        "largest-novelty": _log(_over(novel[largest].norm(), change[largest].norm())),
        "plain-alignment": _cosine(slope, change),
        "novel-alignment": _cosine(whiten(slope), novel),
        "largest-alignment": _cosine(slope[largest], novel[largest]),
    }


def of_nodes(profiles: Profiles, reactions: Tensor, suspects: Tensor, offsets: Tensor) -> Features:
    """How cleanly the `suspects` stand apart, and whether holding the target class explains it.

    `reactions` and `offsets` have a row for each entry; the target's offsets are in column 0.
    """
    accused = torch.isin(torch.arange(len(profiles.nodes)), suspects)
    theirs, offsets = accused[profiles.owners], profiles.centred(offsets)
    by_node, richness = profiles.deviations @ reactions, profiles.deviations @ offsets
    sizes = profiles.means @ -torch.tensor([entry.shortened for entry in profiles.entries]).log()
    lengths = profiles.sketch.norm(dim=1)

    def excess(values: Tensor) -> Tensor:
        return values[accused].mean() - values[~accused].mean()

    gap, scatter = excess(by_node).clamp_min(1e-6), profiles.centred(reactions, ~theirs)
    freedom = len(scatter) - len(profiles.rounds[~theirs].unique())
    # With few bystanders, the estimate leans toward what is usual.
    variance = (scatter.square().sum() + 2 * (gap / 5) ** 2) / (freedom + 2)
    return {
        "suspects": _log(len(suspects)),
        "bystanders": _log(len(profiles.nodes) - len(suspects)),
        "gap": _log(gap),
        "gap-over-scatter": _log(gap / variance.sqrt()),
        "oversize": excess(sizes),
        "length": _log(_over(lengths[theirs].mean(), lengths[~theirs].mean())),
        "disagreement": profiles.disagreement,
        "skew": _log(_over(_rms(richness), _rms(offsets))),
        "richness": _over(excess(richness[:, 0]), _rms(richness)),
        "richness-correlation": _cosine(*(v - v.mean() for v in (richness[:, 0], by_node))),
    }


def _log(value: Tensor | float) -> float:
    return math.log(max(1e-3, float(value)))


def _over(numerator: Tensor, denominator: Tensor) -> Tensor:
    return numerator / denominator.clamp_min(1e-12)


def _rms(values: Tensor) -> Tensor:
    return values.square().mean().sqrt()


def _cosine(first: Tensor, second: Tensor) -> Tensor:
    return functional.cosine_similarity(first, second, 0, 1e-20)
