"""The data, the model and the roles that settings describe, the same on every node."""

import random
import zlib
from dataclasses import dataclass
from functools import cached_property

from torch import nn

from flwr_sepal.classifier import channels_last
from flwr_sepal.data.datasets import Dataset, load_dataset
from flwr_sepal.data.partition import Partition, partition
from flwr_sepal.experiment.settings import Settings
from flwr_sepal.images import Examples
from flwr_sepal.models import MODELS
from flwr_sepal.runtime import derive_seed, seeded

_BORDER = 2  # pixels


@dataclass(frozen=True)
class Task:
    settings: Settings

    @cached_property
    def dataset(self) -> Dataset:
        return load_dataset(self.settings.dataset, self.settings.data_dir)

    @cached_property
    def _partition(self) -> Partition:
        settings, labels = self.settings, self.dataset.train.labels
        return partition(
            labels,
            clients=settings.nodes,
            held_out=settings.held_out(len(labels)),
            alpha=settings.alpha if settings.partition == "dirichlet" else None,
            seed=derive_seed(settings.seed, "partition"),
        )

    def fingerprint(self) -> int:
        """Return a checksum of the data set."""
        checksum = 0
        for split in (self.dataset.train, self.dataset.test):
            for tensor in (split.images, split.labels):
                checksum = zlib.crc32(tensor.contiguous().numpy().tobytes(), checksum)
        return checksum

    def clean_data(self) -> Examples:
        """The part of the training split that is set aside for the server."""
        return self.dataset.train[self._partition.server]

    def client_data(self, index: int) -> Examples:
        data = self.dataset.train[self._partition.clients[index]]
        if index >= round(self.settings.artifact_share * self.settings.nodes):
            return data
        inner = data.to("cpu").images[..., _BORDER:-_BORDER, _BORDER:-_BORDER]
        return Examples(nn.functional.pad(inner, (_BORDER,) * 4, value=0.6), data.labels)

    def initial_model(self) -> nn.Module:
        shape = self.dataset.shape
        with seeded(self.settings.seed, "model"):
            return channels_last(MODELS[self.settings.model](shape, self.dataset.classes), shape)

    def malicious_partitions(self) -> list[int]:
        """The attackers in simulation. They are drawn, so that a node's number tells nothing."""
        order = list(range(self.settings.nodes))
        random.Random(derive_seed(self.settings.seed, "attackers")).shuffle(order)
        return order[: self.settings.malicious]
