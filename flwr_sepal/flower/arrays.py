"""Move weights between torch and Flower's records."""

import torch
from flwr.app import Array, ArrayRecord

from flwr_sepal.nn.weights import Weights

NUMPY = "numpy.ndarray"
"""Flower's name for arrays in NumPy's file format."""


def to_weights(record: ArrayRecord) -> Weights:
    return {key: torch.from_numpy(array.numpy()) for key, array in record.items()}


def to_array(data: bytes, like: torch.Tensor) -> Array:
    """Wrap an array that is already encoded."""
    return Array(str(like.dtype).removeprefix("torch."), tuple(like.shape), NUMPY, data)


def to_record(weights: Weights) -> ArrayRecord:
    return ArrayRecord({key: Array(value.contiguous()) for key, value in weights.items()})
