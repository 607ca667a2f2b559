"""What a run shows besides its numbers: the exhibits of its report, and TensorBoard's curves."""

import logging
from pathlib import Path

from flwr_sepal.defense.journal import Repaired
from flwr_sepal.lab.campaign import Campaign
from flwr_sepal.lab.task import Task, evenly_spaced
from flwr_sepal.nn.classifier import Classifier
from flwr_sepal.nn.images import Examples, on_grey, to_png
from flwr_sepal.nn.weights import Weights
from flwr_sepal.report import collect
from flwr_sepal.report.exhibits import Attention, Exhibits, Picture
from flwr_sepal.store.folder import SCORES, Row, RunFolder

_TRUE_TRIGGERS = 6


class Exhibitor:
    """Keeps the attention maps of the repair that did most against the true trigger."""

    def __init__(self, task: Task, campaign: Campaign, scorer: Classifier) -> None:
        self.task, self.backdoors, self.scorer = task, campaign.backdoors, scorer
        self.real = evenly_spaced(task.dataset.test, collect.SHOWN).to("cpu")
        self.effect, self.attention = -1.0, ""

    def _triggered(self) -> Examples:
        return Examples(self.backdoors[0].trigger(self.real.images), self.real.labels)

    def consider(self, repair: Repaired) -> None:
        images, wanted = self._triggered().images, self.backdoors[0].wanted(self.real.labels)
        before, after = (
            float(
                self.scorer.load(weights)
                .logits(images)
                .softmax(1)
                .cpu()
                .gather(1, wanted[:, None])
                .mean()
            )
            for weights in (repair.before, repair.after)
        )
        if before - after > self.effect:
            maps = collect.compare_attention(self.scorer, repair, images, triggered=True)
            self.effect, self.attention = before - after, maps.model_dump_json() if maps else ""

    def write_report(self, folder: RunFolder, weights: Weights, surrogate: Examples | None) -> None:
        """The report can be rebuilt, so a fault in it must not cost the run."""
        from flwr_sepal.report.pages import write_reports  # slow to import

        try:
            folder.add_exhibits(self._exhibits(weights, surrogate).model_dump(mode="json"))
            write_reports([folder.path])
        except Exception as error:
            logging.getLogger("flwr").warning("Sepal could not write the report: %r", error)

    def _exhibits(self, weights: Weights, surrogate: Examples | None) -> Exhibits:
        dataset, attacked = self.task.dataset, bool(self.task.settings.malicious)
        kinds = {
            "real": self.real,
            "surrogate": surrogate and evenly_spaced(surrogate, collect.SHOWN),
        }
        kinds["triggered"] = self._triggered() if attacked else None
        return Exhibits(
            classes=list(dataset.names),
            true_triggers=[
                Picture(png=to_png(on_grey(each.trigger, dataset.shape, "cpu")), label=each.target)
                for each in self.backdoors[: _TRUE_TRIGGERS * attacked]
            ],
            surrogate=collect.surrogate_pictures(surrogate),
            features=collect.map_features(self.scorer.load(weights), kinds),
            attention=Attention.model_validate_json(self.attention) if self.attention else None,
        )


class Board:
    """Writes rounds for TensorBoard. Any after `rounds_done`, from a crash, are void."""

    def __init__(self, path: Path, rounds_done: int) -> None:
        from torch.utils.tensorboard import SummaryWriter  # an optional package

        self._writer = SummaryWriter(path, purge_step=rounds_done + 1)

    def add(self, row: Row) -> None:
        scalars = {f"scores/{name}": row[name] for name in SCORES}
        scalars |= {f"seconds/{stage}": spent for stage, spent in row["seconds"].items()}
        scalars["seconds/clients"] = row["client_seconds"]
        for role in ("attacker", "honest"):
            own = [verdict for verdict in row["verdicts"] if verdict["role"] == role]
            scalars[f"rejected/{role}"] = sum(not verdict["accepted"] for verdict in own)
        for name, value in scalars.items():
            self._writer.add_scalar(name, value, row["round"])
        self._writer.flush()
