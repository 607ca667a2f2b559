"""The parts that attacks, triggers and defenses are built from, the built-in ones included."""

from flwr_sepal.adversary.attack import tune_trigger
from flwr_sepal.defense.clipping import clipped, median_norm
from flwr_sepal.defense.similarity import cosines
from flwr_sepal.methods.suda.objective import alignment
from flwr_sepal.nn.classifier import Classifier
from flwr_sepal.nn.features import layer_inputs, outputs_and_features
from flwr_sepal.nn.images import Examples, Shape
from flwr_sepal.nn.runtime import default_device, derive_seed, seeded
from flwr_sepal.nn.training import Recipe, plain_loss
from flwr_sepal.nn.weights import (
    Weights,
    flatten,
    parameter_keys,
    snapshot,
    unflatten,
    weighted_mean,
)
from flwr_sepal.nn.whitening import Whitener
from flwr_sepal.options import Fraction

__all__ = [
    "Classifier",
    "Examples",
    "Fraction",
    "Recipe",
    "Shape",
    "Weights",
    "Whitener",
    "alignment",
    "clipped",
    "cosines",
    "default_device",
    "derive_seed",
    "flatten",
    "layer_inputs",
    "median_norm",
    "outputs_and_features",
    "parameter_keys",
    "plain_loss",
    "seeded",
    "snapshot",
    "tune_trigger",
    "unflatten",
    "weighted_mean",
]
