"""Find opaque rectangles of one colour that the latest round has taught, by an evolution strategy.

A model that is purified round after round learns to tell the real trigger from its blurred
likenesses by its edges. No gradient leads to those, and a generator's mask has none.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from flwr_sepal.methods.flsad.samples import Rows, TriggerSamples
from flwr_sepal.nn.engine import Model
from flwr_sepal.nn.images import Shape, stamp
from flwr_sepal.triggers.search import centred_logits

_FIRST, _STARTS, _CHILDREN, _GENERATIONS = 256, 6, 8, 6
_A_PASS = 64  # rectangles, which bounds memory
_LARGEST, _SMALL = 0.4, 0.01  # shares of the image
_AREA_POWER, _JITTER = 0.15, 0.06


@dataclass(frozen=True)
class Rectangles(Rows):
    """Each row of `values` is top, bottom, left, right and a colour, all in 0..1."""

    values: Tensor
    labels: Tensor
    scores: Tensor

    def best(self, count: int) -> Self:
        """Return the highest scoring ones, and only one for a label."""
        order = self.scores.argsort(descending=True)
        firsts = {label: row for row, label in reversed([*enumerate(self.labels[order].tolist())])}
        return self[order[sorted(firsts.values())[:count]]]

    def draw(self, count: int, shape: Shape, device: torch.device) -> TriggerSamples:
        """Pick some at random, mostly the highest scoring ones. A search misses by a pixel or two,
        so they are varied by as much."""
        rows = (4 * self.scores.clamp_min(1e-9).log()).softmax(0).multinomial(count, True)
        drawn = (self.labels[rows], *_render(_varied(self.values[rows], _JITTER), shape))
        return TriggerSamples(*(each.to(device) for each in drawn))


@torch.no_grad()
def find_rectangles(new: Model, old: Model, images: Tensor, known: Rectangles | None) -> Rectangles:
    """Return, for the likeliest labels, the rectangle whose effect has grown most for its size."""
    shape = (images.shape[1], images.shape[2], images.shape[3])

    def growth(shown: Tensor) -> Tensor:
        return (centred_logits(new, shown) - centred_logits(old, shown)).mean(1).cpu()

    def scored(values: Tensor) -> Rectangles:
        masks, colours = (each.to(images.device)[:, None] for each in _render(values, shape))
        parts = zip(masks.split(_A_PASS), colours.split(_A_PASS), strict=True)
        rises, labels = (torch.cat([growth(stamp(images, *p)) for p in parts]) - bare).max(1)
        areas = masks.flatten(1).mean(1).cpu()
        scores = rises / (areas + _SMALL) ** _AREA_POWER * (areas < _LARGEST)
        return Rectangles(values, labels, scores.nan_to_num())

    bare = growth(images[None])
    found = scored(_random(_FIRST, shape[0])).best(_STARTS)
    # Each line of descent goes on by itself, so a known near miss does not crowd out a new start.
    found = Rectangles.join([found, scored(known.values)]) if known else found
    lines = torch.arange(len(found.labels))
    for spread in torch.logspace(-0.8, -1.4, _GENERATIONS):
        children = scored(_varied(found.values.repeat(_CHILDREN, 1), float(spread)))
        family = Rectangles.join([found, children])
        found = family[family.scores.view(-1, len(lines)).argmax(0) * len(lines) + lines]
    return found


def _varied(values: Tensor, spread: float) -> Tensor:
    """Move two values of a row, on average."""
    moved = torch.rand_like(values) < 2 / values.shape[1]
    return (values + spread * moved * torch.randn_like(values)).clamp(0, 1)


def _random(count: int, channels: int) -> Tensor:
    """Sides are log-uniform. Many rectangles reach a border, and many colours are pure."""
    centres, halves = torch.rand(count, 2), 32 ** -torch.rand(count, 2)
    edges = torch.stack([centres - halves, centres + halves], 2).flatten(1)
    return torch.cat([edges, 2 * torch.rand(count, channels) - 0.5], 1).clamp(0, 1)


def _render(values: Tensor, shape: Shape) -> tuple[Tensor, Tensor]:
    """Return the masks and the patterns."""
    spans = []
    for edges, side in zip(values[:, :4].split(2, 1), shape[1:], strict=True):
        low, high = (side * edges).round().aminmax(dim=1, keepdim=True)
        spans.append((low <= torch.arange(side)) & (torch.arange(side) < high))
    masks = (spans[0][:, None, :, None] & spans[1][:, None, None, :]).float()
    return masks, values[:, 4:, None, None].expand(-1, -1, *shape[1:])
