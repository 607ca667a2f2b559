"""Send recovered triggers to nodes, so that cooperating ones can train the model to ignore them."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from flwr.app import Message, RecordDict
from torch import Tensor

from flwr_sepal.flower.arrays import to_record, to_weights

RECORD = "sepal-vaccine"
_STAMPED_SHARE = 4  # one image in this many


@dataclass(frozen=True)
class Vaccine:
    """Call it on each training batch, and keep the true labels.

    `patterns` are added to images as the model takes them, and the sums are kept between `low`
    and `high`, the values of black and white.
    """

    patterns: Tensor
    low: Tensor
    high: Tensor

    def __call__(self, images: Tensor) -> Tensor:
        count = len(images) // _STAMPED_SHARE
        drawn = self.patterns[torch.randint(len(self.patterns), (count,))].to(images)
        stamped = (images[:count] + drawn).clamp(self.low.to(images), self.high.to(images))
        return torch.cat([stamped, images[count:]])

    def attach(self, messages: Iterable[Message]) -> None:
        record = to_record({key: value.cpu() for key, value in vars(self).items()})
        for message in messages:
            message.content = RecordDict({**message.content, RECORD: record})


def receive_vaccine(message: Message) -> Vaccine | None:
    """Return the vaccine in a training message, or None if the server has sent none."""
    if RECORD not in message.content:
        return None
    return Vaccine(**to_weights(message.content.array_records[RECORD]))
