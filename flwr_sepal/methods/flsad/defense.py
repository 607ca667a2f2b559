"""FLSAD: purify the aggregate by self-attention distillation on recovered triggers."""

from collections.abc import Mapping
from typing import Any

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, PrivateAttr

from flwr_sepal.defense import Defense, Removed, Repair, Round, Workbench
from flwr_sepal.errors import gathered
from flwr_sepal.methods.flsad.attention import stage_outputs
from flwr_sepal.methods.flsad.distillation import unlearn
from flwr_sepal.methods.flsad.generators import TriggerGenerators
from flwr_sepal.nn.images import Examples, on_grey
from flwr_sepal.nn.weights import Weights, snapshot
from flwr_sepal.options import Fraction

_RECOVERY_BATCH = 12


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
    thresholds: tuple[Fraction, ...] = Field((0.5, 0.8, 0.9), min_length=1)
    """The staircase: one sub-model for each probability of the target label."""
    entropy_weight: NonNegativeFloat = 0.1
    """Alpha, the weight of the mutual-information term."""
    size_weight: PositiveFloat = 0.04
    """The price of one pixel of mask, which keeps recovered triggers small."""
    survey_steps: PositiveInt = 6
    """Generator steps for every label, each round."""
    suspects: PositiveInt = 2
    """How many labels, those that have been cheapest to force, get more steps and are unlearned."""
    cycles: PositiveInt = 8
    """How often a round alternates between recovery and distillation."""
    recovery_steps: PositiveInt = 5
    """Generator steps for each suspect in a cycle."""
    distillation_steps: PositiveInt = 12
    """Training steps in a cycle."""
    learning_rate: PositiveFloat = 0.015
    """Of the distillation."""
    stamped_share: Fraction = 0.4
    """The part of each distillation batch that carries a recovered trigger."""

    rebuilt = ("_clean", "_generators")
    _clean: Examples = PrivateAttr()
    _generators: list[TriggerGenerators] = PrivateAttr()
    _costs: dict[int, float] = PrivateAttr(default_factory=dict)

    @property
    def needs_updates(self) -> bool:
        return False

    def state(self) -> dict[str, Any]:
        return super().state() | {"generators": [each.state_dict() for each in self._generators]}

    def restore(self, state: Mapping[str, Any]) -> None:
        super().restore(state)
        for generator, saved in zip(self._generators, state["generators"], strict=True):
            generator.load_state_dict(saved)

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
        self._generators = [
            TriggerGenerators(
                label, classifier.shape, self.thresholds, self.entropy_weight, self.size_weight
            ).to(classifier.device)
            for label in range(classifier.classes if self.recovery else 0)
        ]

    def purify(self, round: Round, aggregate: Weights) -> Repair:
        if round.number % self.every:
            return Repair(aggregate)
        classifier = round.bench.classifier.load(aggregate)
        for generator in self._generators:
            cost = generator.fit(classifier, self._clean, self.survey_steps, _RECOVERY_BATCH)
            self._costs[generator.label] = (self._costs.get(generator.label, cost) + cost) / 2
        suspects = sorted(self._generators, key=lambda g: self._costs[g.label])[: self.suspects]
        for _ in range(self.cycles):
            for generator in suspects:
                generator.fit(classifier, self._clean, self.recovery_steps, _RECOVERY_BATCH)
            unlearn(
                classifier,
                self._clean,
                [generator.apply_to for generator in suspects],
                steps=self.distillation_steps,
                batch_size=64,
                learning_rate=self.learning_rate,
                stamped_share=self.stamped_share,
                attention_weight=self.attention_weight,
            )
        evidence = {
            "trigger-costs": list(self._costs.values()),
            "suspects": [generator.label for generator in suspects],
        }
        removed = [
            Removed(g.label, on_grey(g.apply_to, classifier.shape, classifier.device), g.apply_to)
            for g in suspects
        ]
        return Repair(snapshot(classifier.model), evidence, removed)  # type: ignore[arg-type]
