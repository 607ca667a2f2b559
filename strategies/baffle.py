"""BaFFLe (Andreina et al., 2021). The nodes' side is in client_app/validation.py."""

import logging

import torch
from pydantic import Field, PositiveInt, PrivateAttr
from sklearn.neighbors import LocalOutlierFactor
from torch import Tensor

from flwr_sepal import Defense, Repair, Round
from flwr_sepal.toolkit import Fraction, Weights

CANDIDATE, VOTE = "candidate", "poisoned"


def class_errors(predicted: Tensor, labels: Tensor, classes: int) -> Tensor:
    """Return the share of examples that are wrong, by true class and then by predicted class."""
    wrong = predicted != labels
    counts = [values[wrong].bincount(minlength=classes) for values in (labels, predicted)]
    return torch.cat(counts) / len(labels)


def is_outlier(errors: Tensor) -> bool:
    """Tell whether the last change in a series of `class_errors` is unlike the earlier ones.

    Its local outlier factor is compared with the mean factor of the latest quarter of them.
    """
    changes = errors.diff(dim=0).double().numpy()
    recent = max(1, (len(changes) - 1) // 4)
    window = len(changes) - 1 - recent
    factors = [
        -LocalOutlierFactor(max(1, window // 2), novelty=True)
        .fit(changes[index - window : index])
        .score_samples(changes[[index]])[0]
        for index in range(window, len(changes))
    ]
    return bool(factors[-1] > sum(factors[:-1]) / recent)


class Baffle(Defense):
    """Nodes test each new global model on their own data, and a quorum can refuse it."""

    validators: PositiveInt = 10
    """Nodes asked each round."""
    quorum: Fraction = 0.5
    """The share of votes that refuses a model."""
    look_back: int = Field(20, ge=4)
    """How many accepted models a candidate is compared with."""
    warm_up: int = Field(8, ge=4)
    """Models accepted unasked, to make a history."""

    rebuilt = ("_seen",)  # nodes forget what they were sent
    _accepted: dict[str, Weights] = PrivateAttr(default_factory=dict)
    _seen: dict[int, set[str]] = PrivateAttr(default_factory=dict)

    @property
    def consults_nodes(self) -> bool:
        return True

    def purify(self, round: Round, aggregate: Weights) -> Repair:
        votes = []
        if len(self._accepted) >= min(self.warm_up, self.look_back):
            votes = self._poll(round, aggregate)
        evidence = {"validators": len(votes), "votes-against": sum(votes)}
        if votes and sum(votes) >= self.quorum * len(votes):
            return Repair(
                None, {**evidence, "refused": "a quorum of nodes voted against the model"}
            )
        history = [*self._accepted.items(), (str(round.number), aggregate)]
        self._accepted = dict(history[-self.look_back - 1 :])
        return Repair(aggregate, evidence)

    def _poll(self, round: Round, candidate: Weights) -> list[bool]:
        assert round.federation is not None
        nodes, models = round.federation.nodes(), {}
        for index in torch.randperm(len(nodes))[: self.validators].tolist():
            seen = self._seen.pop(nodes[index], set())
            history = {
                name: {} if name in seen else model for name, model in self._accepted.items()
            }
            models[nodes[index]] = history | {CANDIDATE: candidate}
        answers = round.federation.ask("validate", models)
        if not answers:
            logging.getLogger("flwr").warning("Sepal: no node answered BaFFLe's validate query")
        self._seen |= {node: set(self._accepted) for node in answers}
        return [answer.get(VOTE) == 1 for answer in answers.values()]
