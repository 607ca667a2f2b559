"""One round's means of measuring: the mean model, changed copies of it, and probe images."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from flwr_sepal.defense import Round
from flwr_sepal.nn.engine import Engine, Model
from flwr_sepal.nn.images import Examples
from flwr_sepal.nn.weights import Weights, flatten, is_statistic, unflatten, weighted_mean
from flwr_sepal.nn.whitening import Whitener
from flwr_sepal.triggers.probes import make_blobs, make_lookalikes
from flwr_sepal.triggers.recovered import RecoveredTrigger
from flwr_sepal.triggers.search import Contrast, centred_logits

PROBES = 8
"""Of each kind: blobs, and images in which the model sees a class."""

_RIDGE = 0.6


class Probing:
    """Measures around the mean of a round's models. Changes are vectors, as in `Round.change`."""

    def __init__(self, round: Round, engine: Engine, clean: Examples | None) -> None:
        self.classifier, self._engine, self._clean = round.bench.classifier, engine, clean
        self.keys, sent = round.bench.parameter_keys, [each.weights for each in round.updates]
        averaged = [*self.keys, *filter(is_statistic, round.model)]
        mean = weighted_mean(
            [{key: each[key] for key in averaged} for each in sent], [1] * len(sent)
        )
        self.weights: Weights = round.model | mean
        self.shapes = [round.model[key].shape for key in self.keys]
        self._parameters = flatten(self.weights, self.keys).to(
            self.classifier.device, torch.float32
        )

    @cached_property
    def images(self) -> Tensor:
        """Blobs and then lookalikes. Clean images take the place of the lookalikes, since nobody
        can hide a backdoor on real images and keep it."""
        classifier = self.classifier.load(self.weights)
        blobs = make_blobs(PROBES, classifier.shape).to(classifier.device)
        shown = self._clean.sample(PROBES) if self._clean else make_lookalikes(classifier, PROBES)
        return torch.cat([blobs, shown.images.to(classifier.device)])

    @cached_property
    def mean_model(self) -> Model:
        return self._engine.model(self.weights)

    def contrast(self, change: Tensor, groups: int = 0) -> Contrast:
        """Compare the mean model plus a change with the mean model less it."""
        subject, reference = (
            self._engine.model(unflatten(self._parameters + sign * change, self.weights, self.keys))
            for sign in (1, -1)
        )
        return Contrast(subject, reference, self.images, groups)

    def whitener(self, references: Tensor, ridge: float = _RIDGE) -> Whitener:
        return Whitener(references, self.shapes, ridge)

    def slope(self, trigger: RecoveredTrigger) -> Tensor:
        """Return the gradient, in the parameters, of how far a trigger raises its target's logit.

        Its dot product with an update is that update's *reaction*, to first order.
        """
        shown = torch.stack([self.images, trigger.stamp(self.images)])
        with self.classifier.load(self.weights).trainable() as classifier:
            named = classifier.eval().model.state_dict(keep_vars=True)
            rise = centred_logits(classifier, shown).diff(dim=0)[..., trigger.target].mean()
            return _gradient(rise, [named[key] for key in self.keys])

    def class_offsets(self, changes: Tensor) -> Tensor:
        """Return each change's effect on the output layer's bias, or else on its weights' sums.

        Training raises it for the classes of which a node holds more than the model expects.
        """
        classes, pieces = (
            self.classifier.classes,
            changes.split([s.numel() for s in self.shapes], 1),
        )
        for shape, piece in reversed(list(zip(self.shapes, pieces, strict=True))):
            if shape[:1] == (classes,):
                offsets: Tensor = piece.reshape(len(changes), classes, -1).sum(2).cpu()
                return offsets
        return torch.zeros(len(changes), classes)


def _gradient(value: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    learning = [each for each in parameters if each.requires_grad]
    slopes = iter(torch.autograd.grad(value, learning, materialize_grads=True))
    pieces = [next(slopes) if each.requires_grad else torch.zeros_like(each) for each in parameters]
    return torch.cat([piece.flatten() for piece in pieces]).nan_to_num(0, 0, 0)
