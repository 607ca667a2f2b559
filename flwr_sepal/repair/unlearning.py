"""The loop that trains a model to ignore triggers."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from flwr_sepal.nn.images import Examples, Stamper

Loss = Callable[[Examples, Tensor], Tensor]
"""Takes a bare batch, and the first of its images with triggers on them."""


def unlearn(
    optimizer: torch.optim.Optimizer,
    batches: Iterable[tuple[Examples, Sequence[Stamper]]],
    loss: Loss,
    stamped_share: float,
    longest_gradient: float | None = None,
    after_step: Callable[[], None] = lambda: None,
) -> None:
    """Take a step on each batch. Its triggers get equal parts of the stamped share of it."""
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    for batch, triggers in batches:
        stamped = batch.images[: round(stamped_share * len(batch)) * bool(triggers)]
        if triggers:
            parts = zip(triggers, stamped.tensor_split(len(triggers)), strict=True)
            with torch.no_grad():
                stamped = torch.cat([trigger(part) for trigger, part in parts])
        optimizer.zero_grad()
        loss(batch, stamped).backward()
        if longest_gradient:
            torch.nn.utils.clip_grad_norm_(parameters, longest_gradient)
        optimizer.step()
        after_step()
