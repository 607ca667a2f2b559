"""Krum and Multi-Krum (Blanchard et al., 2017), by Flower's own selection rule."""

from flwr.app import RecordDict
from flwr.serverapp.strategy.multikrum import select_multikrum

from flwr_sepal import Defense, Round, Verdict
from flwr_sepal.lab import to_record
from flwr_sepal.toolkit import Fraction


class Krum(Defense):
    """Keep the update with the least squared distance to its n - f - 2 nearest neighbours."""

    tolerated_share: Fraction = 0.3
    """f over n: an assumption, never the true count. SuDA's paper uses 6 of 20."""

    def kept(self, updates: int) -> int:
        return 1

    def judge(self, round: Round) -> list[Verdict]:
        count = len(round.updates)
        contents = [
            RecordDict({"arrays": to_record({"change": c.double()})}) for c in round.changes
        ]
        chosen = select_multikrum(contents, int(self.tolerated_share * count), self.kept(count))
        return [
            Verdict(weight=1.0)
            if any(content is each for each in chosen)
            else Verdict(False, "far from other updates")
            for content in contents
        ]


class MultiKrum(Krum):
    """Average, with equal weights, the several updates that Krum scores best."""

    kept_share: Fraction = 0.4
    """m over n. SuDA's paper uses 8 of 20."""

    def kept(self, updates: int) -> int:
        return max(1, round(self.kept_share * updates))
