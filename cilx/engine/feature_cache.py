"""Features of frozen networks, computed once and shared by every run.

An entry belongs to one function, and holds its outputs by the digest of each image's pixels. So it serves any split,
class order, seed or data set, and a run reads no image that it was not given.
"""

import hashlib
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from cilx.cache.keys import compute_digest
from cilx.cache.paths import acquire_lock, get_cache_directory, write_atomically
from cilx.data.images import Images, get_inference_batch_size
from cilx.results.costs import charge_cached_work
from cilx.specs import Settings

_BATCHES_PER_SHARD = 8
"""At least: the last batch of each shard is padded, and a stopped run loses one shard."""
_HASH_CHUNK_IMAGE_COUNT = 1024
_PROBE_TOLERANCE = 1e-4


def map_cached(images: Images, embed: Callable[[Tensor], Tensor], key: Settings) -> Tensor:
    """`images.map(embed)`, where `key` identifies `embed`."""
    start_time = time.monotonic()
    digests = _hash_images(images)
    entry = _Entry(compute_digest(key), set(digests), _embed_probe(images, embed))
    # Concurrent runs divide the work by class, with a lock named after each class's first image.
    classes = [(images.labels == label).nonzero().flatten().tolist() for label in images.labels.unique()]
    pending = {min(digests[index] for index in indices).hex(): indices for indices in classes}
    shard_size = _BATCHES_PER_SHARD * get_inference_batch_size(images.device, images.image_size)
    while True:
        entry.read_new_shards()
        pending = {name: left for name, indices in pending.items() if (left := entry.list_missing(digests, indices))}
        if not pending:
            break
        with ExitStack() as locks:
            claimed = _claim_classes(entry.create_directory(), pending, shard_size, locks)
            entry.read_new_shards()
            if missing := entry.list_missing(digests, claimed):
                shard_start_time = time.monotonic()
                features = images[torch.tensor(missing)].map(embed).cpu()
                entry.write_shard([digests[index] for index in missing], features, time.monotonic() - shard_start_time)
    features = torch.stack([entry.rows[digest] for digest in digests]).to(images.device)
    charge_cached_work(entry.seconds, start_time)
    return features


def _claim_classes(directory: Path, pending: dict[str, list[int]], image_count: int, locks: ExitStack) -> list[int]:
    """Lock classes until they have `image_count` images, and return their indices. Wait only if all are locked."""
    claimed: list[int] = []
    for name, indices in pending.items():
        with suppress(Timeout):
            locks.enter_context(FileLock(directory / f"{name}.lock", timeout=0))
            claimed += indices
        if len(claimed) >= image_count:
            break
    if not claimed:
        name, claimed = next(iter(pending.items()))
        locks.enter_context(acquire_lock(directory / name))
    return claimed


def _hash_images(images: Images) -> list[bytes]:
    chunks = images.iterate_stored_pixels(torch.arange(len(images)).split(_HASH_CHUNK_IMAGE_COUNT))
    return [hashlib.sha256(image.tobytes()).digest()[:16] for chunk in chunks for image in chunk.cpu().numpy()]


def _embed_probe(images: Images, embed: Callable[[Tensor], Tensor]) -> Tensor:
    """The features of two fixed images. They detect a change that the key misses, such as a hook on the backbone."""
    size = images.image_size
    return embed(torch.rand(2, 3, size, size, generator=torch.Generator().manual_seed(0)).to(images.device)).cpu()


class _Entry:
    """A directory of immutable shards, and the `rows` found there for the `requested` image digests."""

    def __init__(self, name: str, requested: set[bytes], probe: Tensor) -> None:
        self._name = name
        self._requested = requested
        self._probe = probe.contiguous()
        self._read_paths: set[Path] = set()
        self.rows: dict[bytes, Tensor] = {}
        self.seconds = 0.0
        """The time that `rows` took to compute, in whichever run."""

    def create_directory(self) -> Path:
        """On each use, because `cilx cache --prune` may delete it."""
        return get_cache_directory("features", self._name)

    def list_missing(self, digests: Sequence[bytes], indices: Sequence[int]) -> list[int]:
        return [index for index in indices if digests[index] not in self.rows]

    def read_new_shards(self) -> None:
        for path in sorted(set(self.create_directory().glob("*.safetensors")) - self._read_paths):
            self._read_paths.add(path)
            # A pruned or corrupt shard is computed again.
            with suppress(FileNotFoundError, SafetensorError), safe_open(path, "pt") as shard:
                if self._matches_probe(shard.get_tensor("probe")):
                    digests = shard.get_tensor("digests").numpy().view("V16").ravel().tolist()
                    self._add_rows(digests, lambda: shard.get_tensor("features"), float(shard.metadata()["seconds"]))

    def write_shard(self, digests: list[bytes], features: Tensor, seconds: float) -> None:
        content = b"".join(digests)
        path = self.create_directory() / f"{hashlib.sha256(content).hexdigest()[:20]}.safetensors"
        tensors = {"digests": torch.frombuffer(bytearray(content), dtype=torch.uint8), "probe": self._probe}
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(save(tensors | {"features": features.contiguous()}, {"seconds": str(seconds)}))
        self._add_rows(digests, lambda: features, seconds)

    def _matches_probe(self, stored: Tensor) -> bool:
        if (stored.shape, stored.dtype) != (self._probe.shape, self._probe.dtype):
            return False
        return bool((stored - self._probe).double().norm() <= _PROBE_TOLERANCE * self._probe.double().norm())

    def _add_rows(self, digests: list[bytes], load_features: Callable[[], Tensor], seconds: float) -> None:
        indices = [
            index for index, digest in enumerate(digests) if digest in self._requested and digest not in self.rows
        ]
        if indices:
            self.rows.update(zip((digests[index] for index in indices), load_features()[indices], strict=True))
            self.seconds += seconds * len(indices) / len(digests)
