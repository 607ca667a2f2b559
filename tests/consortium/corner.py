"""A defense that knows where the trigger is, so that every verdict of the test is certain."""

from pydantic import PrivateAttr

from flwr_sepal import Defense, Repair, Verdict
from flwr_sepal.defense import ModelStatus


class Corner(Defense):
    """Excludes a node once three of its updates have stood out in the first pixel's weights."""

    _strikes: dict[int, int] = PrivateAttr(default_factory=dict)

    def pardon(self, node):
        self._strikes.pop(node, None)

    def judge(self, round):
        before = round.model["1.weight"]
        moved = [(update.weights["1.weight"] - before)[:, 0].norm() for update in round.updates]
        for update, length in zip(round.updates, moved, strict=True):
            stands_out = int(length > 5 * sorted(moved)[1])
            self._strikes[update.node] = self._strikes.get(update.node, 0) + stands_out
        return [Verdict.unless(self._strikes[u.node] >= 3, "the corner") for u in round.updates]

    def purify(self, round, aggregate):
        excluded = [node for node, strikes in self._strikes.items() if strikes >= 3]
        lots = [lot for lot in round.account.lots(excluded) if lot.kept]
        found = ModelStatus.BACKDOOR_REMOVED if lots else ModelStatus.NOT_EXAMINED
        return Repair(round.account.retract(aggregate, lots), model=found)
