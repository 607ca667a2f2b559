"""SuDA: reject client models by recovering triggers on shared surrogate data."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from pydantic import PositiveFloat, PositiveInt, PrivateAttr
from torch import Tensor

from flwr_sepal.defense import Defense, Evidence, Round, Update, Verdict, Workbench
from flwr_sepal.errors import SetupError
from flwr_sepal.methods.suda.anomaly import anomaly_index
from flwr_sepal.methods.suda.carry_over import (
    against_global,
    against_peers,
    carry_over,
    effects,
    typical,
)
from flwr_sepal.methods.suda.masks import MaskTriggers, recover_masks
from flwr_sepal.methods.suda.surrogate import Source, make_surrogate
from flwr_sepal.nn.engine import Engine, Model
from flwr_sepal.nn.images import Examples
from flwr_sepal.nn.weights import Weights, weighted_mean
from flwr_sepal.options import Fraction

_ACCURACY_SAMPLE, _EFFECT_SAMPLE = 500, 24
_RELATED = 0.1  # typical carry-over: about 0 to an untrained model, and 0.25 after one round


@dataclass(frozen=True)
class _Searched:
    """A model with its smallest trigger for each label."""

    model: Model
    triggers: MaskTriggers

    def shares(self, references: Sequence[Model], images: Examples) -> Tensor:
        """Return each trigger's carry-over, shaped (references, labels)."""
        shown = images.images[:_EFFECT_SAMPLE]
        own, *others = (effects(each, self.triggers, shown) for each in (self.model, *references))
        return carry_over(own, torch.stack(others))


class SuDA(Defense):
    """Surrogate Data-guided Aggregation.

    It needs no real data at the server, but clients must train with `receive_surrogate` and
    `SurrogateLoss`. docs/defenses.md lists each departure from the paper.
    """

    source: Source = "stylegan"
    """The untrained generator of the surrogate data."""
    surrogate_size: PositiveInt = 2000
    """How many surrogate images there are."""
    share: bool = True
    """False sends nothing and searches on plain noise that nobody trained on (Table 3)."""
    accuracy_filter: bool = True
    """False leaves every model to the trigger test."""
    accuracy_drop: Fraction = 0.1
    """Reject a model whose surrogate accuracy is this far under the global model's."""
    accuracy_share: Fraction = 0.5
    """Reject a model whose surrogate accuracy is under this share of the round's best."""
    samples: PositiveInt = 128
    """b, the surrogate images drawn each round for trigger recovery."""
    batch_size: PositiveInt = 6
    """How many of those one recovery step uses."""
    steps: PositiveInt = 30
    """The most recovery steps for one model."""
    patience: PositiveInt = 10
    """Stop a label after this many steps without a smaller trigger."""
    goal: Fraction = 0.75
    """The share of images that a trigger must send to its label. The paper's is 0.98."""
    test: Literal["carry-over", "size"] = "carry-over"
    """What marks a trigger: that it does not act on the global model, or the paper's small size."""
    novelty: PositiveFloat = 0.55
    """Under `carry-over`, reject a model if a label's falls this far short of the usual."""
    threshold: PositiveFloat = 3.0
    """Under `size`, reject a model whose smallest trigger has a larger anomaly index."""

    rebuilt = ("_data", "_engine")
    _engine: Engine = PrivateAttr()
    _data: Examples = PrivateAttr()
    _warm: MaskTriggers = PrivateAttr()
    _rejected: dict[int, MaskTriggers] = PrivateAttr(default_factory=dict)

    @property
    def sends_data(self) -> bool:
        return self.share

    def prepare(self, bench: Workbench) -> None:
        shape, classes = bench.classifier.shape, bench.classifier.classes
        if classes < 3:
            raise SetupError(
                f"SuDA's outlier test can never fire with {classes} classes; choose another defense"
            )
        if self.surrogate_size < classes:
            raise SetupError(f"SuDA's surrogate-size must be at least the {classes} classes")
        self._engine = Engine(bench.classifier)
        if self.share:
            self._data = make_surrogate(shape, classes, self.surrogate_size, self.source)
        else:
            unlabelled = torch.full((self.samples,), -1)
            self._data = Examples(torch.rand(self.samples, *shape), unlabelled)
        self._warm = MaskTriggers.fresh(classes, shape, bench.classifier.device)

    def surrogate(self) -> Examples | None:
        return self._data if self.share else None

    def judge(self, round: Round) -> list[Verdict]:
        filtered = self.share and self.accuracy_filter
        verdicts = self._filter_by_accuracy(round) if filtered else super().judge(round)
        passed = [index for index, verdict in enumerate(verdicts) if verdict.accepted]
        if passed:
            images = self._data.sample(self.samples).to(round.bench.classifier.device)
            start = self._engine.model(round.model)
            tested = self._test(start, [round.updates[index] for index in passed], images)
            for index, verdict in zip(passed, tested, strict=True):
                evidence = {**verdicts[index].evidence, **verdict.evidence}
                verdicts[index] = replace(verdict, evidence=evidence)
        return verdicts

    def _filter_by_accuracy(self, round: Round) -> list[Verdict]:
        classifier = round.bench.classifier
        sample = self._data.sample(_ACCURACY_SAMPLE).to(classifier.device)
        before = classifier.load(round.model).accuracy(sample)
        accuracies = [classifier.load(update.weights).accuracy(sample) for update in round.updates]
        best = max(accuracies)
        if best < min(2 / classifier.classes + 0.1, 0.6):
            logging.getLogger("flwr").warning(
                "Sepal: clients evidently do not train on SuDA's surrogate data (the best gets "
                "%.0f%% of it right), so SuDA cannot protect this round. Call receive_surrogate() "
                "and SurrogateLoss in the ClientApp, or choose another defense.",
                100 * best,
            )
        bar = max(before - self.accuracy_drop, self.accuracy_share * best)
        return [
            Verdict.unless(
                accuracy < bar,
                "low accuracy on the surrogate data",
                evidence={"surrogate-accuracy": accuracy, "accuracy-bar": bar},
            )
            for accuracy in accuracies
        ]

    def _test(self, start: Model, updates: Sequence[Update], images: Examples) -> list[Verdict]:
        """Search every label of every model. The next search starts from each label's smallest
        trigger, or from the last that was rejected as new: one round without attackers would
        lose that, and a search from elsewhere finds it mixed with ordinary features."""
        found = [self._search(update.weights, images, self._warm) for update in updates]
        verdicts = self._decide(start, found, images)
        for verdict, each in sorted(
            zip(verdicts, found, strict=True), key=lambda v: v[0].score or 0
        ):
            if verdict.target is not None and self.test == "carry-over":
                self._rejected[verdict.target] = each.triggers[[verdict.target]]
        smallest = MaskTriggers.smallest([each.triggers for each in found]).split(1)
        self._warm = MaskTriggers.join([self._rejected.get(*row) for row in enumerate(smallest)])
        return verdicts

    def _search(self, weights: Weights, images: Examples, start: MaskTriggers) -> _Searched:
        model = self._engine.model(weights)
        triggers = recover_masks(
            model,
            images,
            start,
            steps=self.steps,
            batch_size=self.batch_size,
            goal=self.goal,
            patience=self.patience,
        )
        return _Searched(model, triggers)

    def _decide(self, start: Model, found: Sequence[_Searched], images: Examples) -> list[Verdict]:
        """Compare with the global model; while that is untrained, with the round's other models."""
        if self.test == "size":
            return [self._by_size(each.triggers) for each in found]
        shares = torch.cat([each.shares([start], images) for each in found])
        if _trained(shares):
            pairs = zip(found, against_global(shares), strict=True)
            return [_by_novelty(each.triggers, scores, self.novelty) for each, scores in pairs]
        if len(found) == 1:
            return [self._by_size(found[0].triggers)]
        peers = ([other.model for other in found if other is not each] for each in found)
        scored = [
            (each.triggers, against_peers(each.shares(others, images)))
            for each, others in zip(found, peers, strict=True)
        ]
        # Models from a random start have little in common. Were all rejected, it would stay random.
        highest = sorted(_by_novelty(*each, self.novelty).score or 0 for each in scored)
        bar = max(self.novelty, highest[(len(highest) - 1) // 2])
        return [_by_novelty(*each, bar) for each in scored]

    def _by_size(self, triggers: MaskTriggers) -> Verdict:
        label = int(triggers.sizes.argmin())
        index = anomaly_index(triggers.sizes.tolist(), label)
        if math.isnan(index):
            return Verdict(False, "undecided: trigger sizes are equal or not numbers")
        return _verdict(triggers, label, index, self.threshold, "abnormally small", {})


def _by_novelty(triggers: MaskTriggers, scores: Tensor, bar: float) -> Verdict:
    """A trigger larger than most of the model's is no shortcut, however new it is."""
    if scores.isnan().all():
        return Verdict(False, "undecided: no trigger acts on any other model")
    scores = scores.nan_to_num(0) * (triggers.sizes <= triggers.sizes.median())
    label, evidence = int(scores.argmax()), {"novelties": scores.tolist()}
    return _verdict(triggers, label, float(scores[label]), bar, "new", evidence)


def _trained(shares: Tensor) -> bool:
    """Tell whether the global model has learned enough for any model's triggers to act on it."""
    return bool(typical(shares).max() >= _RELATED)


def _verdict(
    triggers: MaskTriggers, label: int, score: float, bar: float, fault: str, evidence: Evidence
) -> Verdict:
    evidence = {"trigger-sizes": triggers.sizes.tolist(), "threshold": bar, **evidence}
    if score <= bar:
        return Verdict(score=score, evidence=evidence)
    picture = (triggers.masks * triggers.patterns)[label].cpu()
    reason = f"{fault} trigger for class {label}"
    return Verdict(False, reason, score, label, picture, evidence=evidence)


class SuDAEfficient(SuDA):
    """SuDA that searches the average of the models, and single ones only for a suspect label."""

    def _test(self, start: Model, updates: Sequence[Update], images: Examples) -> list[Verdict]:
        mean = weighted_mean([u.weights for u in updates], [u.examples for u in updates])
        average = self._search(mean, images, self._warm)
        if self.test == "carry-over" and not _trained(average.shares([start], images)):
            return super()._test(start, updates, images)
        self._warm = average.triggers
        (overall,) = self._decide(start, [average], images)
        if (label := overall.target) is None:
            return [overall] * len(updates)
        before, suspect, after = self._warm[:label], self._warm[[label]], self._warm[label + 1 :]
        found = [self._search(update.weights, images, suspect) for update in updates]
        whole = [replace(e, triggers=MaskTriggers.join([before, e.triggers, after])) for e in found]
        return self._decide(start, whole, images)
