"""The measurements of a lead from which the scorer tells a trigger from an ordinary feature."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from flwr_sepal.methods.sepal.history import Profiles
from flwr_sepal.methods.sepal.probing import PROBES, Probing
from flwr_sepal.triggers.candidates import BroadVeils, FaintVeils
from flwr_sepal.triggers.recovered import RecoveredTrigger
from flwr_sepal.triggers.search import Contrast, centred_logits

Features = dict[str, Tensor | float]


def of_patterns(veils: FaintVeils, first: RecoveredTrigger) -> Features:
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
        "peakedness": _log(_over(pattern.pow(4).mean(), pattern.square().mean() ** 2)),
        "brightening": _over(pattern.mean(), _rms(pattern)),
        "stability": _cosine(pattern.flatten(), first.pattern.flatten()),
        "likeness-to-control": _cosine(pattern.flatten(), control.flatten()),
        "overlap-with-control": _cosine(energy.flatten(), control.square().sum(0).flatten()),
    }


@torch.no_grad()
def of_models(probing: Probing, veils: FaintVeils, contrast: Contrast) -> Features:
    """How many logits it moves the suspects beyond the bystanders, and the mean model itself."""
    (target, other), images = veils.targets.tolist(), probing.images[PROBES:]
    each = contrast.moves(veils, contrast.examples)
    moves, trigger = each.mean(1), veils.trigger(0)
    shown = torch.stack([images, *(trigger.stamp(images, strength) for strength in (1, 2.5, -1))])
    bare, stamped, strong, reversed = centred_logits(probing.mean_model, shown)
    gain, rest = moves[0, target].clamp_min(1e-6), moves[0].roll(-target)[1:]
    blur = (stamped - bare).mean(0).roll(-target)
    return {
        "real-probes": bool(probing.clean),
        "evenness": _over(each[0, :, target].std(), gain),
        "gain-on-blobs": each[0, :PROBES, target].mean() / gain,
        "runner-up": rest.max() / gain,
        "loser": rest.min() / gain,
        "scatter": _over(_rms(each[0] - moves[0]), gain),
        "gain-over-bare": _log(_over(gain, _rms(contrast.bare))),
        "bare": _over(contrast.bare[:, target].mean(), gain),
        "strong-obedience": (strong.argmax(1) == target).float().mean(),
        "strong-reaction": _over((strong - bare)[:, target].mean(), bare.amax(1).mean()),
        "reversed-reaction": _over((reversed - bare)[:, target].mean(), _rms(blur)),
        "model-runner-up": _over(blur[0] - blur[1:].max(), bare.amax(1).mean()),
        "model-over-gain": (blur[0] / gain).asinh(),
        "strong-change": (strong.argmax(1) != bare.argmax(1)).float().mean(),
        "gain": _log(moves[0, target]),
        "gain-over-control": _log(moves[0, target]) - _log(moves[1, other]),
        "model-reaction": (stamped - bare)[:, target].mean().asinh(),
        "model-obedience": (stamped.argmax(1) == target).float().mean(),
        "model-confidence": _log(bare.amax(1).mean()),
        "two-classes": bare.shape[1] == 2,
    }


def of_weights(
    probing: Probing,
    profiles: Profiles,
    change: Tensor,
    novel: Tensor,
    slope: Tensor,
    novel_slope: Tensor,
) -> Features:
    """How much of the suspects' `change` is new to the bystanders, and goes into this pattern."""
    sizes = [shape.numel() for shape in probing.shapes]
    layers = [row for row, shape in enumerate(probing.shapes) if len(shape) > 1] or [0]
    parts, novels, slopes, changes = (
        v.split(sizes) for v in (slope * change, novel, slope, change)
    )
    total = (slope @ change).abs()
    early = max(layers, key=lambda row: sizes[row])
    return {
        "slope-novelty": _log(_over(novel_slope.norm(), slope.norm())),
        "plain-alignment": _cosine(slope, change),
        "novel-share": _over(slope @ novel, total),
        "first-share": _over(parts[layers[0]].sum(), total),
        "last-share": _over(parts[layers[-1]].sum(), total),
        "first-alignment": _cosine(slopes[layers[0]], novels[layers[0]]),
        "last-alignment": _cosine(slopes[layers[-1]], novels[layers[-1]]),
        "largest-alignment": _cosine(slopes[early], novels[early]),
        "largest-novelty": _log(_over(novels[early].norm(), changes[early].norm())),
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

    lengths = profiles.sketch.norm(dim=1)

    def excess(values: Tensor) -> Tensor:
        return values[accused].mean() - values[~accused].mean()

    gap, scatter = excess(by_node).clamp_min(1e-6), profiles.centred(reactions, ~theirs)
    freedom = len(scatter) - len(profiles.rounds[~theirs].unique())
    # With few bystanders, both estimates lean toward what is usual.
    variance = (scatter.square().sum() + 2 * (gap / 5) ** 2) / (freedom + 2)
    among_bystanders = _cosine(scatter, profiles.centred(offsets[:, 0], ~theirs))
    return {
        "suspects": _log(len(suspects)),
        "bystanders": _log(len(profiles.nodes) - len(suspects)),
        "bystanders-reaction": (reactions[~theirs].mean() / gap).asinh(),
        "separation": (by_node[accused].min() - by_node[~accused].max()) / gap,
        "length": _log(_over(lengths[theirs].mean(), lengths[~theirs].mean())),
        "skew": _log(_over(_rms(richness), _rms(offsets))),
        "poverty": _over(richness[accused, 1:].mean(0).min(), _rms(richness)),
        "other-richness": _over(richness[accused, 1:].mean(0).max(), _rms(richness)),
        "agreement": _over(profiles.centred(profiles.sketch).norm(), profiles.sketch.norm()),
        "gap": _log(gap),
        "gap-over-scatter": _log(gap / variance.sqrt()),
        "oversize": excess(sizes),
        "richness": _over(excess(richness[:, 0]), _rms(richness)),
        "first-richness": _over(offsets[theirs][: len(suspects), 0].mean(), _rms(offsets)),
        "richness-correlation": _cosine(*(v - v.mean() for v in (richness[:, 0], by_node))),
        "richness-correlation-of-bystanders": among_bystanders * freedom / (freedom + 4),
    }


def of_rounds(profiles: Profiles, before: Tensor, after: Tensor, suspects: Tensor) -> Features:
    """Whether the suspects show it in every round. The reactions are from `before` the pattern was
    refined on the latest round, and from `after`."""
    theirs = torch.isin(profiles.owners, suspects)
    before, after = profiles.centred(before), profiles.centred(after)
    own, last = after[theirs], theirs & (profiles.rounds == profiles.rounds[theirs].max())
    level, noise = _rms(own), _rms(before[~theirs])
    return {
        "sightings": _log(len(own)),
        "rounds": _log(len(profiles.rounds.unique())),
        "weakest": _over(own.min(), level),
        "steadiness": _over(own.mean(), level),
        "first-sighting": _over(own[0], level),
        "latest": _over(after[last].mean(), level),
        "replication": _over(before[last].mean(), noise).asinh(),
        "growth": _over(after[theirs].mean(), before[theirs].mean().abs()).asinh(),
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
