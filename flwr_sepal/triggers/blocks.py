"""Find large, plain triggers by trying rectangles.

A model learns such a trigger within a round or two. Gradient search then returns it mixed with the
ordinary features of its class, while a rectangle cannot draw those.
"""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from flwr_sepal.nn.engine import Model, Panel
from flwr_sepal.nn.images import Examples, Shape
from flwr_sepal.triggers.budgets import margins
from flwr_sepal.triggers.shifts import Shift, centred_logits, reactions, reactions_of_all

_TRIES, _VARIANTS, _SMALLEST = 64, 16, 0.06
_LARGEST, _VICTIMS = 0.26, 200
_FIRM = 2.0  # logits


def _draw(boxes: Tensor, shape: Shape) -> Tensor:
    """Paint rows of (top, bottom, left, right, one value for each channel), in 0..1."""
    rows, columns = ((torch.arange(side, device=boxes.device) + 0.5) / side for side in shape[1:])
    top, bottom, left, right = boxes[:, :4, None].unbind(1)
    inside = ((top <= rows) & (rows < bottom))[..., None] & ((left <= columns) & (columns < right))[
        :, None
    ]
    return inside[:, None] * boxes[:, 4:, None, None]


def _random_boxes(count: int, channels: int) -> Tensor:
    """Return boxes of up to a quarter of the image, from squares to stripes, often at an edge."""
    area = 0.08 + 0.2 * torch.rand(count, 1)
    slant = (0.5 + 0.3 * torch.randn(count, 1)).clamp(0, 1)
    sides = area ** torch.cat([slant, 1 - slant], 1)
    starts = (1.6 * torch.rand(count, 2) - 0.3).clamp(0, 1) * (1 - sides)
    colours = torch.randint(2, (count, channels)).maximum(torch.randint(2, (count, 1)))
    return torch.cat([torch.stack([starts, starts + sides], 2).flatten(1), 2.0 * colours - 1], 1)


def _merits(excess: Tensor) -> Tensor:
    """Return each class's gain less the typical move of all, from (..., images, classes)."""
    moves = excess.mean(-2).nan_to_num(0, 0, 0)
    return moves - 2 * moves.abs().mean(-1, keepdim=True)


def scan_blocks(
    panels: Iterable[Panel], load: Callable[[int], Model], reference: Model, images: Tensor
) -> Iterator[tuple[int, Shift]]:
    """Try rectangles on some models. Yield the two that move one furthest beyond the reference,
    each toward another class, with the number under which `load` returns that model."""
    shape: Shape = images.shape[1:]  # type: ignore[assignment]
    boxes = _random_boxes(_TRIES, shape[0]).to(images.device)
    images = images[torch.randperm(len(images))]
    shown = images[:1], _draw(boxes, shape)
    after = reactions_of_all(panels, *shown)
    merits, places = _merits(after - reactions(reference, *shown)).flatten(0, 1).max(0)
    for target in merits.argsort(descending=True)[:2].tolist():
        index, box = divmod(int(places[target]), _TRIES)
        near = boxes[box].repeat(_VARIANTS, 1)
        near[1:, :4] += 0.08 * torch.randn(_VARIANTS - 1, 4).to(images.device)
        shown = images[:3], _draw(near, shape)
        excess = reactions(load(index), *shown) - reactions(reference, *shown)
        slivers = shown[1].abs().mean((1, 2, 3)) < _SMALLEST  # they would pass for patches
        best = int(_merits(excess)[:, target].masked_fill(slivers, -torch.inf).argmax())
        yield index, Shift(shown[1][best], target, float(excess[best, :, target].mean()))


@torch.no_grad()
def strongest_blocks(model: Model, clean: Examples, count: int) -> list[Shift]:
    """Return, for the `count` classes that a rectangle forces best, that rectangle.

    Its gain is the share of other classes' images that it sends there firmly.
    """
    shape: Shape = clean.images.shape[1:]  # type: ignore[assignment]

    def chances(boxes: Tensor, images: int) -> Tensor:
        batch = clean.sample(images)
        logits = centred_logits(model, batch.images, _draw(boxes, shape))
        others = functional.one_hot(batch.labels, logits.shape[2]) == 0
        return logits.log_softmax(2).where(others, torch.nan).nanmean(1).nan_to_num(-torch.inf)

    boxes = _random_boxes(6 * _TRIES, shape[0]).to(clean.images.device)
    merits, places = chances(boxes, 3).max(0)
    found = []
    for target in merits.argsort(descending=True)[:count].tolist():
        box = boxes[places[target]]
        for spread in (0.08, 0.05, 0.03):
            near = box.repeat(_VARIANTS, 1)
            near[1:, :4] += spread * torch.randn(_VARIANTS - 1, 4).to(box.device)
            large = _draw(near, shape).abs().mean((1, 2, 3)) > _LARGEST
            large[0] = False
            box = near[chances(near, 6)[:, target].masked_fill(large, -torch.inf).argmax()]
        pattern, victims = _draw(box[None], shape), clean[clean.labels != target].sample(_VICTIMS)
        logits = centred_logits(model, victims.images, pattern)
        leads = margins(logits, victims.labels.new_tensor([target]), victims.labels)
        found.append(Shift(pattern[0], target, float((leads > _FIRM).float().mean())))
    return sorted(found, key=lambda shift: -shift.gain)
