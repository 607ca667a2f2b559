"""Drop replies that would crash or silently ruin a round, whatever the defense.

Each reply is compared with the global model, never with another reply.
"""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from io import BytesIO

import numpy as np
import torch
from flwr.app import Array, Message, MetricRecord
from torch import Tensor

from flwr_sepal.defense import Update
from flwr_sepal.weights import Weights, is_variance

LARGEST_VALUE = 1e12
"""No weight may be larger, so that sums and squares of weights stay finite in float32."""

_HEADER_BYTES = 4096


class MalformedError(Exception):
    """The reason why a reply cannot be used."""


def read_update(reply: Message, model: Weights, count_keys: Sequence[str]) -> Update:
    """Decode a training reply. Each of `count_keys` must be a positive metric; the first is its
    example count."""
    if reply.has_error():
        last_line = (reply.error.reason or "no reason given").strip().rpartition("\n")[2]
        raise MalformedError(f"the node reported an error: {last_line[-300:]!r}")
    content = reply.content
    if len(content.array_records) != 1 or len(content.metric_records) != 1:
        raise MalformedError("the reply must hold one ArrayRecord and one MetricRecord")
    (arrays,), (metrics,) = content.array_records.values(), content.metric_records.values()
    if odd := sorted(arrays.keys() ^ model.keys()):
        raise MalformedError(f"array {odd[0][:80]!r} is in only one of the reply and the model")
    counts = [_read_count(metrics, key) for key in count_keys]
    weights = {key: _read_array(key, arrays[key], like) for key, like in model.items()}
    return Update(reply.metadata.src_node_id, weights, counts[0])


def _read_count(metrics: MetricRecord, key: str) -> float:
    count = metrics.get(key)
    if not isinstance(count, int | float) or not 1 / LARGEST_VALUE < count < math.inf:
        raise MalformedError(f"metric {key!r} must be a positive, finite number")
    return min(count, LARGEST_VALUE)


def _read_array(key: str, array: Array, like: Tensor) -> Tensor:
    expected = like.numpy()
    if len(array.data) > expected.nbytes + _HEADER_BYTES:
        raise MalformedError(f"array {key!r} is larger than the model's")
    try:
        values = np.lib.format.read_array(BytesIO(array.data), allow_pickle=False)
    except Exception as error:  # NumPy raises many kinds on hostile bytes
        raise MalformedError(f"array {key!r} cannot be decoded") from error
    if values.shape != expected.shape or values.dtype != expected.dtype:
        raise MalformedError(
            f"array {key!r} is {values.dtype.name}{list(values.shape)}, "
            f"but the model's is {expected.dtype.name}{list(expected.shape)}"
        )
    if values.size:
        low, high = float(values.min()), float(values.max())
        if not -LARGEST_VALUE <= low <= high <= LARGEST_VALUE:
            raise MalformedError(f"array {key!r} holds NaN, infinite or enormous values")
        if low < 0 and is_variance(key):
            raise MalformedError(f"array {key!r} holds a negative variance")
    return torch.from_numpy(values)


def bound_claims(claims: Sequence[float], factor: float = 3.0) -> list[float]:
    """Cut counts to `factor` times their lower median, so that no node takes over by its claim."""
    limit = factor * statistics.median_low(claims) if claims else 0
    return [min(claim, limit) for claim in claims]


def shared_metrics(records: Sequence[MetricRecord]) -> set[str]:
    """Name the metrics that every record has, finite and of one form, so they can be averaged."""
    forms = Counter(
        (key, np.shape(value))
        for record in records
        for key, value in record.items()
        if np.isfinite(np.asarray(value, dtype=float)).all()
    )
    return {key for (key, _), count in forms.items() if count == len(records)}
