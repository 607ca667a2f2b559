"""The distributed backdoor attack (Xie et al., 2020)."""

import torch
from torch import Tensor

from flwr_sepal import Attack, Scene


class DBA(Attack):
    """Each attacker trains on a quarter of the trigger; the whole is scored."""

    def mark(self, scene: Scene, images: Tensor) -> Tensor:
        mask = scene.backdoor.trigger.mask
        middle_row, middle_column = mask.nonzero().float().mean(0)
        rows, columns = (torch.arange(side, device=mask.device) for side in mask.shape)
        quarters = 2 * (rows > middle_row)[:, None] + (columns > middle_column)
        return torch.where(quarters == scene.rank % 4, super().mark(scene, images), images)
