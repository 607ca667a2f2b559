"""Take what excluded nodes have taught out of the model, and leave the ordinary part of it in.

Subtracting their updates whole would also subtract what they taught of the task, and leave the
other nodes' corrections to it unopposed. Only the whitened part goes, which the bystanders say
nothing about. Whitening damps the backdoor too, so that part is subtracted several times over.
"""

from collections.abc import Collection

from torch import Tensor

from flwr_sepal.defense import Round
from flwr_sepal.methods.sepal.cases import Case
from flwr_sepal.nn.batchnorm import Calibration
from flwr_sepal.nn.weights import Weights, is_statistic, snapshot
from flwr_sepal.nn.whitening import Whitener
from flwr_sepal.triggers.probes import make_lookalikes

_RIDGE, _FACTOR = 1.0, 2.5
_CALIBRATION_IMAGES = 40


def retract(
    round: Round, weights: Weights, case: Case, bystanders: Tensor, excluded: Collection[int]
) -> tuple[Weights, int]:
    """Return the new weights, and how many updates were retracted."""
    account, classifier = round.account, round.bench.classifier
    owed = (account.lots([node], case.since[node]) for node in case.strikes)
    debts = [left for lots in owed if (left := [lot for lot in lots if lot.kept])]
    if not debts or not len(bystanders):
        return weights, 0
    whiten = Whitener(bystanders, [weights[key].shape for key in account.keys], _RIDGE)
    since = min(lots[0].first for lots in debts)
    others = [lot for lot in account.lots(since=since) if lot.kept and lot.node not in excluded]
    usual = account.effect(others) / max(1e-9, sum(lot.share * lot.kept for lot in others))
    images = make_lookalikes(classifier.load(weights), _CALIBRATION_IMAGES).images
    calibration = Calibration(classifier, images)
    for lots in debts:
        excess = account.effect(lots) - sum(lot.share * lot.kept for lot in lots) * usual
        weights = account.retract_as(
            weights, lots, _FACTOR * whiten(excess.to(bystanders.device)).cpu()
        )
    followed = snapshot(calibration.apply(classifier.load(weights)).model)
    statistics = {key: followed[key] for key in filter(is_statistic, weights)}
    return weights | statistics, sum(map(len, debts))
