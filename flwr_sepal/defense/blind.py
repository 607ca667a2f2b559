"""The workbench for a model in which no trigger can be searched."""

from collections.abc import Sequence

from flwr_sepal.defense import Workbench
from flwr_sepal.errors import UnsearchableError
from flwr_sepal.nn.classifier import Classifier
from flwr_sepal.nn.images import Examples


class BlindWorkbench(Workbench):
    """It knows which arrays are parameters. Asked for a classifier, it says why there is none."""

    reason: str

    def __init__(self, reason: str, parameter_keys: Sequence[str] = ()) -> None:
        vars(self).update(reason=reason, parameter_keys=list(parameter_keys))

    @property
    def classifier(self) -> Classifier:
        raise UnsearchableError(self.reason)

    def require_clean_data(self, defense: str) -> Examples:
        raise UnsearchableError(self.reason)

    def __repr__(self) -> str:
        return f"BlindWorkbench({self.reason!r})"
