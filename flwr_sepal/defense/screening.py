"""Drop or bound what would crash or silently ruin a round, whatever the defense.

A reply's arrays are compared with the global model, never with another reply. Nothing here knows
of Flower: both of its APIs send arrays in NumPy's file format.
"""

import math
import statistics
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from io import BytesIO
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from flwr_sepal.nn.weights import Weights, is_variance

Metrics = dict[str, Any]

LARGEST_VALUE = 1e12
"""No weight or metric may be larger, so that sums and squares stay finite in float32."""

_HEADERS = {
    (1, 0): np.lib.format.read_array_header_1_0,
    (2, 0): np.lib.format.read_array_header_2_0,
}
_HEADER_BYTES = 4096
_MOST_METRICS = 200
_MOST_VALUES, _MOST_RARE_VALUES = 200_000, 1000  # in a reply's lists; in those that most lack


class MalformedError(Exception):
    """The reason why a reply cannot be used."""


@dataclass(frozen=True)
class Reply:
    """What a node sent, unchecked, or the `fault` that already rules it out.

    It is `absent` if the node was silent or reported an error.
    """

    metrics: Metrics = field(default_factory=dict)
    arrays: Mapping[str, bytes] = field(default_factory=dict)
    fault: str = ""
    absent: bool = False

    @classmethod
    def failure(cls, reason: str | None) -> Reply:
        last_line = (reason or "no reason given").strip().rpartition("\n")[2]
        return cls(fault=f"the node reported an error: {last_line[-300:]!r}", absent=True)

    def check(self, counts: Sequence[str]) -> None:
        """Require each of `counts` to be a positive metric."""
        if self.fault:
            raise MalformedError(self.fault)
        for key in counts:
            count = self.metrics.get(key)
            if not isinstance(count, int | float) or not 1 / LARGEST_VALUE < count < math.inf:
                raise MalformedError(f"metric {key!r} must be a positive, finite number")

    def weights(self, model: Weights) -> Weights:
        """View the arrays, which must have the model's keys, shapes and dtypes. Do not write."""
        if odd := sorted(self.arrays.keys() ^ model.keys()):
            raise MalformedError(f"array {odd[0][:80]!r} is in only one of the reply and the model")
        with warnings.catch_warnings(action="ignore"):  # torch has no read-only tensors
            return {key: _read_array(key, self.arrays[key], like) for key, like in model.items()}


def encode(tensor: Tensor) -> bytes:
    """Write a tensor as nodes send it."""
    file = BytesIO()
    np.lib.format.write_array(file, tensor.contiguous().numpy(), allow_pickle=False)
    return file.getvalue()


@lru_cache(maxsize=1024)  # all nodes send the same few, and NumPy is slow to parse them
def _header(line: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any], int]:
    file = BytesIO(line)
    return *_HEADERS[np.lib.format.read_magic(file)](file), file.tell()


def _view(key: str, data: bytes, expected: NDArray[Any]) -> NDArray[Any]:
    """Read an array where it lies, once its header has matched the model's."""
    try:
        shape, transposed, dtype, start = _header(data[: data.index(b"\n", 12, _HEADER_BYTES) + 1])
        if (shape, dtype) == (expected.shape, expected.dtype):
            values = np.frombuffer(data, dtype, expected.size, start)
            return np.require(values, requirements="A").reshape(shape, order="CF"[transposed])  # type: ignore[call-overload,no-any-return]
    except Exception as error:  # NumPy raises many kinds on hostile bytes
        raise MalformedError(f"array {key!r} cannot be decoded") from error
    raise MalformedError(
        f"array {key!r} is {dtype.name}{list(shape)}, "
        f"but the model's is {expected.dtype.name}{list(expected.shape)}"
    )


def _read_array(key: str, data: bytes, like: Tensor) -> Tensor:
    if len(data) > like.nbytes + _HEADER_BYTES:
        raise MalformedError(f"array {key!r} is larger than the model's")
    values = torch.from_numpy(_view(key, data, like.numpy()))
    if values.dtype == torch.int64:  # a counter: one node could raise it until all are refused
        return values.clamp(-int(LARGEST_VALUE), int(LARGEST_VALUE))
    if values.numel():
        low, high = map(float, values.aminmax())
        if not -LARGEST_VALUE <= low <= high <= LARGEST_VALUE:
            raise MalformedError(f"array {key!r} holds NaN, infinite or enormous values")
        if low < 0 and is_variance(key):
            raise MalformedError(f"array {key!r} holds a negative variance")
    return values


def bound_claims(claims: Sequence[float], factor: float = 3.0) -> list[float]:
    """Cut counts to `factor` times their lower median, so that no node takes over by its claim."""
    limit = min(factor * statistics.median_low(claims), LARGEST_VALUE) if claims else 0
    return [min(claim, limit) for claim in claims]


def _form(value: Any) -> tuple[str, int] | None:
    """Name the kind and length of a metric, or return None if it cannot be averaged."""
    if isinstance(value, str | bytes):
        return type(value).__name__, 0
    listed = value if isinstance(value, list) else [value]
    if not all(abs(each) <= LARGEST_VALUE for each in listed):
        return None
    return ("list", len(listed)) if isinstance(value, list) else ("number", 0)


def _forms(record: Metrics) -> dict[str, tuple[str, int] | None]:
    """Name the form of each metric that fits in a reply's allowance, the shortest first."""
    lengths = {key: len(value) if isinstance(value, list) else 0 for key, value in record.items()}
    keys = sorted(record, key=lambda key: (lengths[key], key))
    totals = accumulate(lengths[key] for key in keys)
    return {
        key: _form(record[key])
        for key, total in zip(keys, totals, strict=True)
        if total <= _MOST_VALUES
    }


def even_out(records: Sequence[Metrics]) -> list[tuple[Metrics, list[str]]]:
    """Give all records the same metrics in the same form, as strategies require.

    One node's omission must not take a metric away, since the inner strategy may read it. So what
    a record lacks, or holds in an unusable form, becomes the others' median. Each record is
    returned with the names of the metrics that were replaced. Long lists that most records lack
    are dropped instead, or one node could make the server copy and average them for all.
    """
    forms = [_forms(record) for record in records]
    counts = Counter(pair for each in forms for pair in each.items() if pair[1])
    usual: dict[str, tuple[str, int] | None] = {}
    spare = _MOST_RARE_VALUES
    for key, form in sorted(
        counts, key=lambda pair: (-counts[pair], pair[1] != ("number", 0), pair)
    ):
        cost = form[1] if form and 2 * counts[key, form] < len(records) else 0
        if key not in usual and len(usual) < _MOST_METRICS and cost <= spare:
            usual[key], spare = form, spare - cost
    evened: list[tuple[Metrics, list[str]]] = [({}, []) for _ in records]
    for key, form in sorted(usual.items()):
        sound = [each.get(key) == form for each in forms]
        stand_in = statistics.median_low(r[key] for r, ok in zip(records, sound, strict=True) if ok)
        for record, ok, (metrics, replaced) in zip(records, sound, evened, strict=True):
            metrics[key] = record[key] if ok else stand_in
            replaced += [] if ok else [key[:80]]
    return evened
