"""The report of a `Defended` strategy in someone's own app, where no ground truth is known."""

from pathlib import Path

import torch

from flwr_sepal.defense.blind import BlindWorkbench
from flwr_sepal.defense.rounds import Guard
from flwr_sepal.errors import SetupError
from flwr_sepal.nn.images import Examples
from flwr_sepal.nn.runtime import seeded
from flwr_sepal.nn.weights import Weights
from flwr_sepal.report import collect
from flwr_sepal.report.exhibits import Exhibits
from flwr_sepal.report.pages import run_page
from flwr_sepal.report.story import Story
from flwr_sepal.triggers.probes import make_lookalikes


def write_report(guard: Guard, path: Path) -> None:
    journal, name = guard.journal, type(guard.defense).__name__
    if journal.model is None:
        raise SetupError("there is nothing to report before the first round has ended")
    blind = isinstance(guard.bench, BlindWorkbench)
    exhibits = Exhibits() if blind else _exhibits(guard, journal.model)
    run_page(Story(path.stem, name, list(journal.rows), journal.pictures, exhibits)).write(path)


def _exhibits(guard: Guard, model: Weights) -> Exhibits:
    classifier, clean = guard.bench.classifier, guard.bench.clean_data
    with seeded("report"):
        real = clean and clean.sample(collect.SHOWN)
        bare = real or make_lookalikes(classifier.load(model), collect.SHOWN)
        repair, triggered, attention = guard.journal.latest_repair, None, None
        if repair and repair.removed:
            with torch.no_grad():
                triggered = Examples(repair.removed[0].stamp(bare.images), bare.labels)
        if repair:
            shown = (triggered or bare).images
            attention = collect.compare_attention(classifier, repair, shown, bool(triggered))
        surrogate = guard.surrogate and guard.surrogate.sample(collect.SHOWN)
    kinds = {"real" if real else "made-up": bare, "surrogate": surrogate, "triggered": triggered}
    return Exhibits(
        surrogate=collect.surrogate_pictures(guard.surrogate),
        features=collect.map_features(classifier.load(model), kinds),
        attention=attention,
    )
