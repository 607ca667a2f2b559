"""Recent updates, and each node's profile: the weighted mean of its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median_low

import torch
from torch import Tensor
from torch.nn import functional

from flwr_sepal.defense import Round
from flwr_sepal.defense.anchors import spread, within

_DECAY = 0.8  # of an update's weight in its node's profile, with each later one
_LONGEST, _MOST_SPREAD = 1.25, 2.0  # ratios of lengths
_SKETCH = 16_384  # coordinates, from which lengths and angles are estimated


@dataclass(frozen=True, eq=False)
class Entry:
    """One update's change to the parameters, in 16 bits, and the share left by shortening it."""

    round: int
    node: int
    change: Tensor
    shortened: float = 1.0


def entries_of(round: Round) -> list[Entry]:
    """Return a round's updates as evidence. They are cut closer to the median length than the
    bounds cut them, so that one long update does not drown the rest of a comparison."""
    lengths = [float(round.change(update.weights).norm()) for update in round.updates]
    usual, claim = median_low(lengths), median_low(each.examples for each in round.updates)
    entries, room = [], min(_MOST_SPREAD, spread(lengths))
    for update, length in zip(round.updates, lengths, strict=True):
        left = within(length, _LONGEST * usual * max(room, update.examples / claim))
        change = (left * round.change(update.weights)).bfloat16()
        entries.append(Entry(round.number, update.node, change, left * update.shortened))
    return entries


class Profiles:
    """Entries as a matrix `changes`. Nodes are known by their index in `nodes`.

    A node's row of `means` mixes the entries into its profile. Its row of `deviations` does so
    with each entry less the mean of its round, which takes out what all nodes were learning.
    `changes` and the vectors made from it lie on the `device`; what is small stays on the CPU.
    """

    def __init__(self, entries: Sequence[Entry], device: torch.device | str = "cpu") -> None:
        self.entries, self.nodes = entries, list(dict.fromkeys(each.node for each in entries))
        self.changes = torch.empty(len(entries), len(entries[0].change), device=device)
        for row, entry in zip(self.changes, entries, strict=True):
            row.copy_(entry.change.to(device))
        self.rounds = torch.tensor([entry.round for entry in entries])
        self.owners = torch.tensor([self.nodes.index(entry.node) for entry in entries])
        self.latest = self.rounds == self.rounds[-1]
        owned = (self.owners == torch.arange(len(self.nodes))[:, None]).float()
        weights = owned * _DECAY ** (owned.sum(1, keepdim=True) - owned.cumsum(1))
        self.means = weights / weights.sum(1, keepdim=True)
        self.deviations = self.centred(self.means.T).T

    def centred(self, values: Tensor, among: Tensor | slice = slice(None)) -> Tensor:
        """Subtract from each entry's values their mean in its round."""
        together = (self.rounds[among] == self.rounds[among, None]).float()
        return values[among] - together @ values[among] / together.sum(1).view(
            -1, *[1] * (values.ndim - 1)
        )

    def mixed(self, shares: Tensor) -> Tensor:
        """Return the sum of the entries by some shares, or one for each sparse row of them."""
        shares = shares.to(self.changes.device)
        return shares @ self.changes if shares.ndim == 1 else shares.to_sparse() @ self.changes

    def along(self, slope: Tensor) -> Tensor:
        """Return each entry's dot product with a vector."""
        return (self.changes @ slope).cpu()

    def of(self, nodes: Sequence[int]) -> Tensor:
        """Return the profiles of those of some nodes that have one."""
        return self.mixed(self.means[[self.nodes.index(n) for n in nodes if n in self.nodes]])

    def contrast(self, some: Tensor, others: Tensor) -> Tensor:
        """Return the change by which some nodes differ from others."""
        return self.mixed(self.deviations[some].mean(0) - self.deviations[others].mean(0))

    def as_update(self, change: Tensor) -> Tensor:
        """Scale a change to the length of a typical update."""
        return self.usual_length * functional.normalize(change, dim=0, eps=1e-20)

    @cached_property
    def usual_length(self) -> Tensor:
        length: Tensor = self.sketch.norm(dim=1).median()
        return length

    @cached_property
    def disagreement(self) -> Tensor:
        """The share of the entries' length that is not common to their round."""
        share: Tensor = self.centred(self.sketch).norm() / self.sketch.norm().clamp_min(1e-12)
        return share

    @cached_property
    def sketch(self) -> Tensor:
        """Some columns of `changes`, scaled so that lengths are about right."""
        size = self.changes.shape[1]
        if size <= _SKETCH:
            return self.changes.cpu()
        sketch: Tensor = (
            self.changes[:, torch.randint(size, (_SKETCH,)).sort()[0]] * (size / _SKETCH) ** 0.5
        )
        return sketch.cpu()
