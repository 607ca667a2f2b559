"""Arithmetic on state dicts."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

Weights = dict[str, Tensor]


def snapshot(model: nn.Module) -> Weights:
    """Copy a model's state to the CPU."""
    return {
        key: value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for key, value in model.state_dict().items()
    }


def parameter_keys(model: nn.Module) -> list[str]:
    """Name the trainable entries, which leaves out BatchNorm statistics and counters."""
    state = model.state_dict(keep_vars=True)
    return [key for key, _ in model.named_parameters(remove_duplicate=False) if key in state]


def flatten(weights: Weights, keys: Iterable[str]) -> Tensor:
    """Join the named entries into one vector."""
    return torch.cat([weights[key].flatten() for key in keys])


def unflatten(vector: Tensor, like: Weights, keys: Sequence[str]) -> Weights:
    """Return `like` with the named entries read from a vector that `flatten` laid out."""
    pieces = vector.split([like[key].numel() for key in keys])
    return like | {
        key: piece.view(like[key].shape).to(like[key].dtype)
        for key, piece in zip(keys, pieces, strict=True)
    }


def rescale(weights: Weights, origin: Weights, factor: float, keys: Iterable[str]) -> Weights:
    """Multiply the change from `origin` by a factor, in the named entries only."""
    return weights | {key: origin[key].lerp(weights[key], factor) for key in keys}


def conform(weights: Weights, like: Weights) -> Weights:
    """Give an average the key order and dtypes of `like`; counters round to the nearest."""
    return {
        key: (
            weights[key].round()
            if weights[key].is_floating_point() and not value.is_floating_point()
            else weights[key]
        ).to(value.dtype)
        for key, value in like.items()
    }


def weighted_mean(models: Sequence[Weights], shares: Sequence[float]) -> Weights:
    """Average models by their shares, as FedAvg does (SuDA, equation 2)."""
    total = sum(shares)
    mean = {
        key: torch.stack(
            [model[key] * (share / total) for model, share in zip(models, shares, strict=True)]
        ).sum(0)
        for key in models[0]
    }
    return conform(mean, models[0])


def is_variance(key: str) -> bool:
    """Tell whether an entry is a normalization layer's running variance."""
    return key.endswith("running_var")


def is_statistic(key: str) -> bool:
    """Tell whether an entry is a normalization layer's running mean or variance."""
    return key.endswith("running_mean") or is_variance(key)


def is_counter(key: str) -> bool:
    """Tell whether an entry is a normalization layer's count of batches."""
    return key.endswith("num_batches_tracked")
