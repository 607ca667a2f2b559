"""FLTrust (Cao et al., 2021)."""

from pydantic import PositiveFloat, PositiveInt, PrivateAttr
from torch import Tensor

from flwr_sepal import Defense, Round, Verdict, Workbench
from flwr_sepal.toolkit import Examples, Recipe, cosines, snapshot


def trust_verdicts(changes: Tensor, reference: Tensor) -> list[Verdict]:
    """Weight each update by its positive cosine to the server's, and give it the same length."""
    trusts = cosines(changes, reference[None])[:, 0].tolist()
    return [
        Verdict(score=trust, weight=trust, scale=float(reference.norm() / change.norm()))
        if trust > 0
        else Verdict(False, "points away from the server's own update", trust, weight=0.0)
        for change, trust in zip(changes, trusts, strict=True)
    ]


class FLTrust(Defense):
    """Trust updates as far as they agree with one that the server trains on root data."""

    root_size: PositiveInt = 100
    """Clean images in the root data, which comes from the training split."""
    epochs: PositiveInt = 10
    """Passes over them. Ten make about as many steps as a client's one pass."""
    learning_rate: PositiveFloat = 0.02
    """Of the server's SGD."""

    rebuilt = ("_root",)
    _root: Examples = PrivateAttr()

    def prepare(self, bench: Workbench) -> None:
        self._root = bench.require_clean_data("FLTrust").sample(self.root_size)

    def judge(self, round: Round) -> list[Verdict]:
        with round.bench.classifier.load(round.model).trainable() as classifier:
            Recipe(self.epochs, 32, self.learning_rate).train(classifier, self._root)
        return trust_verdicts(round.changes, round.change(snapshot(classifier.model)))
