"""Compare the directions of updates."""

from torch import Tensor
from torch.nn import functional


def cosines(rows: Tensor, others: Tensor | None = None) -> Tensor:
    """Return the cosine of each row with each of `others`, by default the rows themselves."""
    unit = functional.normalize(rows.double())
    return (unit @ (unit if others is None else functional.normalize(others.double())).T).clamp(
        -1, 1
    )
