"""Find a model's weights in a checkpoint, however its trainer nested and named them."""

import pickle
import zipfile
from collections import Counter, deque
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from flwr_sepal.errors import SetupError
from flwr_sepal.nn.keys import Matcher, prefixes_of
from flwr_sepal.nn.weights import Weights

_MAIN_COPY = ("state_dict", "model_state_dict", "model", "net")


class _Skipped:
    """Stands in for each class and function that a checkpoint names, so that none of them runs."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def read_weights(path: Path) -> Weights:
    """Return every tensor in a file, under the dotted keys that lead to it."""
    code = SetupError(
        f"{path} is no checkpoint of plain weights, and loading anything else could run its "
        "code; save the model's state_dict() alone, or use safetensors"
    )
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        zipfile.ZipFile(path).close()  # the format before torch 1.6 cannot be read safely
        foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals([(_Skipped, name) for name in foreign]):
            weights = _flattened(torch.load(path, map_location="cpu", weights_only=True))
    except pickle.UnpicklingError as error:
        raise code from error
    except zipfile.BadZipFile as error:
        raise SetupError(
            f"{path} is damaged, or is a bare pickle, as torch wrote before 1.6. Loading one could "
            "run its code; save the weights again with torch.save, or use safetensors"
        ) from error
    except FileNotFoundError as error:
        raise SetupError(f"there is no file or folder {path}") from error
    except (
        *(OSError, EOFError, LookupError, RuntimeError, ValueError, TypeError, AttributeError),
        SafetensorError,
    ) as error:
        raise SetupError(f"{path} is damaged, or holds no weights: {error}") from error
    if not weights:
        raise code if foreign else SetupError(f"{path} holds no state dict")
    return weights


def _flattened(stored: Any) -> Weights:
    weights, seen, pending = {}, set(), deque([("", stored)])
    while pending:
        prefix, value = pending.popleft()
        if isinstance(value, Mapping) and id(value) not in seen:  # a file can nest one in itself
            seen.add(id(value))
            for key, part in value.items():
                if isinstance(key, str) and isinstance(part, Tensor):
                    weights[prefix + key] = part
                elif isinstance(key, str):
                    pending.append((f"{prefix}{key}.", part))
    return weights


def load_weights(model: nn.Module, path: Path) -> str:
    """Load the part of a file that fits the model, and return a line that says which it was.

    The file may leave out what the model does not train, as one of adapters does.
    """
    weights, state = read_weights(path), model.state_dict(keep_vars=True)
    prefix, names = _best_fit(weights, model, path)
    if missing := _missing(state, names.values()):
        raise SetupError(f"{path} does not fit the model: it lacks {missing[:3]}")
    try:
        model.load_state_dict({key: weights[name] for name, key in names.items()}, strict=False)
    except RuntimeError as error:
        raise SetupError(
            f"{path} cannot be loaded. {' '.join(str(error).split())[:600]}"
        ) from error
    model.eval()
    place = f" under {prefix.removesuffix('.')!r}" if prefix else ""
    return f"Read {len(names)} of the model's {len(state)} tensors from {path}{place}."


def _best_fit(weights: Weights, model: nn.Module, path: Path) -> tuple[str, dict[str, str]]:
    """Return the prefix under which most tensors are the model's, and the model's name for each.

    Nothing else may lie under it: a deeper model of the same family holds all of this one's names.
    """
    sizes = Counter(each for name in weights for each in prefixes_of(tuple(name.split(".")[:-1])))
    fewest = min(len(weights), sum(each.requires_grad for each in model.parameters())) // 2
    matcher = Matcher(model)
    fits = {
        prefix: matcher.match({k: v for k, v in weights.items() if k.startswith(prefix)}, prefix)
        for prefix in ["", *sorted((p for p in sizes if p and sizes[p] >= fewest), key=len)]
    }
    most = max(len(names) for names, _ in fits.values())
    best = [prefix for prefix, (names, _) in fits.items() if len(names) == most]
    whole = {frozenset(fits[prefix][0]): prefix for prefix in best if not fits[prefix][1]}
    if not whole:
        problems = fits[min(best, key=lambda prefix: sizes[prefix] if most else 0)][1]
        raise SetupError(*(f"{path} does not fit the model: {each}" for each in problems))
    first, *others = sorted(whole.values(), key=_standing)
    if others and _standing(first) == _standing(others[0]):
        raise SetupError(
            f"{path} holds the model's weights under both {first!r} and {others[0]!r}; "
            "save the ones that you deploy in a file of their own"
        )
    return first, fits[first][0]


def _standing(prefix: str) -> list[int]:
    """Of several copies, such as a moving average or a teacher, the plainly named one is meant."""
    parts = prefix.split(".")[:-1]
    return [_MAIN_COPY.index(part) if part in _MAIN_COPY else len(_MAIN_COPY) for part in parts]


def _missing(state: Mapping[str, Any], loaded: Collection[str]) -> list[str]:
    filled = {id(state[key]) for key in loaded}  # tied weights are stored once
    absent = {
        key: each
        for key, each in state.items()
        if isinstance(each, Tensor) and id(each) not in filled and "num_batches_tracked" not in key
    }
    trains = any(getattr(each, "requires_grad", False) for each in state.values())
    if trains and any(isinstance(v, nn.Parameter) and not v.requires_grad for v in absent.values()):
        return [key for key, each in absent.items() if each.requires_grad]
    return list(absent)
