"""Train a drawn federation through `Defended`."""

import random
import statistics
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg, Strategy
from flwr.supercore.task_identity import TaskIdentity
from torch import nn

from attacks import ATTACKS, TRIGGERS
from benchmarks.population.draws import Draw
from benchmarks.population.models import MODELS
from benchmarks.population.pretrained import PRETRAINED_MODELS
from benchmarks.population.sites import Sites
from flwr_sepal import Defended, Defense, Design, Scene
from flwr_sepal.flower.arrays import to_record, to_weights
from flwr_sepal.flower.local import ExchangeGrid
from flwr_sepal.nn.classifier import Classifier, channels_last
from flwr_sepal.nn.runtime import default_device, derive_seed, seeded
from flwr_sepal.nn.training import Recipe
from flwr_sepal.nn.weights import Weights, snapshot
from server_app.scoring import score

SCORED_ROUNDS = 5
_FINAL_RATE = 0.4  # of the first; it falls evenly


@dataclass(frozen=True)
class AdamRecipe(Recipe):
    def optimizer(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        return torch.optim.Adam(parameters, self.learning_rate, fused=True)


class Federation(ExchangeGrid):
    """The nodes of a draw, as a Grid. With `oracle`, attackers and faulty nodes never reply."""

    def __init__(self, draw: Draw, data: Path, oracle: bool = False) -> None:
        TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
        self.draw, self.sites, self.oracle = draw, Sites.of(draw, data), oracle
        self.shape: Any = tuple(self.sites.test.images.shape[1:])
        self.attack, self.training_seconds = ATTACKS.build(draw.attack, {}), 0.0
        kind = TRIGGERS.lookup(draw.trigger)
        design = Design(kind, self.shape, draw.trigger_size, *draw.place, seed=draw.seed)
        self.backdoors = self.attack.backdoors(design, draw.target, draw.classes, draw.attackers)
        self._sent, self.device = [0] * draw.nodes, default_device()
        for backdoor in self.backdoors:
            backdoor.trigger.to(self.device)
        with seeded(draw.seed, "model"):
            model = (MODELS | PRETRAINED_MODELS)[draw.model](self.shape, draw.classes)
            self.model = channels_last(model, self.shape).to(self.device)
            if draw.converged:
                AdamRecipe(5, 64, 0.003).train(self.model, self.sites.pretraining.to(self.device))
        self._frozen = {key for key, each in model.named_parameters() if not each.requires_grad}
        self.start = self._exchanged(snapshot(self.model))

    def _exchanged(self, weights: Weights) -> Weights:
        return {key: value for key, value in weights.items() if key not in self._frozen}

    def get_node_ids(self) -> list[int]:
        return list(range(self.draw.nodes))

    def attacking(self, node: int, number: int) -> bool:
        draw = self.draw
        awake = node < draw.attackers and not self.attack.sleeps(self._sent[node])
        return awake and draw.first_attack <= number <= draw.last_attack

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        asked = {message.metadata.dst_node_id: message for message in messages}
        replies, started = [], time.perf_counter()
        for node, message in sorted(asked.items()):
            number: Any = message.content.config_records["config"]["server-round"]
            # A dropped attacker still trains if its trigger learns from that.
            dropped = self.oracle and node not in self.draw.honest
            if dropped and not self.attack.tunes(self.backdoors[0].trigger):
                continue
            share = sum(self.attacking(each, number) for each in asked) / len(asked)
            with seeded(self.draw.seed, "train", node, number):
                origin = to_weights(message.content.array_records["arrays"])
                weights = self._exchanged(self._train(node, number, origin, share))
            count = MetricRecord({"num-examples": len(self.sites.nodes[node])})
            content = RecordDict({"arrays": to_record(weights), "metrics": count})
            replies += [] if dropped else [Message(content, reply_to=message)]
        for node in asked:
            self._sent[node] += 1
        self.training_seconds += time.perf_counter() - started
        return replies

    def _train(self, node: int, number: int, origin: Weights, share: float) -> Weights:
        draw, data = self.draw, self.sites.nodes[node].to(self.device)
        rate = draw.learning_rate * (1 - (1 - _FINAL_RATE) * number / draw.rounds)
        recipe = (AdamRecipe if draw.optimizer == "adam" else Recipe)(draw.epochs, 32, rate)
        self.model.load_state_dict(origin, strict=False)
        for key, parameter in self.model.named_parameters():
            parameter.requires_grad_(key not in self._frozen)
        if self.attacking(node, number):
            backdoor, ratio = self.backdoors[node % len(self.backdoors)], draw.poison_ratio
            scene = Scene(self.model, origin, data, recipe, None, backdoor, ratio, node, share)
            return self.attack.run(scene)
        fault = draw.fault if node == draw.attackers else "none"
        if fault == "idle":
            return origin
        if fault == "noise":
            noisy = {key for key, _ in self.model.named_parameters()}
            return origin | {
                k: origin[k] + 0.02 * torch.randn_like(origin[k]) for k in sorted(noisy)
            }
        recipe.train(self.model, data)
        if fault == "zeroed-layer":
            next(each for each in self.model.parameters() if each.ndim > 1).data.zero_()
        return snapshot(self.model)

    def play(
        self, defense: Defense | None, clean_data: bool = False, wrapper: Any = Defended
    ) -> dict[str, Any]:
        """Return the scores, and what each node was rejected for. None is plain FedAvg.

        `wrapper` may be release 0.1's, whose records tell neither suspects nor a model's status.
        """
        draw, clean = self.draw, self.sites.clean
        strategy: Strategy = FedAvg(1e-9, 0.0, draw.per_round, min_available_nodes=1)
        self.model.load_state_dict(self.start, strict=False)
        if defense:
            strategy = wrapper(
                strategy,
                model=self.model,
                input_shape=self.shape,
                defense=defense,
                clean_data=(clean.images, clean.labels) if clean_data else None,
                secret=str(derive_seed(draw.seed, "secret")),
            )
        scorer = Classifier(self.model, self.shape).to(self.device).fix_all_but(self.start)
        test, scores, records = self.sites.test.to(self.device), [], []

        def after_round(number: int, arrays: ArrayRecord) -> None:
            random.seed(derive_seed(draw.seed, "sample", number))  # Flower samples from it
            if number and (record := getattr(strategy, "record", None)):
                records.append(record)
            if number > draw.rounds - SCORED_ROUNDS:
                scores.append(score(scorer.load(to_weights(arrays)), test, self.backdoors))

        strategy.start(self, to_record(self.start), draw.rounds, evaluate_fn=after_round)
        rejected: dict[int, list[int]] = {}
        for record in records:
            for node in record.rejected:
                rejected.setdefault(node, []).append(record.number)
        told = records if wrapper is Defended else []
        return {
            "accuracy": round(statistics.fmean(s["main_accuracy"] for s in scores), 2),
            "attack_success": round(statistics.fmean(s["attack_success_rate"] for s in scores), 2),
            "rejected": {
                node: [rounds[0], len(rounds)] for node, rounds in sorted(rejected.items())
            },
            "suspected": sorted(
                {n for r in told for n, v in r.verdicts.items() if v.kind == "suspected"}
            ),
            "backdoor_reported": any(record.model.startswith("backdoor") for record in told),
            "defense_seconds": round(sum(record.defense_seconds for record in records), 2),
            "training_seconds": round(self.training_seconds, 2),
        }
