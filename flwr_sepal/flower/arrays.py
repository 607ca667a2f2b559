"""Move weights between torch and Flower's records."""

from collections.abc import Iterable
from typing import Any

import torch
from flwr.app import Array, ArrayRecord
from numpy.typing import NDArray

from flwr_sepal.errors import SetupError
from flwr_sepal.nn.weights import Weights

NUMPY = "numpy.ndarray"
"""Flower's name for arrays in NumPy's file format."""

NUMBERS = "send the weights as float32 or float16 (Flower cannot carry bfloat16: call .float())"


def to_weights(record: ArrayRecord) -> Weights:
    return to_tensors((key, array.numpy()) for key, array in record.items())


def to_tensors(arrays: Iterable[tuple[str, NDArray[Any]]]) -> Weights:
    try:
        return {key: torch.from_numpy(array) for key, array in arrays}
    except TypeError as error:
        raise SetupError(f"the global arrays cannot be read ({error}); {NUMBERS}") from error


def to_array(data: bytes, like: torch.Tensor) -> Array:
    """Wrap an array that is already encoded."""
    return Array(str(like.dtype).removeprefix("torch."), tuple(like.shape), NUMPY, data)


def to_record(weights: Weights) -> ArrayRecord:
    return ArrayRecord({key: Array(value.contiguous()) for key, value in weights.items()})
