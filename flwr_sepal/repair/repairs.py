"""Take a backdoor out of the aggregate, and keep each repair only if it passes the harm check."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from flwr_sepal.nn.batchnorm import Calibration
from flwr_sepal.nn.classifier import Classifier
from flwr_sepal.nn.images import Examples
from flwr_sepal.nn.weights import Weights, flatten, parameter_keys, snapshot, unflatten
from flwr_sepal.repair.desensitize import desensitize
from flwr_sepal.repair.harm import HarmCheck
from flwr_sepal.triggers.shifts import Shift

_KEPT_BY_RETRACTION, _KEPT_BY_UNLEARNING = 0.85, 0.72


@dataclass
class Repairs:
    """One round's repairs to `weights`. `changed` and `original` are models to overwrite."""

    weights: Weights
    changed: Classifier
    original: Classifier
    clean: Examples | None

    @cached_property
    def _check(self) -> HarmCheck:
        return HarmCheck(self.original.load(self.weights), self.clean)

    def retract(self, debt: Tensor) -> float:
        """Subtract the largest harmless part of `debt` from the parameters, and return that part.

        It is 0 if even an eighth does too much harm.
        """
        keys, images = parameter_keys(self.changed.model), self._check.examples.images
        parameters = flatten(self.weights, keys)
        calibration = Calibration(self.original.load(self.weights), images)
        for part in (1.0, 0.5, 0.25, 0.125):
            self.changed.load(unflatten(parameters - part * debt, self.weights, keys))
            calibration.apply(self.changed)
            if self._keep(_KEPT_BY_RETRACTION):
                self.__dict__.pop("_check")  # its lookalikes were those of the earlier weights
                return part
        return 0.0

    def unlearn(self, shifts: Sequence[Shift]) -> int:
        """Make the model ignore each trigger, and return for how many that was harmless."""
        kept = 0
        for shift in shifts:
            images = self._check.examples.images
            desensitize(self.changed.load(self.weights), images, shift)
            kept += self._keep(_KEPT_BY_UNLEARNING)
        return kept

    def _keep(self, confidence: float) -> bool:
        if passed := self._check.passes(self.changed, confidence):
            self.weights = snapshot(self.changed.model)
        return passed
