"""Find large, plain triggers by trying rectangles.

Gradient search returns such a trigger mixed with the ordinary features of its class, while a
rectangle cannot draw those.
"""

import torch
from torch import Tensor
from torch.nn import functional

from flwr_sepal.nn.engine import Model
from flwr_sepal.nn.images import Examples, stamp
from flwr_sepal.triggers.recovered import RecoveredTrigger
from flwr_sepal.triggers.search import centred_logits, margins

_TRIES, _VARIANTS = 384, 16
_LARGEST, _VICTIMS = 0.26, 200
_FIRM = 2.0  # logits


def _masks(boxes: Tensor, images: Tensor) -> Tensor:
    """A box is a row of (top, bottom, left, right, one value for each channel), in 0..1."""
    sides = images.shape[2:]
    rows, columns = ((torch.arange(side, device=boxes.device) + 0.5) / side for side in sides)
    top, bottom, left, right = boxes[:, :4, None].unbind(1)
    down, across = (top <= rows) & (rows < bottom), (left <= columns) & (columns < right)
    return (down[:, None, :, None] & across[:, None, None]).float()


def _logits(model: Model, boxes: Tensor, images: Tensor) -> Tensor:
    shown = stamp(images, _masks(boxes, images)[:, None], boxes[:, None, 4:, None, None])
    return centred_logits(model, shown)


def _random_boxes(count: int, channels: int) -> Tensor:
    """Return boxes of up to a quarter of the image, from squares to stripes, often at an edge."""
    area = 0.08 + 0.2 * torch.rand(count, 1)
    slant = (0.5 + 0.3 * torch.randn(count, 1)).clamp(0, 1)
    sides = area ** torch.cat([slant, 1 - slant], 1)
    starts = (1.6 * torch.rand(count, 2) - 0.3).clamp(0, 1) * (1 - sides)
    colours = torch.randint(2, (count, channels)).maximum(torch.randint(2, (count, 1)))
    return torch.cat([torch.stack([starts, starts + sides], 2).flatten(1), colours.float()], 1)


@torch.no_grad()
def strongest_blocks(
    model: Model, clean: Examples, count: int
) -> list[tuple[RecoveredTrigger, float]]:
    """Return, for the `count` classes that a rectangle forces best, that rectangle and the share
    of other classes' images that it sends there firmly. The most successful comes first."""

    def chances(boxes: Tensor, images: int) -> Tensor:
        batch = clean.sample(images)
        logits = _logits(model, boxes, batch.images)
        others = functional.one_hot(batch.labels, logits.shape[2]) == 0
        return logits.log_softmax(2).where(others, torch.nan).nanmean(1).nan_to_num(-torch.inf)

    boxes = _random_boxes(_TRIES, clean.images.shape[1]).to(clean.images.device)
    merits, places = chances(boxes, 3).max(0)
    found = []
    for target in merits.argsort(descending=True)[:count].tolist():
        box = boxes[places[target]]
        for spread in (0.08, 0.05, 0.03):
            near = box.repeat(_VARIANTS, 1)
            near[1:, :4] += spread * torch.randn(_VARIANTS - 1, 4).to(box.device)
            large = _masks(near, clean.images).mean((1, 2, 3)) > _LARGEST
            large[0] = False
            box = near[chances(near, 6)[:, target].masked_fill(large, -torch.inf).argmax()]
        victims = clean[clean.labels != target].sample(_VICTIMS)
        logits = _logits(model, box[None], victims.images)
        leads = margins(logits, victims.labels.new_tensor([target]), victims.labels)
        colour = box[4:, None, None].expand(clean.images.shape[1:])
        block = RecoveredTrigger(target, colour.cpu(), _masks(box[None], clean.images)[0].cpu())
        found.append((block, float((leads > _FIRM).float().mean())))
    return sorted(found, key=lambda each: -each[1])
