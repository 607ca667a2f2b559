"""FLSAD: purify the aggregate by self-attention distillation on recovered triggers."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, PrivateAttr
from torch import Tensor

from flwr_sepal.defense import Defense, Evidence, Removed, Repair, Round, Workbench
from flwr_sepal.errors import gathered
from flwr_sepal.methods.flsad.attention import stage_outputs
from flwr_sepal.methods.flsad.distillation import unlearn
from flwr_sepal.methods.flsad.generators import TriggerGenerators
from flwr_sepal.methods.flsad.rectangles import Rectangles, find_rectangles
from flwr_sepal.methods.flsad.samples import TriggerSamples
from flwr_sepal.nn.classifier import Classifier
from flwr_sepal.nn.engine import Engine, Model
from flwr_sepal.nn.images import Examples, on_grey
from flwr_sepal.nn.weights import Weights, rescale, snapshot
from flwr_sepal.options import Fraction

_FADING = 1.01  # a label's lowest ratio grows by this each round
_TREATED = 6  # the survey's triggers are unlearned too, of so many of the cheapest labels
_RECTANGLES, _FORGETTING = 3, 0.9  # how many are remembered; a factor on their scores each round
_RECTANGLE_IMAGES = 6
_LABELS_A_SURVEY = 32  # more are surveyed in turn, which bounds memory


class FLSAD(Defense):
    """Backdoor elimination by self-attention distillation (Symmetry 16(11):1497, 2024).

    It needs labelled clean images at the server and nothing from clients. The equations are a
    reconstruction from the paper's prose; docs/defenses.md lists each choice and departure.
    """

    every: PositiveInt = 1
    """Purify after every this many rounds."""
    recovery: bool = True
    """Recover triggers. False is the paper's NO-RT ablation."""
    attention_weight: NonNegativeFloat = 0.5
    """Lambda, the weight of self-attention distillation. 0 is the paper's NO-SA ablation."""
    pull_weight: NonNegativeFloat = 0.5
    """The weight of the logits by which a trigger raises a suspect label. The paper's is 0."""
    thresholds: tuple[Fraction, ...] = Field((0.5, 0.8, 0.9), min_length=1)
    """The staircase: one sub-model for each probability of the target label."""
    entropy_weight: NonNegativeFloat = 0.1
    """Alpha, the weight of the mutual-information term."""
    grains: tuple[PositiveInt, ...] = Field((1, 7), min_length=1)
    """A staircase is trained at each of these fractions of the resolution."""
    size_weight: PositiveFloat = 0.04
    """The price of one pixel of mask at grain 1, which keeps recovered triggers small."""
    extrapolation: Annotated[float, Field(ge=1)] = 3.0
    """Recover triggers with the round's step this many times as long. The paper's is 1."""
    rectangle_share: Annotated[float, Field(ge=0, le=1)] = 0.3
    """The part of the unlearned triggers that are plain rectangles. The paper's is 0."""
    survey_steps: PositiveInt = 20
    """Generator steps for every label, each round."""
    suspects: PositiveInt = 2
    """How many labels, those that have been cheapest to force, get the whole staircase."""
    cycles: PositiveInt = 2
    """How often a round alternates between recovery and distillation."""
    recovery_steps: PositiveInt = 15
    """Generator steps for each suspect in a cycle."""
    distillation_steps: PositiveInt = 50
    """Training steps in a cycle."""
    learning_rate: PositiveFloat = 0.015
    """Of the distillation."""
    amplification: Annotated[float, Field(ge=1)] = 3.0
    """Recovered masks are stamped at up to this many times their strength. The paper's is 1."""
    stamped_share: Fraction = 0.6
    """The part of each distillation batch that is shown again with a recovered trigger."""

    rebuilt = ("_clean", "_engine")
    _clean: Examples = PrivateAttr()
    _engine: Engine = PrivateAttr()
    _lowest: dict[int, float] = PrivateAttr(default_factory=dict)
    _rectangles: Rectangles | None = PrivateAttr(None)

    @property
    def needs_updates(self) -> bool:
        return False

    def prepare(self, bench: Workbench) -> None:
        classifier = bench.classifier
        with stage_outputs(classifier.model) as stages:
            classifier.logits(torch.zeros(2, *classifier.shape))
        with gathered() as problems:
            if self.attention_weight and len(stages) < 2:
                problems.append(
                    "FLSAD distils between feature maps of two resolutions or more, and this model "
                    f"has {len(stages)}; use a convolutional model, or set attention_weight=0"
                )
            if classifier.multi_label:
                problems.append(
                    "FLSAD trains on one label an image, which would make a multi-label model "
                    "forget the others; choose the default defense"
                )
            with problems.catch():
                classifier.require_gradients()
            self._clean = bench.require_clean_data("FLSAD")
        self._engine = Engine(classifier)

    def purify(self, round: Round, aggregate: Weights) -> Repair:
        if round.number % self.every:
            return Repair(aggregate)
        classifier = round.bench.classifier.load(aggregate)
        if not self.recovery:
            for _ in range(self.cycles):
                self._unlearn(classifier, None)
            return Repair(snapshot(classifier.model), {"suspects": list[int]()})
        costs, found = self._survey(classifier, self._ahead(round))
        suspects = self._choose(costs.tolist())
        found = found.leading_to([*suspects, *costs.argsort()[:_TREATED].tolist()])
        for _ in range(self.cycles):
            model, steps = self._ahead(round), self.recovery_steps
            stairs = self._recover(classifier, model, suspects, self.thresholds, steps)[1]
            found = TriggerSamples.join([stairs, found])
            self._unlearn(classifier, self._with_rectangles(round, model, found))
        removed = []
        for label in suspects:
            own = found.leading_to([label])
            picture = on_grey(own[:1].apply_to, classifier.shape, classifier.device)
            removed.append(Removed(label, picture, own.apply_to))
        evidence: Evidence = {"trigger-costs": costs.tolist(), "suspects": suspects}
        return Repair(snapshot(classifier.model), evidence, removed)

    def _ahead(self, round: Round) -> Model:
        """Return the loaded model with its step from the last global one lengthened.

        That one was purified, so what is taught again stands out from ordinary features.
        """
        weights, keys = round.bench.classifier.weights, round.bench.parameter_keys
        start = {key: round.model[key].to(weights[key].device) for key in keys}
        return self._engine.model(rescale(weights, start, self.extrapolation, keys))

    def _with_rectangles(self, round: Round, model: Model, found: TriggerSamples) -> TriggerSamples:
        """Earlier rectangles stay for a while, since attackers are not in every round."""
        if not self.rectangle_share:
            return found
        images, known = self._clean.sample(_RECTANGLE_IMAGES).images, self._rectangles
        new = find_rectangles(model, self._engine.model(round.model), images, known)
        faded = [replace(known, scores=_FORGETTING * known.scores)] if known else []
        self._rectangles = Rectangles.join([new, *faded]).best(_RECTANGLES)
        count, pool = len(found.labels), Rectangles.join([new, self._rectangles])
        plain, classifier = math.ceil(self.rectangle_share * count), round.bench.classifier
        drawn = pool.draw(plain, classifier.shape, classifier.device)
        return TriggerSamples.join([drawn, found.draw(count - plain)])

    def _choose(self, costs: Sequence[float]) -> list[int]:
        """Return the cheapest label, and those that have lately undercut all others the most.

        Unlearning makes a label costly to force, and so hides a backdoor that is taught again.
        """
        cheapest, second = sorted(range(len(costs)), key=costs.__getitem__)[:2]
        self._lowest = {label: _FADING * ratio for label, ratio in self._lowest.items()}
        for label, cost in enumerate(costs):
            ratio = cost / costs[second if label == cheapest else cheapest]
            self._lowest[label] = min(ratio, self._lowest.get(label, ratio))
        ranked = sorted(self._lowest, key=self._lowest.__getitem__)
        return list(dict.fromkeys([cheapest, *ranked]))[: self.suspects]

    def _survey(self, classifier: Classifier, model: Model) -> tuple[Tensor, TriggerSamples]:
        """Train only the top stair, of every label."""
        groups = torch.arange(classifier.classes).split(_LABELS_A_SURVEY)
        top, steps = [max(self.thresholds)], self.survey_steps
        results = [self._recover(classifier, model, group.tolist(), top, steps) for group in groups]
        costs, found = zip(*results, strict=True)
        return torch.cat(costs), TriggerSamples.join(found)

    def _recover(
        self,
        classifier: Classifier,
        model: Model,
        labels: list[int],
        thresholds: Sequence[float],
        steps: int,
    ) -> tuple[Tensor, TriggerSamples]:
        """Return each label's cost, as the geometric mean over the grains, and its triggers.

        The generators are new. Those of an earlier model would keep to what that was taught to
        ignore, and miss what the nodes have taught since.
        """
        costs, found = [], []
        for grain in self.grains:
            price = self.size_weight / grain**1.5  # coarse triggers stand for large ones
            generators = TriggerGenerators(
                labels, classifier.shape, thresholds, grain, self.entropy_weight, price
            ).to(classifier.device)
            costs.append(generators.fit(model, self._clean, steps))
            found.append(generators.samples())
        return torch.stack(costs).log().mean(0).exp(), TriggerSamples.join(found)

    def _unlearn(self, classifier: Classifier, triggers: TriggerSamples | None) -> None:
        unlearn(
            classifier,
            self._clean,
            triggers,
            steps=self.distillation_steps,
            learning_rate=self.learning_rate,
            stamped_share=self.stamped_share,
            amplification=self.amplification,
            attention_weight=self.attention_weight,
            pull_weight=self.pull_weight,
        )
