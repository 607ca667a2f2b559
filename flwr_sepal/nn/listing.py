"""Name the arrays that were made from a list, as clients of Flower's older API send them."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from torch import Tensor, nn

from flwr_sepal.errors import SetupError
from flwr_sepal.nn.batchnorm import norm_layers
from flwr_sepal.nn.weights import is_counter


def listed_keys(arrays: Sequence[Tensor], model: nn.Module) -> list[str]:
    """Return the model's key for each array: of a customary part, or else of one submodule."""
    state = model.state_dict(keep_vars=True)

    def fits(keys: Sequence[str]) -> bool:
        return len(keys) == len(arrays) and all(
            nn.parameter.is_lazy(state[key]) or state[key].shape == array.shape
            for key, array in zip(keys, arrays, strict=True)
        )

    if found := next(filter(fits, customary_parts(model)), None):
        return found
    inside = ([k for k in state if k.startswith(f"{name}.")] for name, _ in model.named_modules())
    if len(modules := {tuple(keys) for keys in inside if fits(keys)}) == 1:
        return list(modules.pop())
    raise SetupError(
        f"the {len(arrays)} global arrays have no names, and their shapes are not those of the "
        f"model's {len(state)}, of its trainable parameters, of its state without BatchNorm or of "
        "just one submodule; list them in the model's order, and freeze what is not exchanged"
    )


def longest_listed(samples: Iterable[Sequence[Tensor]], model: nn.Module) -> list[str]:
    """Return the keys of the largest part that some lists hold, or all keys if none fits.

    Lists are drawn only while there is doubt, so none for a model that has no customary parts.
    """
    whole, *parts = customary_parts(model)
    longest: list[str] = []
    for arrays in samples if any(part != whole for part in parts) else ():
        with suppress(SetupError):
            longest = max(longest, listed_keys(arrays, model), key=len)
        if longest == whole:
            break
    return longest or whole


def customary_parts(model: nn.Module) -> Iterator[list[str]]:
    """Yield the whole state's keys, and then those of each part that clients commonly list."""
    state, norms = model.state_dict(keep_vars=True), norm_layers(model)
    yield list(state)
    yield [key for key, value in model.named_parameters() if value.requires_grad]
    yield [key for key, _ in model.named_parameters()]
    yield [key for key in state if not is_counter(key)]
    yield [key for key in state if key.rpartition(".")[0] not in norms]
    yield [key for key in state if "bn" not in key]  # as Flower's FedBN recipe picks them


def guessed_keys(arrays: Sequence[Tensor]) -> list[str]:
    """Number the arrays of an unknown model, and name BatchNorm's, which are not trained.

    Its counter is a lone wide number, after two vectors of one length.
    """
    keys = [str(index) for index in range(len(arrays))]
    for first, (mean, variance, counter) in enumerate(
        zip(arrays, arrays[1:], arrays[2:], strict=False)
    ):
        lone = counter.ndim == 0 and counter.element_size() == 8
        if lone and mean.ndim == 1 and mean.shape == variance.shape and (variance > 0).all():
            names = "running_mean", "running_var", "num_batches_tracked"
            keys[first : first + 3] = [f"{first}.{name}" for name in names]
    return keys
