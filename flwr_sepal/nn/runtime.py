"""The device to compute on, and repeatable randomness."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def default_device() -> torch.device:
    """Return CUDA when this process can see a GPU, and the CPU otherwise."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def derive_seed(*parts: object) -> int:
    """Hash the parts into a seed, so that each use of randomness has a stream of its own."""
    digest = hashlib.sha256("/".join(map(str, parts)).encode()).digest()
    return int.from_bytes(digest[:7], "big")


@contextmanager
def seeded(*parts: object) -> Iterator[None]:
    """Seed torch from the parts inside the block, and restore the caller's state after it."""
    with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        torch.manual_seed(derive_seed(*parts))
        yield
