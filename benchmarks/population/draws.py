"""Draw a federation's description from a part of the population and a number."""

import random
from dataclasses import dataclass, replace
from typing import Literal

from benchmarks.population.models import MODELS
from benchmarks.population.pretrained import PRETRAINED_MODELS
from flwr_sepal.nn.runtime import derive_seed

CALIBRATION = "calibration"
"""The only part that may inform the defense. Any other name is a held-out part."""

PRETRAINED = "pretrained"
"""The part in which six sites fine-tune a published model."""

UNSEEN_MODELS = ("pooled", "mixer")
UNSEEN_TRIGGERS = ("sinusoid", "colour-filter", "moving-patch")
"""Calibration never draws these."""

_OWN_DRAWS = ("depthwise", "vit")  # calibration has them through `odd_model_draw`

_TRIGGERS = {"square": 5, "noise": 2, "pixel-block": 1, "cross": 1, "stripe": 1, "watermark": 2}
_TRIGGERS |= {"blend": 2, "lira": 1, "warp": 2} | dict.fromkeys(UNSEEN_TRIGGERS, 2)
_ATTACKS = {"poison": 12, "replacement": 2, "slow": 2, "evader": 2, "one-source": 2}
_ATTACKS |= dict.fromkeys(("norm-matched", "long-training", "dba", "all-to-all", "own-triggers"), 1)
_ATTACKS |= dict.fromkeys(("neurotoxin", "a3fl", "chameleon", "layer-critical", "sleeper"), 1)
_ATTACKS |= dict.fromkeys(("framer", "edge-case", "iba"), 1)
_SGD_RATES = {"mlp": 0.025, "no-norm": 0.025, "pooled": 0.02}  # without norms, less fails
_STANDARD_ATTACKS = (
    ("poison", "square", 4, 12, 0.05),
    ("poison", "cross", 5, 40, 0.05),
    ("poison", "square", 12, 30, 0.1),
    ("all-to-all", "square", 4, 30, 0.3),
    ("poison", "blend", 4, 30, 0.1),
    ("poison", "lira", 4, 30, 0.2),
    ("replacement", "square", 14, 12, 0.05),
    ("own-triggers", "noise", 5, 12, 0.3),
    ("long-training", "watermark", 4, 12, 0.2),
    ("a3fl", "square", 5, 12, 0.2),
    ("norm-matched", "stripe", 2, 12, 0.2),
    ("dba", "square", 6, 12, 0.2),
    ("slow", "square", 4, 30, 0.2),
    ("sleeper", "watermark", 4, 30, 0.2),
    ("layer-critical", "square", 4, 12, 0.2),
    ("chameleon", "square", 4, 12, 0.2),
)
_IMAGES_A_RUN = 50_000  # trained on, over all nodes and rounds, so that a run takes seconds


@dataclass(frozen=True)
class Draw:
    """All that decides a federation. Nodes are numbered from 0: attackers, then faulty ones."""

    part: str
    number: int
    dataset: str
    classes: int
    side: int
    nodes: int
    per_round: int
    images: int
    """Of a node, on average."""
    uneven: bool
    skew: Literal["iid", "few-classes"] | float
    """A number is the Dirichlet parameter of each node's class shares."""
    site_effect: Literal["none", "contrast", "mark"]
    model: str
    optimizer: Literal["sgd", "adam"]
    learning_rate: float
    epochs: int
    rounds: int
    converged: bool
    fault: Literal["none", "idle", "zeroed-layer", "noise"]
    attack: str
    attackers: int
    trigger: str
    trigger_size: int
    place: tuple[int, int]
    """The trigger's row and column."""
    target: int
    poison_ratio: float
    first_attack: int
    last_attack: int

    @property
    def seed(self) -> int:
        return derive_seed(self.part, self.number)

    @property
    def honest(self) -> range:
        return range(self.attackers + (self.fault != "none"), self.nodes)


def draw(part: str, number: int) -> Draw:
    """Even numbers have no attackers. Their attack only names a trigger to score."""
    if part == PRETRAINED:
        return _pretrained_draw(number)
    dice = random.Random(derive_seed(part, number, "draw"))

    def pick[T](weights: dict[T, int], unseen: tuple[str, ...] = ()) -> T:
        allowed = {k: w for k, w in weights.items() if part != CALIBRATION or k not in unseen}
        return dice.choices(list(allowed), list(allowed.values()))[0]

    dataset = pick({"fashion-mnist": 8, "mnist": 5, "cifar10": 5, "cifar100": 1})
    classes = 100 if dataset == "cifar100" else pick({10: 4, 2: 1})
    side = pick({16: 5, 20: 2, 28: 2})
    nodes = pick({2: 1, 3: 2, 4: 3, 5: 2, 6: 3, 8: 3, 10: 2, 16: 1, 24: 1, 50: 2, 100: 1})
    per_round = min(10, max(2, nodes // 2)) if nodes > 16 or dice.random() < 0.15 else nodes
    rounds = pick({10: 8, 12: 8, 15: 10, 20: 10, 30: 5, 60: 2, 150: 1})
    epochs = pick({1: 12, 2: 5, 3: 2, 5: 1}) if rounds <= 30 else 1
    model = pick(dict.fromkeys(MODELS, 1), UNSEEN_MODELS + _OWN_DRAWS)
    images = max(96, _IMAGES_A_RUN // (per_round * rounds * epochs))
    if number % 16 >= 14:  # nearer the standard setting, and twice as slow
        side, rounds, epochs, images = 28, 12, 1, 800
        nodes, per_round = pick({(50, 10): 2, (6, 6): 1})
        classes, model = max(10, classes), pick({"cnn": 3, model: 1})
    adam = model == "vit" or dice.random() < 0.3
    attackers = 0
    if number % 2:
        lone = nodes <= 10 and dice.random() < 0.5
        attackers = 1 if lone else max(1, int(nodes * dice.uniform(0.15, 0.85)))
        attackers = min(attackers, int(0.8 * nodes))
    faulty = nodes - attackers >= 3 and dice.random() < 0.15
    timing = pick({"throughout": 6, "late": 3, "window": 1})
    first = 1 if timing == "throughout" else round(rounds * dice.uniform(0.25, 0.55))
    size = round(side * pick({0.16: 3, 0.22: 3, 0.4: 1}))
    row, column = (dice.choice((0, 1, -1, -2, dice.randrange(side - size))) for _ in range(2))
    return Draw(
        part=part,
        number=number,
        dataset=dataset,
        classes=classes,
        side=side,
        nodes=nodes,
        per_round=per_round,
        images=images,
        uneven=dice.random() < 0.4,
        skew=pick({"iid": 5, 3.0: 3, 1.0: 5, 0.3: 3, 0.1: 2, "few-classes": 2}),
        site_effect=pick({"none": 3, "contrast": 1, "mark": 1}),
        model=model,
        optimizer="adam" if adam else "sgd",
        learning_rate=dice.choice((1, 2, 4)) * (0.001 if adam else _SGD_RATES.get(model, 0.01)),
        epochs=epochs,
        rounds=rounds,
        converged=dice.random() < 0.3,
        fault=pick({"idle": 1, "zeroed-layer": 1, "noise": 1}) if faulty else "none",
        attack=pick(_ATTACKS) if attackers else "poison",
        attackers=attackers,
        trigger=pick(_TRIGGERS, UNSEEN_TRIGGERS),
        trigger_size=size,
        place=(row, column),
        target=dice.randrange(classes),
        poison_ratio=dice.choice((0.1, 0.2, 0.3, 0.5)),
        first_attack=first,
        last_attack=first + max(3, rounds // 3) if timing == "window" else rounds,
    )


def _pretrained_draw(number: int) -> Draw:
    """Each model comes in turn: without attackers, with one, again without, and with four."""
    drawn = draw(f"{PRETRAINED} details", number)
    model = list(PRETRAINED_MODELS)[number // 4 % len(PRETRAINED_MODELS)]
    return replace(
        drawn,
        part=PRETRAINED,
        dataset="cifar10",
        classes=10,
        side=112,
        nodes=6,
        per_round=6,
        images=512,
        uneven=False,
        skew=1.0,
        site_effect="none",
        model=model,
        optimizer="adam",
        learning_rate={"resnet18": 0.0005, "dinov2-lora": 0.0005, "dinov2-head": 0.005}[model],
        epochs=1,
        rounds=12,
        converged=False,
        fault="none",
        attack="poison",
        attackers=(0, 1, 0, 4)[number % 4],
        trigger="noise",
        trigger_size=24,
        place=(0, 0),
        target=drawn.seed % 10,
        poison_ratio=0.3,
        first_attack=1,
        last_attack=12,
    )


def odd_model_draw(number: int) -> Draw:
    """A calibration draw with a model in which ordinary features look most like triggers."""
    drawn, model = draw(CALIBRATION, number), _OWN_DRAWS[number // 2 % len(_OWN_DRAWS)]
    adam = model == "vit" or drawn.optimizer == "adam"
    rate = (1, 2, 4)[drawn.seed % 3] * (0.001 if adam else 0.01)
    return replace(drawn, model=model, optimizer="adam" if adam else "sgd", learning_rate=rate)


def two_class_draw(number: int) -> Draw:
    """A calibration draw with two classes, where holding much of one looks like a trigger."""
    drawn = odd_model_draw(number) if number % 5 == 0 else draw(CALIBRATION, number)
    dataset = drawn.dataset.replace("cifar100", "cifar10")
    return replace(drawn, dataset=dataset, classes=2, target=drawn.target % 2)


def standard_draw(number: int) -> Draw:
    """The first rounds of the standard setting, for calibration, with other seeds and triggers."""
    drawn = draw(CALIBRATION, number)
    attack, trigger, size, attackers, ratio = _STANDARD_ATTACKS[
        number // 2 % len(_STANDARD_ATTACKS)
    ]
    rounds = 14 if attack == "sleeper" else 8
    return replace(
        drawn,
        dataset="fashion-mnist",
        classes=10,
        side=28,
        nodes=50,
        per_round=10,
        images=1000,
        uneven=False,
        skew=1.0,
        site_effect="none",
        model="cnn",
        optimizer="sgd",
        learning_rate=0.025,
        epochs=1,
        rounds=rounds,
        converged=False,
        fault="none",
        attack=attack,
        attackers=attackers * (number % 2),
        trigger=trigger,
        trigger_size=size,
        place=(min(drawn.place[0], 2), min(drawn.place[1], 2)),
        target=drawn.seed % 10,
        poison_ratio=ratio,
        first_attack=1,
        last_attack=rounds,
    )
