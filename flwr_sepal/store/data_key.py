"""Name tensors by their content."""

import hashlib

import torch
from torch import Tensor


def data_key(*tensors: Tensor) -> str:
    """Return 128 bits of the SHA-256 of the tensors' types, shapes and values."""
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(f"{tensor.dtype}{list(tensor.shape)}".encode())
        flat = tensor.detach().cpu().contiguous().as_strided([tensor.numel()], [1])
        digest.update(flat.view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]
