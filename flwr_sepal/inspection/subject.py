"""The model under examination, with the clean images that it is examined on."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from flwr_sepal.errors import SetupError
from flwr_sepal.nn.classifier import Classifier, Statistic
from flwr_sepal.nn.engine import Engine, Model
from flwr_sepal.nn.images import Examples
from flwr_sepal.nn.intake import as_classifier, as_pixels
from flwr_sepal.nn.outputs import Output
from flwr_sepal.nn.weights import snapshot

Progress = Callable[[str, int, int], None]
"""Told the name of a stage, the steps done in it, and its steps in all."""

FEWEST_IMAGES, MOST_IMAGES = 20, 5000
_OVER_CHANCE = 0.1
_BALANCING_STEPS, _SHRINKAGE = 20, 0.1


@dataclass(frozen=True)
class Subject:
    """The classifier must hold the weights to examine."""

    classifier: Classifier
    engine: Engine
    examples: Examples
    progress: Progress = lambda *_: None

    @classmethod
    def of(
        cls,
        model: nn.Module,
        images: Tensor,
        labels: Tensor,
        mean: Statistic,
        std: Statistic,
        progress: Progress | None,
        output: Output | None = None,
    ) -> Self:
        images = torch.as_tensor(images)
        if images.ndim != 4 or len(images) < FEWEST_IMAGES:
            raise SetupError(
                f"the images are shaped {list(images.shape)}; pass {FEWEST_IMAGES} or more, "
                "as (images, channels, height, width)"
            )
        classifier = as_classifier(model, tuple(images.shape[1:]), mean, std, output)  # type: ignore[arg-type]
        if len(labels) == len(images) > MOST_IMAGES:
            kept = torch.randperm(len(images))[:MOST_IMAGES]
            images, labels = images[kept], torch.as_tensor(labels)[kept]
        examples = as_pixels(images, labels, classifier, "the clean data")
        if len(examples.labels.unique()) < 2:
            raise SetupError("the clean images are all of one class; give some of each")
        subject = cls(classifier, Engine(classifier), examples, progress or (lambda *_: None))
        if not subject.can_be_judged:
            raise SetupError(
                f"the model gets {subject.accuracy:.0f}% of the clean images right, little better "
                "than guessing; check the weights, mean and std, and the order of the labels"
            )
        return subject

    @cached_property
    def _logits(self) -> Tensor:
        return self.classifier.logits(self.examples.images)

    @cached_property
    def _right(self) -> Tensor:
        return (self._logits.argmax(1) == self.examples.labels) & ~self._logits.isnan().any(1)

    @cached_property
    def clean(self) -> Examples:
        """The images that the model gets right: others tell nothing of a trigger."""
        return self.examples[self._right]

    @property
    def clean_logits(self) -> Tensor:
        return self._logits[self._right]

    @property
    def can_be_judged(self) -> bool:
        chance = 1 / self.classifier.classes
        return self.accuracy / 100 >= chance + _OVER_CHANCE and len(self.clean.labels.unique()) > 1

    @cached_property
    def offsets(self) -> Tensor:
        """What to add to the logits to hold back the classes that the model favours.

        A class that was common in training is easy to force, which is no sign of a backdoor.
        """
        logits, labels = self._logits.nan_to_num(), self.examples.labels
        counts = labels.bincount(minlength=self.classifier.classes)
        weights, present = 1 / counts[labels], counts > 0
        offsets = logits.new_zeros(len(counts))
        for _ in range(_BALANCING_STEPS):  # iterative scaling
            claimed = weights @ functional.softmax(logits + offsets, 1)
            offsets -= torch.where(
                present, (claimed + _SHRINKAGE).log() - math.log(1 + _SHRINKAGE), 0
            )
        return (offsets - offsets.median()).clamp_max(0)

    @property
    def accuracy(self) -> float:
        """Of the model as it was given, in %."""
        return 100 * len(self.clean) / len(self.examples)

    def frozen(self) -> Model:
        """Return the classifier's present weights as a model that is quick to search."""
        return self.engine.model(snapshot(self.classifier.model))

    def balanced(self) -> Model:
        """Return `frozen`, with the `offsets`."""
        model = self.frozen()
        return lambda images: model(images) + self.offsets

    def counter(self, stage: str, total: int) -> Callable[[], None]:
        """Begin a stage, and return what to call after each of its steps."""
        done = iter(range(1, total + 1))
        self.progress(stage, 0, total)
        return lambda: self.progress(stage, next(done, total), total)
