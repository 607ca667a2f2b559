"""Hold the searching of a large model to a share of what its nodes compute.

Operations are counted, not seconds, so a run's result does not depend on the machine's speed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from flwr_sepal.defense import Update
from flwr_sepal.nn.classifier import Classifier
from flwr_sepal.nn.runtime import seeded

_SEARCH, _FOLLOW_UP = 1250, 650  # forward passes of an image
_FREE = 5e11  # operations a round, about ten seconds of a core; small models need no more
_FEWEST_EXAMPLES = 256  # for a node, so that false claims cannot stop the search
_IMAGES = 2


class Costs(TorchFunctionMode):
    """The operations of a model's dense layers and convolutions for one image.

    `training` leaves out the gradients that frozen layers do not need. Torch's own counter would
    add seconds to every server's start, by importing the compiler.
    """

    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.forward = self.training = 1.0
        images = torch.zeros(_IMAGES, *classifier.shape, device=classifier.device)
        with seeded("costs"), classifier.trainable(), self:
            classifier.eval()(images)

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (functional.linear, functional.conv2d) and len(args) > 1:
            inputs, weight = args[:2]
            operations = 2 * result.numel() * weight.shape[1:].numel() / _IMAGES
            self.forward += operations
            self.training += operations * (1 + inputs.requires_grad + weight.requires_grad)
        return result

    def allowed(self, updates: Sequence[Update], effort: float) -> float:
        """Return the forward passes for a round, as if each node had trained for one epoch."""
        examples = sum(max(_FEWEST_EXAMPLES, update.examples) for update in updates)
        return max(_FREE, effort * examples * self.training) / self.forward


class Ration(NamedTuple):
    """A round's new `searches`. Unless it is `ample`, weak leads wait, so that they cannot keep
    other nodes from being searched. Strong ones are always followed."""

    searches: int
    ample: bool


@dataclass
class Budget:
    """The forward passes in hand. What a round leaves is saved up for one search."""

    passes: float = 0.0

    def grant(self, passes: float, wanted: int) -> Ration:
        passes += min(self.passes, _SEARCH)
        searches = min(wanted, int(passes // _SEARCH))
        self.passes = passes - searches * _SEARCH
        return Ration(searches, passes >= wanted * (_SEARCH + _FOLLOW_UP))
