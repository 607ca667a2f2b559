"""Put updates, new or old, into a model and measure them against their round's reference."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor

from flwr_sepal.batchnorm import Calibration, statistics_quantile
from flwr_sepal.classifier import Classifier
from flwr_sepal.defense import Round, Workbench
from flwr_sepal.images import Examples
from flwr_sepal.judging.charges import Charge, Reaction
from flwr_sepal.judging.ledger import Entry, Page
from flwr_sepal.search.first_layer import quicken
from flwr_sepal.search.probes import Probes
from flwr_sepal.search.shifts import Shift, reactions, spread
from flwr_sepal.weights import Weights, flatten, is_statistic, is_variance, snapshot, unflatten

_NEUTRAL_PURITY = 5.5
_QUIET = 0.15  # logits


def gains_and_strays(shift: Shift, excess: Tensor) -> tuple[Tensor, Tensor]:
    """Split each update's excess reaction, shaped (updates, probes, classes), in two: how far it
    goes where the trigger aims, and how far it typically goes elsewhere.

    With few classes there is little elsewhere, so the second leans toward a neutral value.
    """
    if shift.target is None:
        gains = spread(excess)
        return gains, gains.quantile(0.15).clamp_min(_QUIET).expand_as(gains)
    classes, moves = excess.shape[2], excess.mean(1)
    gains = moves[:, shift.target] * classes / (classes - 1)
    elsewhere = (moves.square().sum(1) - gains * moves[:, shift.target]).clamp_min(0)
    return gains, ((elsewhere + (gains / _NEUTRAL_PURITY) ** 2) / (classes - 1)).sqrt()


class Examiner:
    """Owns two copies of the model: `subject` for what is examined, `reference` to compare with."""

    def __init__(self, bench: Workbench, clean: Examples | None) -> None:
        self.statistic_keys = [k for k in bench.classifier.model.state_dict() if is_statistic(k)]
        self.keys, self.clean = bench.parameter_keys + self.statistic_keys, clean
        quicken(bench.classifier)
        self.subject, self.reference = bench.classifier, copy.deepcopy(bench.classifier)

    def open_page(self, round: Round, changes: Sequence[Tensor]) -> Page:
        """Complete each change in parameters with the change in BatchNorm statistics that it
        brings about on the probes. Those that a node sends could hide what its parameters do."""
        parameters, statistics = round.bench.parameter_keys, self.statistic_keys
        base = round.model | statistics_quantile([u.weights for u in round.updates], 0.5)
        start = flatten(base, parameters)
        self.reference.load(unflatten(start + torch.stack(list(changes)).mean(0), base, parameters))
        probes = Probes.make(self.reference, self.clean)
        calibration = Calibration(self.reference, torch.cat([probes.blobs, probes.lookalikes]))

        def calibrated(change: Tensor | float) -> Weights:
            model = self.subject.load(unflatten(start + change, base, parameters))
            return snapshot(calibration.apply(model).model)

        weights = calibrated(0.0) if statistics else base
        if statistics:
            origin = flatten(weights, self.keys)
            changes = [flatten(calibrated(change), self.keys) - origin for change in changes]
        richness = torch.stack([self._class_offsets(change, weights) for change in changes])
        richness = richness - richness.mean(0)
        richness = richness / richness.square().mean().sqrt().clamp_min(1e-12)
        entries = [
            Entry(update.node, round.number, change, rich)
            for update, change, rich in zip(round.updates, changes, richness, strict=True)
        ]
        return Page(round.number, weights, probes, entries)

    def _class_offsets(self, change: Tensor, like: Weights) -> Tensor:
        """Return the change in the output layer's bias, or else in the sums of its weights.

        Training raises it for the classes that a node holds more of than the model expects.
        """
        named, classes = unflatten(change, like, self.keys), self.subject.classes
        for key in reversed(self.keys):
            if not is_statistic(key) and named[key].shape[:1] == (classes,):
                return named[key].float().view(classes, -1).sum(1)
        return change.new_zeros(classes)

    def replay(self, page: Page, charges: Sequence[Charge]) -> None:
        """Note in each charge how each of a page's updates reacts to its trigger."""
        charges = [charge for charge in charges if page.entries[0].key not in charge.reactions]
        if not charges:
            return
        shown = page.probes.lookalikes, torch.stack([charge.shift.pattern for charge in charges])
        before = reactions(self.reference.load(page.reference), *shown)
        after = [reactions(self.changed(page, entry.change), *shown) for entry in page.entries]
        excesses = (torch.stack(after) - before).nan_to_num(0, 0, 0).unbind(1)
        for charge, excess in zip(charges, excesses, strict=True):
            target = charge.shift.target
            gains, strays = (part.tolist() for part in gains_and_strays(charge.shift, excess))
            for entry, gain, stray in zip(page.entries, gains, strays, strict=True):
                richness = 0.0 if target is None else float(entry.richness[target])
                charge.reactions[entry.key] = Reaction(gain, stray, richness, entry.inflated)

    def obeyed(self, model: Classifier, page: Page, charges: Sequence[Charge]) -> list[Shift]:
        """Return the triggers that move a model by as much as would reject an update."""
        if not charges:
            return []
        patterns = torch.stack([charge.shift.pattern for charge in charges])
        moves = reactions(model, page.probes.lookalikes, patterns)
        return [
            charge.shift
            for charge, move in zip(charges, moves, strict=True)
            if gains_and_strays(charge.shift, move[None])[0] >= charge.bar
        ]

    def changed(
        self, page: Page, change: Tensor | float, into: Classifier | None = None
    ) -> Classifier:
        """Load a page's reference plus a change, into `subject` unless told otherwise."""
        moved = flatten(page.reference, self.keys) + change
        weights = unflatten(moved, page.reference, self.keys)
        for key in filter(is_variance, self.statistic_keys):
            weights[key] = weights[key].maximum(page.reference[key] / 100)
        return (into or self.subject).load(weights)
