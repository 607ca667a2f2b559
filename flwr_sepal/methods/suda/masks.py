"""Recover the smallest mask and pattern that force each label (SuDA, equation 4)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from flwr_sepal.nn.images import Examples, Shape, stamp

_LEARNING_RATE = 0.5
_GAMMA_STEP = 1.15
_IMAGES_A_PASS = 640  # more labels than fit are searched in turn, which bounds memory
_EDGE = 0.005  # a warm start stays this far inside 0..1, where the sigmoid still has a slope


@dataclass(frozen=True)
class MaskTriggers:
    """One trigger for each of several labels, with the gamma at which its search ended."""

    labels: Tensor
    masks: Tensor
    patterns: Tensor
    gammas: Tensor

    @classmethod
    def fresh(cls, classes: int, shape: Shape, device: torch.device) -> Self:
        """Return a faint random start for every label."""
        return cls(
            torch.arange(classes, device=device),
            torch.full((classes, 1, *shape[1:]), 0.1, device=device),
            torch.rand(classes, *shape).to(device),
            torch.full((classes,), 0.02, device=device),
        )

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return cls(*map(torch.cat, zip(*(vars(part).values() for part in parts), strict=True)))

    @classmethod
    def smallest(cls, rivals: Sequence[Self]) -> Self:
        """Pick, for each label, the smallest among several searches' triggers."""
        winners = torch.stack([rival.sizes for rival in rivals]).argmin(0).tolist()
        return cls.join([rivals[winner][[row]] for row, winner in enumerate(winners)])

    def __getitem__(self, index: list[int] | slice) -> Self:
        return type(self)(
            self.labels[index], self.masks[index], self.patterns[index], self.gammas[index]
        )

    def split(self, count: int) -> list[Self]:
        return [self[first : first + count] for first in range(0, len(self.labels), count)]

    @property
    def sizes(self) -> Tensor:
        """The L1 norm of each mask."""
        return self.masks.sum((1, 2, 3))


def mask_objective(
    logits: Tensor, shares: Tensor, labels: Tensor, masks: Tensor, gammas: Tensor
) -> Tensor:
    """Return equation 4 for each label, from logits shaped (labels, images, classes), and each
    image's share of its label's loss."""
    wanted = labels[:, None].expand(logits.shape[:2])
    errors = functional.cross_entropy(logits.transpose(1, 2), wanted, reduction="none")
    return (errors * shares).sum(1) + gammas * masks.sum((1, 2, 3))


def other_images(data: Examples, labels: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Draw images of other classes for each label, and give each its share of the batch.

    Where there are too few, the label's own fill the batch, with a share of 0.
    """
    order = torch.randperm(len(data)).to(labels.device)
    own, places = (data.labels[order] == labels[:, None]).float().sort(stable=True)
    return data.images[order[places[:, :count]]], functional.normalize(1 - own[:, :count], p=1)


def adjust_gammas(gammas: Tensor, success: Tensor, goal: float) -> Tensor:
    """Press harder on a mask whose trigger works, and ease off where it does not."""
    return gammas * torch.where(success >= goal, _GAMMA_STEP, 1 / _GAMMA_STEP)


def recover_masks(
    model: Callable[[Tensor], Tensor],
    data: Examples,
    start: MaskTriggers,
    *,
    steps: int,
    batch_size: int,
    goal: float = 0.98,
    patience: int = 10,
) -> MaskTriggers:
    """Search all the labels of `start` at once, and return each label's smallest working trigger.

    Each step takes a random batch of the other labels' images. A trigger works when it sends a
    share `goal` of the batch to its label. A label stops early once `patience` steps pass without
    its smallest working trigger shrinking by 2%. One for which nothing works gets the full mask.
    """
    fit = max(1, _IMAGES_A_PASS // batch_size)
    if len(start.labels) > fit:
        search = partial(
            recover_masks, steps=steps, batch_size=batch_size, goal=goal, patience=patience
        )
        return MaskTriggers.join([search(model, data, part) for part in start.split(fit)])
    masks = start.masks.logit(_EDGE).requires_grad_()
    patterns = start.patterns.logit(_EDGE).requires_grad_()
    optimizer = torch.optim.Adam([masks, patterns], lr=_LEARNING_RATE, betas=(0.5, 0.9), fused=True)
    gammas = start.gammas.clone()
    best = MaskTriggers(start.labels, torch.ones_like(masks), start.patterns.clone(), gammas)
    stalled = torch.zeros_like(start.labels)
    for _ in range(steps):
        (active,) = (stalled < patience).nonzero(as_tuple=True)
        if not len(active):
            break
        now = MaskTriggers(
            start.labels[active],
            masks[active].sigmoid(),
            patterns[active].sigmoid(),
            gammas[active],
        )
        batch, shares = other_images(data, now.labels, batch_size)
        stamped = stamp(batch, now.masks[:, None], now.patterns[:, None])
        logits = model(stamped.flatten(0, 1)).unflatten(0, stamped.shape[:2])
        optimizer.zero_grad()
        mask_objective(logits, shares, now.labels, now.masks, now.gammas).sum().backward()
        optimizer.step()
        with torch.no_grad():
            success = ((logits.argmax(2) == now.labels[:, None]) * shares).sum(1)
            smallest = best.sizes[active]
            smaller = (success >= goal) & (now.sizes < smallest)
            best.masks[active[smaller]] = now.masks[smaller]
            best.patterns[active[smaller]] = now.patterns[smaller]
            gammas[active] = adjust_gammas(now.gammas, success, goal).clamp(1e-3, 1.0)
            unsolved = smallest == masks[0].numel()
            progress = unsolved | (smaller & (now.sizes < 0.98 * smallest))
            stalled[active] = torch.where(progress, 0, stalled[active] + 1)
    return best
