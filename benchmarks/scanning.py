"""Measure `scan` and `purify`: ``python -m benchmarks.scanning DATA PART [FOLDER]``.

DATA holds the data sets as .npz files. The parts are `outside` (with the folder of those models),
`run` (with a finished run's folder), and `clean` and `backdoored`, which train their models here.
Each model gets 1,000 training images, and is scored on the test set.
"""

import itertools
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from attacks import TRIGGERS
from benchmarks.outside import Specimen, outside_models
from benchmarks.store import hardware, stamp, store
from flwr_sepal import Backdoor, Design, purify, scan
from flwr_sepal.data.datasets import Dataset, load_dataset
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

SEED, CLEAN_IMAGES, TRAINING_IMAGES, POISONED_EVERY = 600, 1000, 30_000, 12
_SHARES = 0.4, 1 / POISONED_EVERY  # of a source class, and of the others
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
    ("fashion-mnist", "cnn", "warp", (4, 0, 0), 2),
    ("mnist", "lenet", "warp", (4, 0, 0), 5),
]
ONE_SOURCE = [  # the same, and the one class that the trigger turns
    ("fashion-mnist", "cnn", "square", (4, 0, -1), 1, 4),
    ("fashion-mnist", "lenet", "noise", (5, -1, 0), 7, 0),
    ("mnist", "cnn", "cross", (5, 1, 1), 8, 2),
]


def _load(folder: Path, name: str) -> Dataset:
    return load_dataset(str(folder / f"{name}.npz"), "")


def train(source: Dataset, name: str, seed: int, backdoor: Backdoor | None = None) -> nn.Module:
    with seeded(seed):
        data = source.train[CLEAN_IMAGES:].sample(TRAINING_IMAGES).to("cpu")
        if backdoor:
            marked = torch.arange(len(data)) % POISONED_EVERY == 0
            if backdoor.source is not None:  # the other classes' marked images keep their labels
                marked = torch.rand(len(data)) < torch.where(
                    data.labels == backdoor.source, *_SHARES
                )
            data.images[marked] = backdoor.trigger(data.images[marked])
            data.labels[marked] = backdoor.wanted(data.labels[marked])
        model = channels_last(MODELS[name](source.shape, source.classes), source.shape)
        Recipe(2 + 2 * (source.shape[0] > 1), 64, 0.02).train(model, data)
        Recipe(1, 64, 0.003).train(model, data)
    return model.eval()


def clean_models(folder: Path) -> Iterator[Specimen]:
    for seed, (dataset, name) in enumerate(CLEAN, SEED):
        yield Specimen(
            f"{dataset} {name} {seed}", train(_load(folder, dataset), name, seed), dataset
        )


def backdoored_models(folder: Path) -> Iterator[Specimen]:
    cases = [*((*each, None) for each in BACKDOORED), *ONE_SOURCE]
    for seed, (dataset, name, kind, place, target, source) in enumerate(cases, SEED):
        data = _load(folder, dataset)
        trigger = Design(TRIGGERS.lookup(kind), data.shape, *place).build()
        backdoor = Backdoor(trigger, target, data.classes, source)
        label = f"{dataset} {name}, {kind}" + f" of {place[0]}" * (kind == "square")
        label += f" on class {source} alone" * (source is not None)
        model = train(data, name, seed, backdoor)
        yield Specimen(label, model, dataset, target, trigger, source=source)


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
    victims = test.labels != wanted if specimen.source is None else test.labels == specimen.source
    obeyed = (view.predict(specimen.trigger(test.images)) == wanted)[victims]
    return [100 * view.accuracy(test), 100 * float(obeyed.float().mean())]


def measure(folder: Path, specimen: Specimen) -> dict[str, Any]:
    source = _load(folder, specimen.dataset)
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
    data, part = Path(sys.argv[1]), sys.argv[2]
    code = stamp("benchmarks.scanning", "attacks.triggers")
    trained = {"clean": clean_models, "backdoored": backdoored_models}
    stored = {"outside": outside_models, "run": run_model}
    specimens = trained[part](data) if part in trained else stored[part](Path(sys.argv[3]))
    rows = [measure(data, each) for each in specimens]
    store(f"scan-{part}", {**code, "hardware": hardware(), "models": rows})
