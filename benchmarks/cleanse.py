"""Neural Cleanse (Wang et al., 2019) as a plain loop, which is the yardstick for search speed."""

import torch
from torch import Tensor
from torch.nn import functional

from flwr_sepal.nn.classifier import Classifier

IMAGES, STEPS = 128, 100


def trigger_sizes(model: Classifier, images: Tensor, steps: int = STEPS) -> list[float]:
    """Return the size of the smallest working mask for each label, one label after another."""
    return [_smallest(model, images[:IMAGES], label, steps) for label in range(model.classes)]


def _smallest(model: Classifier, images: Tensor, label: int, steps: int) -> float:
    mask = torch.full((1, *images.shape[2:]), -2.0, device=images.device, requires_grad=True)
    pattern = torch.randn(images.shape[1:], device=images.device, requires_grad=True)
    optimizer = torch.optim.Adam([mask, pattern], lr=0.5, betas=(0.5, 0.9))
    wanted = torch.full((len(images),), label, device=images.device)
    price, smallest = 0.02, float(mask.numel())
    for _ in range(steps):
        cover = mask.sigmoid()
        logits = model((1 - cover) * images + cover * pattern.sigmoid())
        optimizer.zero_grad()
        (functional.cross_entropy(logits, wanted) + price * cover.sum()).backward()
        optimizer.step()
        works = (logits.argmax(1) == wanted).float().mean().item() >= 0.98
        smallest = min(smallest, cover.sum().item()) if works else smallest
        price = min(1.0, max(1e-3, price * 1.15 if works else price / 1.15))
    return smallest
