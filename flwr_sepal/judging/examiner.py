"""Put updates, new or old, into a model and measure them against their round's reference."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor

from flwr_sepal.classifier import Classifier
from flwr_sepal.defense import Round, Workbench
from flwr_sepal.judging.ledger import Entry, Page
from flwr_sepal.search.probes import Probes
from flwr_sepal.search.shifts import Family, Shift, Subject, gain, lean, replay, search
from flwr_sepal.weights import Weights, flatten, is_statistic, unflatten


def statistics_quantile(round: Round, level: float) -> Weights:
    """Return a quantile, over a round's updates, of each BatchNorm statistic."""
    return {
        key: torch.stack([u.weights[key].float() for u in round.updates]).quantile(level, dim=0)
        for key in round.model
        if is_statistic(key)
    }


class Examiner:
    """Owns two copies of the model: `subject` for what is examined, `reference` to compare with."""

    def __init__(self, bench: Workbench) -> None:
        self.keys = bench.parameter_keys
        self.subject, self.reference = bench.classifier, copy.deepcopy(bench.classifier)

    def open_page(
        self, round: Round, changes: Sequence[Tensor], families: Sequence[Sequence[Family]]
    ) -> Page:
        """Search each change for the families of trigger listed for it.

        All models get the round's median BatchNorm statistics, so that only parameters differ.
        """
        weights = round.model | statistics_quantile(round, 0.5)
        page = Page(round.number, weights, Probes.make(self.reference.load(weights)))
        reference = Subject(self.reference, page.probes)
        for update, change, wanted in zip(round.updates, changes, families, strict=True):
            subject = Subject(self._changed(page, change), page.probes)
            shifts = [shift for family in wanted for shift in search(subject, reference, family)]
            entry = Entry(update.node, round.number, change, lean(subject, reference), shifts)
            page.entries.append(entry)
        return page

    def replay(self, page: Page, shifts: Sequence[Shift]) -> list[dict[Entry, float]]:
        """Return each trigger's gain on each of a page's updates."""
        gains: list[dict[Entry, float]] = [{} for _ in shifts]
        if shifts:
            before = replay(self.reference.load(page.reference), page.probes, shifts)
            for entry in page.entries:
                after = replay(self._changed(page, entry.change), page.probes, shifts)
                for found, value in zip(gains, map(gain, shifts, after, before), strict=True):
                    found[entry] = value
        return gains

    def compare(
        self,
        model: Weights,
        reference: Weights,
        probes: Probes,
        family: Family,
        target: int | None = None,
    ) -> list[Shift]:
        """Search in full, for one class or for all, what one model has that another lacks."""
        subject = Subject(self.subject.load(model), probes)
        baseline = Subject(self.reference.load(reference), probes)
        return search(subject, baseline, family, [(10, 8, 5)], target)

    def weights(self, page: Page, change: Tensor) -> Weights:
        return unflatten(flatten(page.reference, self.keys) + change, page.reference, self.keys)

    def _changed(self, page: Page, change: Tensor) -> Classifier:
        return self.subject.load(self.weights(page, change))
