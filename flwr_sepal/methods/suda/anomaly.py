"""The median absolute deviation test on trigger sizes (SuDA, section 4.2)."""

import math
from collections.abc import Sequence

import numpy as np

_NORMAL_CONSISTENCY = 1.4826


def anomaly_index(sizes: Sequence[float], label: int) -> float:
    """Return how many robust standard deviations a label's size lies below the median.

    The result is NaN where the sizes decide nothing: some are not numbers, or the label and most
    others are equal. It is infinite where most are equal and the label is not.
    """
    median = float(np.median(sizes))
    spread = _NORMAL_CONSISTENCY * float(np.median(np.abs(np.subtract(sizes, median))))
    gap = median - sizes[label]
    return gap / spread if spread else gap * math.inf
