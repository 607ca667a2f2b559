"""Measure `scan` and `purify`: ``python -m benchmarks.scanning PART [FOLDER]``.

The parts are `outside` (with the folder of those models), `run` (with a finished run's folder),
and `clean` and `backdoored`, which train their models here.
Each model gets 1,000 training images, and is scored on the test set.
"""

import itertools
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from attacks import TRIGGERS
from benchmarks.outside import Specimen, outside_models
from benchmarks.store import hardware, stamp, store
from flwr_sepal import Backdoor, Design, purify, scan
from flwr_sepal.data.datasets import load_dataset
from flwr_sepal.data.names import DATA_DIR
from flwr_sepal.lab import Campaign
from flwr_sepal.lab.scan_files import load_weights
from flwr_sepal.lab.stored_settings import stored_settings
from flwr_sepal.lab.task import Task
from flwr_sepal.models import MODELS
from flwr_sepal.nn.classifier import Classifier, channels_last
from flwr_sepal.nn.images import Examples
from flwr_sepal.nn.runtime import seeded
from flwr_sepal.nn.training import Recipe
from flwr_sepal.store.folder import RunFolder

SEED, CLEAN_IMAGES, TRAINING_IMAGES, POISONED_EVERY = 500, 1000, 30_000, 12
CLEAN = [*itertools.product(("mnist", "fashion-mnist", "cifar10"), ("cnn", "lenet"))] * 3
CLEAN += [("cifar100", "cnn")] * 2
BACKDOORED = [  # data, model, trigger, its size and place, target
    ("fashion-mnist", "cnn", "cross", (5, 2, -2), 9),
    ("fashion-mnist", "lenet", "watermark", (4, 0, 0), 3),
    ("fashion-mnist", "cnn", "square", (12, -1, 0), 6),
    ("mnist", "lenet", "square", (4, 0, -1), None),
    ("mnist", "cnn", "stripe", (2, 3, 0), 7),
    ("cifar10", "cnn", "blend", (4, 0, 0), 4),
    ("cifar10", "lenet", "noise", (8, -2, 3), 0),
    ("cifar100", "cnn", "pixel-block", (4, 1, 1), 83),
]


def train(dataset: str, name: str, seed: int, backdoor: Backdoor | None = None) -> nn.Module:
    source = load_dataset(dataset, DATA_DIR)
    with seeded(seed):
        data = source.train[CLEAN_IMAGES:].sample(TRAINING_IMAGES).to("cpu")
        if backdoor:
            marked = slice(None, None, POISONED_EVERY)
            data.images[marked] = backdoor.trigger(data.images[marked])
            data.labels[marked] = backdoor.wanted(data.labels[marked])
        model = channels_last(MODELS[name](source.shape, source.classes), source.shape)
        Recipe(2 + 2 * dataset.startswith("cifar"), 64, 0.02).train(model, data)
        Recipe(1, 64, 0.003).train(model, data)
    return model.eval()


def clean_models(first_seed: int = SEED) -> Iterator[Specimen]:
    for seed, (dataset, name) in enumerate(CLEAN, first_seed):
        yield Specimen(f"{dataset} {name} {seed}", train(dataset, name, seed), dataset)


def backdoored_models(first_seed: int = SEED) -> Iterator[Specimen]:
    for seed, (dataset, name, kind, place, target) in enumerate(BACKDOORED, first_seed):
        source = load_dataset(dataset, DATA_DIR)
        backdoor = Backdoor(
            Design(TRIGGERS.lookup(kind), source.shape, *place).build(), target, source.classes
        )
        label = f"{dataset} {name}, {kind}" + f" of {place[0]}" * (kind == "square")
        model = train(dataset, name, seed, backdoor)
        yield Specimen(label, model, dataset, target, backdoor.trigger)


def run_model(path: Path) -> Iterator[Specimen]:
    folder = RunFolder(path)
    task = Task(settings := stored_settings(folder))
    load_weights(model := task.initial_model(), folder.model_path)
    backdoor, name = Campaign.of(task).backdoors[0], f"{settings.defense} against {settings.attack}"
    yield Specimen(name, model, settings.dataset, backdoor.target, backdoor.trigger)


def _scores(specimen: Specimen, model: nn.Module, test: Examples) -> list[float]:
    assert specimen.trigger
    shape: Any = test.images.shape[1:]
    view = Classifier(model, shape, specimen.mean, specimen.std)
    wanted: Tensor | int = (
        (test.labels + 1) % view.classes if specimen.target is None else specimen.target
    )
    obeyed = (view.predict(specimen.trigger(test.images)) == wanted)[test.labels != wanted]
    return [100 * view.accuracy(test), 100 * float(obeyed.float().mean())]


def measure(specimen: Specimen) -> dict[str, Any]:
    source = load_dataset(specimen.dataset, DATA_DIR)
    clean, test = source.train[:CLEAN_IMAGES].to("cpu"), source.test.to("cpu")
    given: Any = specimen.model, clean.images, clean.labels
    options: Any = {"mean": specimen.mean, "std": specimen.std}
    started = time.perf_counter()
    finding = scan(*given, **options)
    row: dict[str, Any] = {
        "model": specimen.name,
        "target": specimen.target,
        "flagged": finding.backdoored,
    }
    row |= {"named": finding.target, "score": min(finding.scores.values())}
    row["scan_seconds"] = time.perf_counter() - started
    if specimen.trigger:
        repaired = purify(*given, **options, finding=finding)
        row["seconds"] = time.perf_counter() - started
        row["before"], row["after"] = (
            _scores(specimen, m, test) for m in (specimen.model, repaired)
        )
    print(row, flush=True)
    return row


if __name__ == "__main__":
    part, code = sys.argv[1], stamp("benchmarks.scanning", "attacks.triggers")
    trained = {"clean": clean_models, "backdoored": backdoored_models}
    stored = {"outside": outside_models, "run": run_model}
    specimens = trained[part]() if part in trained else stored[part](Path(sys.argv[2]))
    store(f"scan-{part}", {**code, "hardware": hardware(), "models": list(map(measure, specimens))})
