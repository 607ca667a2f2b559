"""The images of a drawn federation: each node's, the server's, and those for scoring."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.population.draws import Draw
from flwr_sepal.data.datasets import Dataset, load_dataset
from flwr_sepal.nn.images import Examples
from flwr_sepal.nn.runtime import seeded

CLEAN_IMAGES, _PRETRAINING_IMAGES, _TEST_IMAGES = 100, 3000, 1000


@cache
def _dataset(folder: Path, name: str) -> Dataset:
    return load_dataset(str(folder / f"{name}.npz"), "")


def _class_shares(draw: Draw) -> Tensor:
    """Return a row for each node."""
    dice, shape = np.random.default_rng(draw.seed), (draw.nodes, draw.classes)
    if draw.skew == "iid":
        return torch.ones(shape)
    if draw.skew == "few-classes":  # dealt in turn, so that some node holds each class
        each = max(2, draw.classes // 4, -(-draw.classes // draw.nodes))
        turns = torch.arange(draw.nodes * each).view(-1, each) % draw.classes
        return torch.zeros(shape).scatter(1, torch.randperm(draw.classes)[turns], 1.0)
    return torch.tensor(dice.dirichlet([draw.skew] * draw.classes, draw.nodes)).float() + 1e-6


def _as_taken_at(site: int, images: Tensor, draw: Draw) -> Tensor:
    """Give images a site's own contrast, or its own small mark at the edge."""
    with seeded(draw.seed, "site", site):
        gamma, gain, lift, place = torch.rand(4).tolist()
    if draw.site_effect == "contrast":
        toned: Tensor = (images ** (0.6 + gamma) * (0.7 + 0.3 * gain) + 0.15 * lift).clamp(0, 1)
        return toned
    if draw.site_effect == "mark":
        side, images = draw.side // 8, images.clone()
        start = int(place * (draw.side - side))
        view = images if gamma < 0.5 else images.transpose(2, 3)
        edge = slice(side) if lift < 0.5 else slice(-side, None)
        view[..., edge, start : start + side] = 0.5 + 0.5 * gain
    return images


@dataclass(frozen=True)
class Sites:
    """No image is in two of the four. Images that no node owns look like any node's in turn."""

    nodes: list[Examples]
    clean: Examples
    pretraining: Examples
    test: Examples

    @classmethod
    def of(cls, draw: Draw, folder: Path) -> Self:
        source = _dataset(folder, draw.dataset)
        with seeded(draw.seed, "sites"):
            order = torch.randperm(source.classes)
            if draw.classes == 2:  # two of the classes against two others
                order = torch.where(order < 4, order % 2, -1)
            train, test = (Examples(s.images, order[s.labels]) for s in (source.train, source.test))
            rows, test_rows = ((s.labels >= 0).nonzero()[:, 0] for s in (train, test))
            rows, test_rows = (r[torch.randperm(len(r))] for r in (rows, test_rows))
            kept = CLEAN_IMAGES + _PRETRAINING_IMAGES
            weights = (0.8 * draw.uneven * torch.randn(draw.nodes)).exp()
            sizes = (draw.images * weights / weights.mean()).long().clamp_min(32).tolist()
            pool, nodes = rows[kept:], []
            for site, (size, shares) in enumerate(zip(sizes, _class_shares(draw), strict=True)):
                own = pool[torch.multinomial(shares[train.labels[pool]] + 1e-12, size)]
                data = _resized(train[own], draw.side)
                nodes.append(Examples(_as_taken_at(site, data.images, draw), data.labels))
        shared = [train[rows[:CLEAN_IMAGES]], train[rows[CLEAN_IMAGES:kept]]]
        shared = [_resized(each, draw.side) for each in (*shared, test[test_rows[:_TEST_IMAGES]])]
        for each in shared:
            for site in range(draw.nodes):
                part = each.images[site :: draw.nodes]
                part.copy_(_as_taken_at(site, part, draw))
        return cls(nodes, *shared)


def _resized(examples: Examples, side: int) -> Examples:
    examples = examples.to("cpu")
    images = functional.interpolate(examples.images, side, mode="bilinear", antialias=True)
    return Examples(images.clamp(0, 1).contiguous(), examples.labels)
