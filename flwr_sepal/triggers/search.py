"""The search for triggers: gradient ascent of some candidates on an objective."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from flwr_sepal.nn.engine import Model
from flwr_sepal.nn.images import Examples
from flwr_sepal.triggers.candidates import ANY_WRONG, Candidates

_GOAL, _MARGIN = 0.75, 2.0  # the share of images to turn, and by how many logits


class Objective(Protocol):
    def __call__(self, candidates: Candidates, batch: Examples, ease: float) -> Tensor:
        """Return how good each candidate is on a batch. It may change their budgets."""


def search(
    candidates: Candidates,
    objective: Objective,
    examples: Examples,
    steps: int,
    batch_size: int,
    advance: Callable[[], None] = lambda: None,
) -> Tensor:
    """Improve the candidates in place. Return their objective, averaged over the last steps."""
    merits = candidates.budgets.new_zeros(len(candidates))
    for step in range(steps):
        ease = 1 - 0.75 * step / steps
        candidates.values.requires_grad_()
        merit = objective(candidates, examples.sample(batch_size), ease)
        (slope,) = torch.autograd.grad(merit.sum(), candidates.values)
        candidates.ascend(slope, ease)
        merits = merits.lerp(merit.detach().nan_to_num(0, 0, 0), max(0.5, 1 / (step + 1)))
        advance()
    return merits


def centred_logits(model: Model, shown: Tensor) -> Tensor:
    """Run images shaped (triggers, images, ...), and subtract each one's mean logit."""
    logits: Tensor = model(shown.flatten(0, 1)).unflatten(0, shown.shape[:2])
    return logits - logits.mean(2, keepdim=True)


def margins(logits: Tensor, targets: Tensor, labels: Tensor) -> Tensor:
    """Return by how much each target leads, from logits shaped (triggers, images, classes)."""
    classes = torch.arange(logits.shape[2], device=logits.device)
    aimed = targets.view(-1, 1, 1)
    wanted = torch.where(aimed == ANY_WRONG, classes != labels[:, None], classes == aimed)
    best = logits.masked_fill(~wanted, -math.inf).amax(2)
    return best - logits.masked_fill(wanted, -math.inf).amax(2)


@dataclass
class Smallest:
    """The objective of the smallest trigger that sends images of other classes to its target.

    A budget grows while its trigger fails, up to `largest`, and shrinks while it works.
    """

    model: Model
    largest: float = math.inf
    _budgets: list[Tensor] = field(default_factory=list)

    def __call__(self, candidates: Candidates, batch: Examples, ease: float) -> Tensor:
        logits = centred_logits(self.model, candidates.apply(batch.images))
        leads = margins(logits, candidates.targets, batch.labels)
        victims = batch.labels != candidates.targets[:, None]
        success = ((leads > 0) & victims).sum(1) / victims.sum(1).clamp_min(1)
        shortfall = (_GOAL - success) * victims.any(1)
        change = candidates.pace * ease * torch.where(shortfall > 0, shortfall, 2 * shortfall)
        budgets = candidates.budgets * change.exp()
        candidates.budgets = budgets.clamp(1e-4, min(self.largest, candidates.largest_budget))
        self._budgets.append(candidates.budgets)
        return -(functional.softplus(_MARGIN - leads) * victims).sum(1)

    def sizes(self) -> Tensor:
        """Return each budget's geometric mean over the last third of the steps."""
        return torch.stack(self._budgets[-max(1, len(self._budgets) // 3) :]).log().mean(0).exp()


class Contrast:
    """The objective of a trigger that moves one model toward its target further than another.

    The examples' labels must number them from 0. With `groups`, a candidate aims at whichever
    class it moves most of those that equal its first target modulo `groups`, so the cost does
    not grow with the classes.
    """

    def __init__(self, subject: Model, reference: Model, images: Tensor, groups: int = 0) -> None:
        self._models, self._groups = (subject, reference), groups
        self.examples = Examples(images, torch.arange(len(images), device=images.device))
        with torch.no_grad():
            self.bare = self._difference(images[None])[0]

    def __call__(self, candidates: Candidates, batch: Examples, ease: float) -> Tensor:
        moves = self.moves(candidates, batch).mean(1)
        classes = torch.arange(moves.shape[1], device=moves.device)
        groups = self._groups or len(classes)
        outside = classes % groups != candidates.targets[:, None] % groups
        moves = moves.masked_fill(outside, -math.inf)
        candidates.targets = moves.detach().nan_to_num(0, 0, -math.inf).argmax(1)
        return moves.logsumexp(1)

    def moves(self, candidates: Candidates, batch: Examples) -> Tensor:
        """Return the subject's excess reaction, shaped (triggers, images, classes)."""
        return self._difference(candidates.apply(batch.images)) - self.bare[batch.labels]

    def _difference(self, shown: Tensor) -> Tensor:
        subject, reference = (centred_logits(model, shown) for model in self._models)
        return subject - reference
