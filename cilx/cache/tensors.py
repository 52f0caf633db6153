"""Digests of tensors."""

import hashlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from cilx.cache.keys import compute_digest


def hash_tensors(tensors: Mapping[str, Tensor]) -> str:
    """A digest of the names, shapes, types and values, whatever the device and memory layout."""
    contents = [tensor.detach().flatten().cpu().view(torch.uint8).numpy() for tensor in tensors.values()]
    # hashlib releases the GIL.
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        digests = list(pool.map(_hash_bytes, contents))
    return compute_digest(
        {
            name: [tensor.shape, str(tensor.dtype), digest]
            for (name, tensor), digest in zip(tensors.items(), digests, strict=True)
        }
    )


def _hash_bytes(content: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(content).data).hexdigest()
