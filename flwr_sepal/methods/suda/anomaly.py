"""The median absolute deviation test on trigger sizes (SuDA, section 4.2)."""

import math
from collections.abc import Sequence

import numpy as np


def anomaly_index(sizes: Sequence[float], label: int) -> float:
    """Return how many robust standard deviations a label's size lies below the median.

    The result is NaN where the sizes decide nothing: some are not numbers, or the label and most
    others are equal. It is infinite where most are equal and the label is not.
    """
    from scipy.stats import median_abs_deviation  # slow to import

    spread = float(median_abs_deviation(sizes, scale="normal"))
    gap = float(np.median(sizes)) - sizes[label]
    return gap / spread if spread else gap * math.inf
