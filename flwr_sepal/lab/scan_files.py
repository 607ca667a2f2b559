"""Read what `sepal scan` and `sepal purify` are given: weights, a model's code, and clean data."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from torch import Tensor, nn

from flwr_sepal.data.datasets import main_split, read_splits
from flwr_sepal.data.splits import Split, in_order
from flwr_sepal.errors import SetupError
from flwr_sepal.lab.scan_weights import load_weights
from flwr_sepal.lab.stored_settings import stored_settings
from flwr_sepal.lab.task import Task
from flwr_sepal.models import MODELS, build_model
from flwr_sepal.nn.classifier import Classifier
from flwr_sepal.nn.images import Examples, Shape
from flwr_sepal.nn.runtime import seeded
from flwr_sepal.store.folder import RunFolder


@dataclass(frozen=True)
class Case:
    """A model with its weights, clean examples in 0..1, the name of each class, and an account
    of what was read."""

    model: nn.Module
    examples: Examples
    names: tuple[str, ...]
    account: str

    @property
    def arguments(self) -> tuple[nn.Module, Tensor, Tensor]:
        return self.model, self.examples.images, self.examples.labels

    @classmethod
    def read(
        cls,
        source: Path,
        model: str | None,
        data: str | None,
        data_dir: str,
        side: int | None,
        count: int,
    ) -> Self:
        """`source` is a weights file, or a run folder, which also names a model and clean data."""
        if source.is_dir():
            case = cls._of_run(RunFolder(source), model, data, data_dir, side)
        elif model and data:
            case = cls._of_files(source, model, _read_images(data, data_dir, side))
        else:
            raise SetupError(f"{source} is no run folder, so it needs both --model and --data")
        if side and (sides := list(case.examples.images.shape[2:])) != [side, side]:
            raise SetupError(
                f"--image-size {side} resizes only a folder given as --data, and these images are "
                f"{sides[0]}x{sides[1]}; leave it out"
            )
        with seeded("clean data"):
            return replace(case, examples=case.examples.sample(count).to("cpu"))

    @classmethod
    def _of_files(cls, weights: Path, name: str, split: Split) -> Self:
        shape: Shape = split.images.shape[1:]
        names = in_order(split.names)
        model = build_model(name, shape, len(names), keep_defaults=True)
        loaded = load_weights(model, weights)
        classes = Classifier(model, shape).classes
        numbers = tuple(map(str, range(classes)))
        if set(names) <= set(numbers):
            names = numbers
        elif len(names) != classes:
            raise SetupError(
                f"the data has {len(names)} classes and the model {classes}, so it is unclear "
                f"which is which; give every class, or number them from 0 to {classes - 1}"
            )
        examples = split.numbered(names, "the model")
        return cls(model, examples, names, f"{loaded}\n{split.describe(names)}")

    @classmethod
    def _of_run(
        cls, folder: RunFolder, name: str | None, data: str | None, data_dir: str, side: int | None
    ) -> Self:
        settings = stored_settings(folder).model_copy(update={"data_dir": data_dir})
        if not folder.model_path.exists():
            raise SetupError(f"the run in {folder.path} has not finished; resume it first")
        if not name and settings.model not in MODELS:
            raise SetupError(
                f"this run's model is the code at {settings.model!r}; "
                "if you trust it, pass that as --model"
            )
        name = name or settings.model
        if data:
            side = side or (None if settings.image_size == "auto" else settings.image_size)
            return cls._of_files(folder.model_path, name, _read_images(data, data_dir, side))
        task = Task(settings)
        if not len(task.clean_data()):
            raise SetupError("this run set no clean data aside; pass some as --data")
        model = build_model(name, task.dataset.shape, task.dataset.classes)
        account = f"{load_weights(model, folder.model_path)}\n{task.dataset.describe()}"
        return cls(model, task.clean_data(), task.dataset.names, account)


def _read_images(data: str, data_dir: str, side: int | None) -> Split:
    return main_split(read_splits(data, data_dir, (side, side) if side else None))
