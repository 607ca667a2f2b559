"""Recent updates, kept so that they can be judged again and taken back."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from flwr_sepal.nn.weights import Weights
from flwr_sepal.triggers.probes import Probes

Key = tuple[int, int]
"""An update's round and node."""


@dataclass(eq=False)
class Entry:
    """One update's change to the parameters."""

    node: int
    round: int
    change: Tensor
    richness: Tensor
    """How much more of each class the node seems to hold than its round's others, in deviations."""
    inflated: bool = False
    """Whether it was far longer than its round's others, without claiming more examples."""
    share: float = 0.0
    """How much of the change is in the global model."""
    habit: Tensor | None = None
    """The mean `richness` of the node's earlier updates, if any were remembered."""

    @property
    def key(self) -> Key:
        return self.round, self.node


@dataclass(eq=False)
class Page:
    """One round: the model that its updates are compared with, the probes, and the updates."""

    number: int
    reference: Weights
    probes: Probes
    entries: list[Entry] = field(default_factory=list)
    usual_gains: list[float] = field(default_factory=list)
    """What the search achieved for each searched update's second-best class: the going rate."""

    @property
    def bytes(self) -> int:
        tensors = [*self.reference.values(), self.probes.blobs, self.probes.lookalikes]
        return sum(tensor.nbytes for tensor in [*tensors, *(e.change for e in self.entries)])


def mean_change(changes: Sequence[Tensor]) -> Tensor:
    """Average without stacking, which would copy them all."""
    total = torch.zeros_like(changes[0])
    for change in changes:
        total += change
    return total.div_(len(changes))


def contribution(entries: Iterable[Entry], like: Tensor) -> Tensor:
    """Return what the entries add to the global model's parameters."""
    total = torch.zeros_like(like)
    for entry in entries:
        total.add_(entry.change, alpha=entry.share)
    return total


@dataclass
class Ledger:
    """The latest pages that fit a number of rounds and of bytes. The newest always stays."""

    rounds: int
    budget: int
    pages: list[Page] = field(default_factory=list)

    @property
    def entries(self) -> list[Entry]:
        return [entry for page in self.pages for entry in page.entries]

    def make_room(self, size: int) -> None:
        """Forget the oldest pages until one more of so many bytes fits."""
        while self.pages and (
            len(self.pages) >= self.rounds
            or sum(page.bytes for page in self.pages) + size > self.budget
        ):
            del self.pages[0]

    def add(self, page: Page) -> None:
        earlier = defaultdict(list)
        for entry in self.entries:
            earlier[entry.node].append(entry.richness)
        for entry in page.entries:
            entry.habit = mean_change(earlier[entry.node]) if entry.node in earlier else None
        self.make_room(page.bytes)
        self.pages.append(page)
