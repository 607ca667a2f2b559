"""Find how small a trigger can be and still send clean images to a class.

Each trigger is held to a budget, which grows while it fails and shrinks while it works.
"""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, Self

import torch
from torch import Tensor
from torch.nn import functional

from flwr_sepal.nn.engine import Model
from flwr_sepal.nn.images import Examples, Shape, stamp
from flwr_sepal.triggers.probes import unit

ANY_WRONG = -1
"""As a target: whatever class is not the image's own."""

_GOAL, _MARGIN = 0.75, 2.0


def margins(logits: Tensor, targets: Tensor, labels: Tensor) -> Tensor:
    """Return by how much each target leads, from logits shaped (triggers, images, classes)."""
    classes = torch.arange(logits.shape[2], device=logits.device)
    aimed = targets.view(-1, 1, 1)
    wanted = torch.where(aimed == ANY_WRONG, classes != labels[:, None], classes == aimed)
    return logits.masked_fill(~wanted, -math.inf).amax(2) - logits.masked_fill(
        wanted, -math.inf
    ).amax(2)


class Triggers(ABC):
    """One trigger of a kind for each target, with the state of its search."""

    kind: ClassVar[str]
    _first_budget: ClassVar[float]
    _largest_budget: ClassVar[float]
    _pace: ClassVar[float]

    def __init__(self, targets: Tensor, shape: Shape) -> None:
        self.targets = targets
        self.budgets = torch.full(targets.shape, self._first_budget, device=targets.device)
        self.values = self._draw(len(targets), shape).to(targets.device)
        self._velocity = torch.zeros_like(self.values)
        self._project()

    def __getitem__(self, rows: list[int]) -> Self:
        part = copy.copy(self)
        vars(part).update({name: value[rows] for name, value in vars(self).items()})
        return part

    @abstractmethod
    def apply(self, images: Tensor, strength: Tensor | float = 1.0) -> Tensor:
        """Return the images with each trigger, shaped (triggers, images, ...)."""

    @abstractmethod
    def _draw(self, count: int, shape: Shape) -> Tensor: ...

    @abstractmethod
    def _move(self, direction: Tensor, stride: float) -> None: ...

    @abstractmethod
    def _project(self) -> None: ...

    def fit(
        self,
        model: Model,
        clean: Examples,
        steps: int,
        batch_size: int,
        advance: Callable[[], None] = lambda: None,
    ) -> Tensor:
        """Go on searching. Return each budget's geometric mean over the last third of the steps."""
        history = []
        for step in range(steps):
            batch, ease = clean.sample(batch_size), 1 - 0.75 * step / steps
            self.values.requires_grad_()
            shown = self.apply(batch.images)
            logits = model(shown.flatten(0, 1)).unflatten(0, shown.shape[:2])
            leads = margins(logits, self.targets, batch.labels)
            victims = batch.labels != self.targets[:, None]
            errors = functional.softplus(_MARGIN - leads) * victims
            (slope,) = torch.autograd.grad(errors.sum(), self.values)
            self.values = self.values.detach()
            success = ((leads > 0) & victims).sum(1) / victims.sum(1).clamp_min(1)
            shortfall = (_GOAL - success) * victims.any(1)
            change = self._pace * ease * torch.where(shortfall > 0, shortfall, 2 * shortfall)
            self.budgets = (self.budgets * change.exp()).clamp(1e-4, self._largest_budget)
            self._velocity = 0.6 * self._velocity + unit(slope)
            self._move(self._velocity, ease)
            self._project()
            history.append(self.budgets.log())
            advance()
        return torch.stack(history[-max(1, steps // 3) :]).mean(0).exp()


class Patches(Triggers):
    """A pattern laid over some pixels. The budget is the share of the image that it covers."""

    kind, _first_budget, _largest_budget, _pace = "patch", 0.03, 0.9, 0.3

    def apply(self, images: Tensor, strength: Tensor | float = 1.0) -> Tensor:
        values = self.values[:, None]
        return stamp(images, (strength * values[:, :, :1]).clamp_max(1), values[:, :, 1:])

    def grown(self) -> Self:
        """Return the patches with each pixel spread to its neighbours."""
        masks, patterns, wider = self.values[:, :1], self.values[:, 1:], copy.copy(self)
        paint, cover = (functional.avg_pool2d(each, 3, 1, 1) for each in (masks * patterns, masks))
        wider.values = torch.cat(
            [(3 * cover).clamp_max(1).maximum(masks), paint / (cover + 1e-6)], 1
        )
        return wider

    def _draw(self, count: int, shape: Shape) -> Tensor:
        return torch.cat([torch.ones(count, 1, *shape[1:]), torch.rand(count, *shape)], 1)

    def _move(self, direction: Tensor, stride: float) -> None:
        masks, patterns = direction[:, :1], direction[:, 1:]
        area = self.budgets.view(-1, 1, 1, 1) * masks[0].numel()
        self.values[:, :1] -= 0.5 * stride * area.sqrt() * unit(masks)
        self.values[:, 1:] -= 0.25 * stride * patterns.sign()

    def _project(self) -> None:
        """Lower each mask evenly until it fits its budget."""
        masks = self.values[:, :1]
        high = masks.amax((1, 2, 3), keepdim=True)
        low, budgets = high - 3, self.budgets.view_as(high)
        for _ in range(16):
            middle = (low + high) / 2
            over = (masks - middle).clamp(0, 1).mean((1, 2, 3), keepdim=True) > budgets
            low, high = torch.where(over, middle, low), torch.where(over, high, middle)
        masks -= low
        self.values.clamp_(0, 1)


class Veils(Triggers):
    """A pattern added to the whole image. The budget is its root mean square."""

    kind, _first_budget, _largest_budget, _pace = "veil", 0.06, 0.6, 0.18

    def apply(self, images: Tensor, strength: Tensor | float = 1.0) -> Tensor:
        lengths = self.budgets.view(-1, 1, 1, 1) * self.values[0].numel() ** 0.5
        return torch.clamp(images + strength * (lengths * self.values)[:, None], 0, 1)

    def _draw(self, count: int, shape: Shape) -> Tensor:
        return torch.randn(count, *shape)

    def _move(self, direction: Tensor, stride: float) -> None:
        self.values = self.values - 0.4 * stride**2 * unit(direction)

    def _project(self) -> None:
        self.values = unit(self.values)
