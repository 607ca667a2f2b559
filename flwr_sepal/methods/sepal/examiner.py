"""Put updates, new or old, into a model and measure them against their round's reference."""

import copy
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from flwr_sepal.defense import Round, Workbench
from flwr_sepal.methods.sepal.charges import Charge, Reaction
from flwr_sepal.methods.sepal.ledger import Entry, Page, mean_change
from flwr_sepal.nn.batchnorm import Calibration, statistics_quantile
from flwr_sepal.nn.engine import Engine, Model, Panel
from flwr_sepal.nn.first_layer import quicken
from flwr_sepal.nn.images import Examples
from flwr_sepal.nn.weights import Weights, flatten, is_statistic, is_variance, unflatten
from flwr_sepal.triggers.probes import Probes
from flwr_sepal.triggers.shifts import Shift, reactions, reactions_of_all, spread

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
    """Owns two copies of the model, `subject` and `reference`, for work that changes weights."""

    def __init__(self, bench: Workbench, clean: Examples | None) -> None:
        self.statistic_keys = [k for k in bench.classifier.model.state_dict() if is_statistic(k)]
        self.keys, self.clean = bench.parameter_keys + self.statistic_keys, clean
        self.engine = Engine(bench.classifier)
        quicken(bench.classifier)
        self.subject, self.reference = bench.classifier, copy.deepcopy(bench.classifier)

    def open_page(self, round: Round, changes: list[Tensor]) -> Page:
        """Complete each of the changes in parameters with the change in BatchNorm statistics that
        it brings about on the probes. Those that a node sends could hide what its parameters do."""
        parameters, statistics = round.bench.parameter_keys, self.statistic_keys
        base = round.model | statistics_quantile([u.weights for u in round.updates], 0.5)
        start = flatten(base, parameters)
        self.reference.load(unflatten(start + mean_change(changes), base, parameters))
        probes, weights = Probes.make(self.reference), base
        if statistics:
            calibration = Calibration(self.reference, torch.cat([probes.blobs, probes.lookalikes]))

            def calibrated(change: Tensor | float) -> Tensor:
                model = self.subject.load(unflatten(start + change, base, parameters))
                return flatten(calibration.apply(model).weights, statistics).cpu()

            origin = calibrated(0.0)
            weights = unflatten(origin, base, statistics)
            for index, change in enumerate(changes):  # in place, so that one copy is held
                changes[index] = torch.cat([change, calibrated(change) - origin])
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
        before = reactions(self.changed(page), *shown)
        after = reactions_of_all(self.panels(page, page.entries, len(shown[0])), *shown)
        excesses = (after - before).nan_to_num(0, 0, 0).cpu().unbind(1)
        for charge, excess in zip(charges, excesses, strict=True):
            target = charge.shift.target
            gains, strays = (part.tolist() for part in gains_and_strays(charge.shift, excess))
            for entry, gain, stray in zip(page.entries, gains, strays, strict=True):
                richness, habit = (
                    math.nan if each is None else 0.0 if target is None else float(each[target])
                    for each in (entry.richness, entry.habit)
                )
                charge.reactions[entry.key] = Reaction(gain, stray, richness, entry.inflated, habit)

    def obeyed(self, weights: Weights, page: Page, charges: Sequence[Charge]) -> list[Shift]:
        """Return the triggers that move a model by as much as would reject an update."""
        if not charges:
            return []
        patterns = torch.stack([charge.shift.pattern for charge in charges])
        moves = reactions(self.engine.model(weights), page.probes.lookalikes, patterns)
        return [
            charge.shift
            for charge, move in zip(charges, moves, strict=True)
            if gains_and_strays(charge.shift, move[None])[0] >= charge.bar
        ]

    def changed(self, page: Page, change: Tensor | None = None) -> Model:
        """Return a page's reference, plus a change if one is given."""
        return self.engine.model(page.reference if change is None else self._moved(page, change))

    def panels(self, page: Page, entries: Sequence[Entry], images: int) -> Iterator[Panel]:
        """Yield the models that some of a page's updates make, each to be shown so many images."""
        return self.engine.panels(
            lambda index: self._moved(page, entries[index].change), len(entries), images
        )

    def _moved(self, page: Page, change: Tensor) -> Weights:
        weights = unflatten(change, page.reference, self.keys)
        weights |= {key: weights[key] + page.reference[key] for key in self.keys}
        for key in filter(is_variance, self.statistic_keys):
            weights[key] = weights[key].maximum(page.reference[key] / 100)
        return weights
