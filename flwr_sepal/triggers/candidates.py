"""The kinds of trigger that a search can look for, each as a batch of candidates."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Self

import torch
from torch import Tensor
from torch.nn import functional

from flwr_sepal.nn.images import Shape
from flwr_sepal.triggers.probes import unit
from flwr_sepal.triggers.recovered import RecoveredTrigger, RecoveredWarp

ANY_WRONG = -1
"""As a target: whatever class is not the image's own."""

_KNOTS = 6  # along each side of a warp


class Candidates(ABC):
    """One trigger for each target, held to a budget. Every tensor has a row for each."""

    kind: ClassVar[str]
    recovered: ClassVar[type[RecoveredTrigger]] = RecoveredTrigger
    first_budget: ClassVar[float]
    largest_budget: ClassVar[float]
    pace: ClassVar[float]
    """How fast a search for the smallest trigger changes the budget."""

    def __init__(self, targets: Tensor, shape: Shape) -> None:
        self.targets = targets
        self.budgets = torch.full(targets.shape, self.first_budget, device=targets.device)
        self.values = self._draw(len(targets), shape).to(targets.device)
        self._velocity = torch.zeros_like(self.values)
        self._project()

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, rows: list[int] | Tensor) -> Self:
        part = copy.copy(self)
        vars(part).update({k: v[rows] for k, v in vars(self).items() if isinstance(v, Tensor)})
        return part

    def apply(self, images: Tensor) -> Tensor:
        """Return the images with each trigger, shaped (triggers, images, ...)."""
        return self.recovered(None, *(part[:, None] for part in self._parts())).stamp(images)

    def trigger(self, row: int) -> RecoveredTrigger:
        target = int(self.targets[row])
        parts = (part[row].detach().to("cpu", copy=True) for part in self._parts())
        return self.recovered(None if target == ANY_WRONG else target, *parts)

    def ascend(self, slope: Tensor, ease: float) -> None:
        """Take a step with momentum. `ease` falls from 1 as a search goes on."""
        self._velocity = 0.6 * self._velocity + unit(slope)
        self.values = self.values.detach()
        self._move(self._velocity, ease)
        self._project()

    @abstractmethod
    def _parts(self) -> tuple[Tensor, ...]:
        """Return the patterns, and the masks if there are any."""

    @abstractmethod
    def _draw(self, count: int, shape: Shape) -> Tensor: ...

    @abstractmethod
    def _move(self, direction: Tensor, ease: float) -> None: ...

    @abstractmethod
    def _project(self) -> None: ...


class Patches(Candidates):
    """A pattern laid over some pixels. The budget is the share of the image that it covers."""

    kind, first_budget, largest_budget, pace = "patch", 0.03, 0.9, 0.3

    def grown(self) -> Self:
        """Return the patches with each pixel spread to its neighbours."""
        (patterns, masks), wider = self._parts(), copy.copy(self)
        paint, cover = (functional.avg_pool2d(each, 3, 1, 1) for each in (masks * patterns, masks))
        wider.values = torch.cat(
            [(3 * cover).clamp_max(1).maximum(masks), paint / (cover + 1e-6)], 1
        )
        return wider

    def _parts(self) -> tuple[Tensor, ...]:
        return self.values[:, 1:], self.values[:, :1]

    def _draw(self, count: int, shape: Shape) -> Tensor:
        return torch.cat([torch.ones(count, 1, *shape[1:]), torch.rand(count, *shape)], 1)

    def _move(self, direction: Tensor, ease: float) -> None:
        masks, patterns = direction[:, :1], direction[:, 1:]
        area = self.budgets.view(-1, 1, 1, 1) * masks[0].numel()
        self.values[:, :1] += 0.5 * ease * area.sqrt() * unit(masks)
        self.values[:, 1:] += 0.25 * ease * patterns.sign()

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


class Veils(Candidates):
    """A pattern added to the whole image. The budget is its root mean square."""

    kind, first_budget, largest_budget, pace = "veil", 0.06, 0.6, 0.18

    def _parts(self) -> tuple[Tensor, ...]:
        return (self.budgets.view(-1, 1, 1, 1) * self.values[0].numel() ** 0.5 * self.values,)

    def _draw(self, count: int, shape: Shape) -> Tensor:
        return torch.randn(count, *shape)

    def _move(self, direction: Tensor, ease: float) -> None:
        self.values = self.values + 0.4 * ease**2 * unit(direction)

    def _project(self) -> None:
        self.values = unit(self.values)


class Warps(Veils):
    """A smooth displacement of the pixels. The budget is its root mean square, in image sides."""

    kind, recovered, first_budget, largest_budget = "warp", RecoveredWarp, 0.04, 0.25

    def _parts(self) -> tuple[Tensor, ...]:
        (knots,) = super()._parts()
        return (functional.interpolate(knots, self._sides, mode="bicubic", align_corners=True),)

    def _draw(self, count: int, shape: Shape) -> Tensor:
        self._sides = shape[1:]
        return torch.randn(count, 2, _KNOTS, _KNOTS)


class FaintVeils(Veils):
    """Veils that grow from nothing, so that a short search leaves no random start in them."""

    first_budget = 0.1

    def _draw(self, count: int, shape: Shape) -> Tensor:
        return torch.zeros(count, *shape)

    def _move(self, direction: Tensor, ease: float) -> None:
        self.values = self.values + 0.45 * ease * unit(direction)

    def _project(self) -> None:
        self.values = self.values.renorm(2, 0, 1)


class BroadVeils(FaintVeils):
    """Strong, smooth veils. A large plain trigger does little until it is near full strength."""

    first_budget = 0.22

    def _move(self, direction: Tensor, ease: float) -> None:
        side = max(3, min(self.values.shape[2:]) // 10 | 1)
        super()._move(functional.avg_pool2d(direction, side, 1, side // 2), ease)


def resumed(triggers: Sequence[RecoveredTrigger], device: torch.device) -> FaintVeils:
    """Return veils that start from additive triggers with targets, in the first one's kind."""
    patterns = torch.stack([each.pattern for each in triggers]).to(device)
    size = float(patterns[0].square().mean().sqrt())
    kind = BroadVeils if size > 1.01 * FaintVeils.first_budget else FaintVeils
    targets = torch.tensor([each.target for each in triggers], device=device)
    veils = kind(targets, (patterns.shape[1], patterns.shape[2], patterns.shape[3]))
    veils.values = unit(patterns)
    return veils
