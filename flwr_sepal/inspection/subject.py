"""The model under examination, with the clean images that it is examined on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from flwr_sepal.errors import SetupError
from flwr_sepal.nn.classifier import Classifier, Statistic
from flwr_sepal.nn.engine import Engine, Model
from flwr_sepal.nn.images import Examples
from flwr_sepal.nn.intake import as_classifier, as_pixels
from flwr_sepal.nn.weights import snapshot

Progress = Callable[[str, int, int], None]
"""Told the name of a stage, the steps done in it, and its steps in all."""

FEWEST_IMAGES, MOST_IMAGES = 20, 5000
_OVER_CHANCE = 0.1


@dataclass(frozen=True)
class Subject:
    """`clean` holds the images that the model gets right: others tell nothing of a trigger."""

    classifier: Classifier
    engine: Engine
    examples: Examples
    clean: Examples
    progress: Progress

    @classmethod
    def of(
        cls,
        model: nn.Module,
        images: Tensor,
        labels: Tensor,
        mean: Statistic,
        std: Statistic,
        progress: Progress | None,
    ) -> Self:
        images = torch.as_tensor(images)
        if images.ndim != 4 or len(images) < FEWEST_IMAGES:
            raise SetupError(
                f"the images are shaped {list(images.shape)}; pass {FEWEST_IMAGES} or more, "
                "as (images, channels, height, width)"
            )
        classifier = as_classifier(model, tuple(images.shape[1:]), mean, std)  # type: ignore[arg-type]
        if len(labels) == len(images) > MOST_IMAGES:
            kept = torch.randperm(len(images))[:MOST_IMAGES]
            images, labels = images[kept], torch.as_tensor(labels)[kept]
        examples = as_pixels(images, labels, classifier, "the clean data")
        logits = classifier.logits(examples.images)
        clean = examples[(logits.argmax(1) == examples.labels) & ~logits.isnan().any(1)]
        if len(examples.labels.unique()) < 2:
            raise SetupError("the clean images are all of one class; give some of each")
        accuracy = len(clean) / len(examples)
        if accuracy < 1 / classifier.classes + _OVER_CHANCE or len(clean.labels.unique()) < 2:
            raise SetupError(
                f"the model gets {accuracy:.0%} of the clean images right, little better than "
                "guessing; check the weights, mean and std, and the order of the labels"
            )
        return cls(classifier, Engine(classifier), examples, clean, progress or (lambda *_: None))

    @property
    def accuracy(self) -> float:
        """Of the model as it was given, in %."""
        return 100 * len(self.clean) / len(self.examples)

    def frozen(self) -> Model:
        """Return the classifier's present weights as a model that is quick to search."""
        return self.engine.model(snapshot(self.classifier.model))

    def counter(self, stage: str, total: int) -> Callable[[], None]:
        """Begin a stage, and return what to call after each of its steps."""
        done = iter(range(1, total + 1))
        self.progress(stage, 0, total)
        return lambda: self.progress(stage, next(done, total), total)
