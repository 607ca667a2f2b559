"""Divide a training split between the server and the clients."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

SMALLEST_SHARE = 2
"""Every client gets this many examples at least; BatchNorm cannot train on one."""


@dataclass(frozen=True)
class Partition:
    """Disjoint indices into the training split."""

    server: Tensor
    clients: list[Tensor]


def partition(
    labels: Tensor, *, clients: int, held_out: int, alpha: float | None, seed: int
) -> Partition:
    """Set `held_out` examples aside for the server and deal out the rest.

    Each class is divided by a draw from Dirichlet(`alpha`) (Hsu et al., 2019). Without an
    `alpha`, the shares are equal and IID.
    """
    random = np.random.default_rng(seed)
    order = random.permutation(len(labels))
    server, dealt = order[:held_out], order[held_out:]
    owners = np.arange(len(dealt)) % clients
    if alpha is not None:
        first = SMALLEST_SHARE * clients
        classes = labels.numpy()[dealt[first:]]
        for label in np.unique(classes):
            rows = first + np.flatnonzero(classes == label)
            counts = random.multinomial(len(rows), random.dirichlet(np.full(clients, alpha)))
            owners[rows] = np.repeat(np.arange(clients), counts)
    shares = [torch.from_numpy(dealt[owners == client]) for client in range(clients)]
    return Partition(torch.from_numpy(server), shares)
