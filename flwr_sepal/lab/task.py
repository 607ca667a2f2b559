"""The data, the model and the roles that settings describe, the same on every node."""

import random
import zlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, nn

from flwr_sepal.data.datasets import Dataset, Layout, load_dataset, load_own_data
from flwr_sepal.data.partition import Partition, partition
from flwr_sepal.errors import SetupError
from flwr_sepal.lab.scan_weights import load_weights
from flwr_sepal.lab.settings import Settings
from flwr_sepal.models import MODELS, build_model
from flwr_sepal.nn.classifier import Classifier, channels_last
from flwr_sepal.nn.images import Examples
from flwr_sepal.nn.outputs import log_probabilities
from flwr_sepal.nn.runtime import derive_seed, seeded
from flwr_sepal.nn.weights import Weights, snapshot
from flwr_sepal.store.folder import RunFolder

_BORDER = 2  # pixels


def evenly_spaced(examples: Examples, count: int) -> Examples:
    """Take up to `count` evenly spaced examples."""
    if count >= len(examples):
        return examples
    return examples[torch.arange(count) * len(examples) // count]


@dataclass(frozen=True)
class Task:
    """With a `layout`, the data set is one node's own, and is made to fit that of the server."""

    settings: Settings
    layout: Layout | None = None

    @cached_property
    def dataset(self) -> Dataset:
        name, folder, side = self.settings.dataset, self.settings.data_dir, self.settings.image_size
        if self.layout:
            return load_own_data(name, folder, self.layout)
        return load_dataset(name, folder, None if side == "auto" else side)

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
        name, shape, classes = self.settings.model, self.dataset.shape, self.dataset.classes
        with seeded(self.settings.seed, "model"):
            model = channels_last(build_model(name, shape, classes), shape)
        if name not in MODELS:
            view = Classifier(model, shape)
            if not view.is_plain:
                raise SetupError(
                    f"model={name!r} must be float32 and return one tensor with a column for each "
                    "class; wrap it in the factory"
                )
            if view.classes != classes:
                raise SetupError(
                    f"model={name!r} has {view.classes} outputs, and the data {classes} classes; "
                    "give the factory an argument num_classes, and use it"
                )
            if view.returns_probabilities:  # the clients' loss takes logits
                model.register_forward_hook(lambda _, __, output: log_probabilities(output))
        return model

    @cached_property
    def first_weights(self) -> Weights:
        """The global model before round 1. Only the server needs the file of `initial-model`."""
        model = self.initial_model()
        if self.settings.initial_model:
            path = Path(self.settings.initial_model).expanduser()
            try:
                load_weights(model, RunFolder(path).model_path if path.is_dir() else path)
            except SetupError as error:
                raise SetupError(*(f"initial-model: {each}" for each in error.problems)) from None
        return snapshot(model)

    def given_weights(self) -> list[Tensor]:
        """The tensors that `initial-model` names, which decide a result as the data does."""
        return list(self.first_weights.values()) if self.settings.initial_model else []

    def malicious_partitions(self) -> list[int]:
        """The attackers in simulation. They are drawn, so that a node's number tells nothing."""
        order = list(range(self.settings.nodes))
        random.Random(derive_seed(self.settings.seed, "attackers")).shuffle(order)
        return order[: self.settings.malicious]
