"""The device to compute on, the mode to compute in, and repeatable randomness."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def gpu_count() -> int:
    """Return how many GPUs can be used. Torch also counts those whose driver is too old."""
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def default_device() -> torch.device:
    """Return CUDA when this process can use a GPU, and the CPU otherwise."""
    return torch.device("cuda" if gpu_count() else "cpu")


@contextmanager
def with_gradients() -> Iterator[None]:
    """Set the caller's `no_grad`, inference mode and autocast aside. Also a decorator."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast(default_device().type, enabled=False),
    ):
        yield


def derive_seed(*parts: object) -> int:
    """Hash the parts into a seed, so that each use of randomness has a stream of its own."""
    digest = hashlib.sha256("/".join(map(str, parts)).encode()).digest()
    return int.from_bytes(digest[:7], "big")


@contextmanager
def seeded(*parts: object) -> Iterator[None]:
    """Seed torch from the parts inside the block, and restore the caller's state after it."""
    with torch.random.fork_rng(range(gpu_count()), device_type="cuda"):
        # Without a GPU, `torch.manual_seed` would queue a call and format a stack trace for it.
        (torch if gpu_count() else torch.default_generator).manual_seed(derive_seed(*parts))
        yield
