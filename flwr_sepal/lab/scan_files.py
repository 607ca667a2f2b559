"""Read what `sepal scan` and `sepal purify` are given: weights, a model's code, and clean data."""

import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from flwr_sepal.data.datasets import main_split, read_splits
from flwr_sepal.data.splits import Split, in_order
from flwr_sepal.errors import SetupError
from flwr_sepal.lab.task import Task
from flwr_sepal.models import MODELS, build_model
from flwr_sepal.nn.classifier import Classifier
from flwr_sepal.nn.images import Examples, Shape
from flwr_sepal.nn.runtime import seeded
from flwr_sepal.nn.weights import Weights
from flwr_sepal.store.folder import RunFolder

_WRAPPERS = ("state_dict", "model_state_dict", "model", "net")
_PREFIXES = ("module.", "_orig_mod.", "model.", "net.")  # DataParallel, compile, and trainers


def read_weights(path: Path) -> Weights:
    """Read safetensors, or a checkpoint with PyTorch's loader that runs no code."""
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        stored = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise SetupError(
            f"{path} is no checkpoint of plain weights, and loading anything else could run its "
            "code; save the model's state_dict() alone, or use safetensors"
        ) from error
    except FileNotFoundError as error:
        raise SetupError(f"there is no file or folder {path}") from error
    except (OSError, EOFError, LookupError, RuntimeError, ValueError, SafetensorError) as error:
        raise SetupError(f"{path} is damaged, or holds no weights: {error}") from error
    inner = [stored.get(key) for key in _WRAPPERS] if isinstance(stored, Mapping) else []
    if weights := next(filter(_are_weights, [*inner, stored]), None):
        return dict(weights)
    raise SetupError(f"{path} holds no state dict, by itself or under {', '.join(_WRAPPERS)}")


def _are_weights(value: Any) -> bool:
    return bool(isinstance(value, Mapping) and value) and all(
        isinstance(key, str) and isinstance(each, Tensor) for key, each in value.items()
    )


def load_weights(model: nn.Module, path: Path) -> None:
    weights, expected = read_weights(path), model.state_dict().keys()
    while not weights.keys() & expected and (
        shared := [p for p in _PREFIXES if weights and all(key.startswith(p) for key in weights)]
    ):
        weights = {key.removeprefix(shared[0]): value for key, value in weights.items()}
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise SetupError(
            f"{path} does not fit the model. {' '.join(str(error).split())[:600]}"
        ) from error
    model.eval()


@dataclass(frozen=True)
class Case:
    """A model with its weights, clean examples in 0..1, and the name of each class."""

    model: nn.Module
    examples: Examples
    names: tuple[str, ...]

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
            case = cls._of_run(RunFolder(source), model, data, data_dir)
        elif model and data:
            split = main_split(read_splits(data, data_dir, (side, side) if side else None))
            case = cls._of_files(source, model, split)
        else:
            raise SetupError(f"{source} is no run folder, so it needs both --model and --data")
        with seeded("clean data"):
            return cls(case.model, case.examples.sample(count).to("cpu"), case.names)

    @classmethod
    def _of_files(cls, weights: Path, name: str, split: Split) -> Self:
        shape: Shape = split.images.shape[1:]
        names = in_order(split.names)
        model = build_model(name, shape, len(names), keep_defaults=True)
        load_weights(model, weights)
        classes = Classifier(model, shape).classes
        numbers = tuple(map(str, range(classes)))
        if set(names) <= set(numbers):
            names = numbers
        elif len(names) != classes:
            raise SetupError(
                f"the data has {len(names)} classes and the model {classes}, so it is unclear "
                f"which is which; give every class, or number them from 0 to {classes - 1}"
            )
        return cls(model, split.numbered(names, "the model"), names)

    @classmethod
    def _of_run(cls, folder: RunFolder, name: str | None, data: str | None, data_dir: str) -> Self:
        settings = folder.settings().model_copy(update={"data_dir": data_dir})
        if not folder.model_path.exists():
            raise SetupError(f"the run in {folder.path} has not finished; resume it first")
        if not name and settings.model not in MODELS:
            raise SetupError(
                f"this run's model is the code at {settings.model!r}; "
                "if you trust it, pass that as --model"
            )
        name = name or settings.model
        if data:
            side = None if settings.image_size == "auto" else (settings.image_size,) * 2
            return cls._of_files(
                folder.model_path, name, main_split(read_splits(data, data_dir, side))
            )
        task = Task(settings)
        if not len(task.clean_data()):
            raise SetupError("this run set no clean data aside; pass some as --data")
        model = build_model(name, task.dataset.shape, task.dataset.classes)
        load_weights(model, folder.model_path)
        return cls(model, task.clean_data(), task.dataset.names)
