"""Measure the default defense's leads on undefended runs of the calibration draws.

The runs' updates are cached, so a change to the defense is measured without training again.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import PrivateAttr

from benchmarks.population.draws import (
    CALIBRATION,
    Draw,
    draw,
    odd_model_draw,
    standard_draw,
    two_class_draw,
)
from benchmarks.population.federation import Federation
from benchmarks.population.fit import Leads
from flwr_sepal import Sepal
from flwr_sepal.defense import Round, Update, Verdict, Workbench
from flwr_sepal.defense.bounds import Bounds
from flwr_sepal.methods.sepal.suspicion import Suspicion
from flwr_sepal.nn.classifier import Classifier
from flwr_sepal.nn.runtime import seeded
from flwr_sepal.nn.weights import Weights

_NUMBERS = sorted({*range(260), *range(261, 311, 2), *range(271, 520, 16)})
_STANDARD_NUMBERS = (
    *range(1024, 1036, 2),
    *range(1025, 1089, 2),
    1095,
    1097,
    1099,
    1105,
    1113,
    1115,
)
_ODD_MODEL_NUMBERS = (*range(2000, 2048, 2), *range(2001, 2017, 2))
_TWO_CLASS_NUMBERS = sorted([*range(5000, 5160, 2), *range(5001, 5080, 2)])
_CROWD_NUMBERS = range(3000, 3310, 2)
_ATTACKED_ROUNDS, _CLEAN_ROUNDS, _CLAIM_LIMIT = 12, 25, 10.0
_WORKS, _OVER_CHANCE = 50, 8
_CLEAN_DATA_PERIOD = 4  # in one draw of so many, the server has clean images to probe with


def draws() -> list[Draw]:
    """Attackers who adapt to the defense are left out."""
    drawn = [draw(CALIBRATION, number) for number in _NUMBERS]
    drawn += map(standard_draw, _STANDARD_NUMBERS)
    drawn += map(odd_model_draw, _ODD_MODEL_NUMBERS)
    drawn += map(two_class_draw, _TWO_CLASS_NUMBERS)
    crowds = (draw(CALIBRATION, number) for number in _CROWD_NUMBERS)  # many, very unlike nodes
    drawn += [d for d in crowds if d.nodes >= 24 and d.skew in (0.1, 0.3, "few-classes")]
    return [each for each in drawn if each.attack not in ("evader", "framer")]


class _Recorded(Federation):
    def __init__(self, draw: Draw, data: Path) -> None:
        super().__init__(draw, data)
        self.rounds: dict[int, dict[str, Any]] = {}

    def _train(self, node: int, number: int, origin: Weights, share: float) -> Weights:
        weights = super()._train(node, number, origin, share)
        change = {key: (weights[key] - origin[key]).half() for key in weights}
        sent = node, len(self.sites.nodes[node]), self.attacking(node, number), change
        self.rounds.setdefault(number, {"model": origin, "updates": []})["updates"].append(sent)
        return weights


class _Observer(Sepal):
    """Sees every lead that is measured, and confirms none."""

    _seen: list[Suspicion] = PrivateAttr(default_factory=list)

    def _confirmed(self, each: Suspicion) -> bool:
        self._seen.append(each)
        return False


def _observe(
    federation: Federation, rounds: dict[int, dict[str, Any]]
) -> Iterator[tuple[Suspicion, float]]:
    """Yield each lead with the share of attackers among its nodes."""
    drawn, observer, attackers = federation.draw, _Observer(), set()
    clean = None if drawn.seed % _CLEAN_DATA_PERIOD else federation.sites.clean
    observer.prepare(bench := Workbench(Classifier(federation.model, federation.shape), clean))
    if drawn.attackers:
        first = drawn.first_attack + 3 * (drawn.attack == "sleeper")
        judged = range(first, first + _ATTACKED_ROUNDS)
    else:  # half are seen from their start, and half up to their end
        first = max(1, drawn.rounds - _CLEAN_ROUNDS + 1) if drawn.number % 4 else 1
        judged = range(first, first + _CLEAN_ROUNDS)
    for number, stored in rounds.items():
        attackers |= {node for node, _, attacking, _ in stored["updates"] if attacking}
        if not first - observer.remembered_rounds <= number < judged.stop:
            continue
        model = stored["model"]
        sent = [
            Update(node, {k: (v + change[k].float()).to(v.dtype) for k, v in model.items()}, size)
            for node, size, _, change in stored["updates"]
        ]
        bounds = Bounds(observer, round := Round(number, model, sent, bench), _CLAIM_LIMIT)
        bounds.settle({update.node: Verdict() for update in bounds.admitted})
        if bounds.admitted:
            step = observer.judge if number in judged else observer.remember
            step(replace(round, updates=bounds.admitted))
        for each in observer._seen:
            yield each, len(attackers.intersection(each.lead.nodes)) / len(each.lead.nodes)
        observer._seen.clear()


def measure(drawn: list[Draw], data: Path, cache: Path) -> Leads:
    """Attacks that fail undefended, and models that learn nothing under attack, are left out."""
    rows, names, latest = [], [], dict[tuple[int, int], int]()
    for each in drawn:
        federation, path = _Recorded(each, data), cache / f"{each.seed}-{each.number}.pt"
        if not path.exists():
            torch.save({"scores": federation.play(None), "rounds": federation.rounds}, path)
        run = torch.load(path)
        learnt = run["scores"]["accuracy"] >= 100 / each.classes + _OVER_CHANCE
        works = learnt and run["scores"]["attack_success"] >= _WORKS
        if each.attackers and not (works or each.number in _STANDARD_NUMBERS):
            continue
        any_class = each.classes == 2 or each.attack in ("all-to-all", "own-triggers")
        with seeded(each.seed, "measure"):
            for seen, precision in _observe(federation, run["rounds"]):
                names, key = list(seen.lead.features), (each.number, seen.number)
                on_target = any_class or seen.lead.trigger.target == each.target
                values = list(seen.lead.features.values())
                previous = latest.get(key, -1)
                rows.append((values, each.number, each.model, previous, precision, on_target))
                latest[key] = len(rows) - 1
    return Leads(np.array(names), *map(np.array, zip(*rows, strict=True)))
