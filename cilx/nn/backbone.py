"""The feature extractor's interface. Only the backbone runs in reduced precision."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cilx.cache.tensors import hash_tensors
from cilx.nn.transformer import Insertions
from cilx.specs import Component, DataInfo, Settings


class BackboneOutput(NamedTuple):
    features: Tensor
    """[B, feature_dim]"""
    maps: tuple[Tensor, ...] = ()
    """Each stage's [B, C, H, W] output before its last ReLU, if the backbone has stages."""


class Backbone(Component, nn.Module):
    """Takes [B, 3, H, W] images in 0..1. Subclasses set `feature_dim` and implement `extract`."""

    feature_dim: int
    mean: Tensor
    std: Tensor
    has_maps = False
    block_count = 0
    """Above 0 for a transformer, which implements `compute_tokens` and `pool_blocks`."""
    autocast: torch.dtype | None = None
    """Set by the engine."""
    last_relu = True
    """Cosine heads switch this off, for backbones that end in a ReLU and can do without it."""
    weights_reference: Settings | None = None
    """For weights that can be loaded again: their state `keys`, their `digest`, and the `spec` that loads them."""

    def __init__(self, spec: Any, info: DataInfo) -> None:
        super().__init__()
        self.spec = spec
        self.info = info
        self.register_buffer("mean", torch.tensor(info.mean).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(info.std).view(3, 1, 1))

    @classmethod
    def complete(cls, spec: Any, info: DataInfo) -> Any:
        """Fill in the fields that depend on the data, so that they are printed and stored."""
        return spec

    @classmethod
    def adapt_data(cls, spec: Any, info: DataInfo) -> DataInfo:
        """`info` with the resizing and cropping that this backbone's weights expect."""
        return info

    @classmethod
    def is_pretrained(cls, spec: Any) -> bool:
        """Runs on pretrained weights are labelled, and tabulated apart from those trained from scratch."""
        return getattr(spec, "pretrained", False)

    def extract(self, images: Tensor) -> BackboneOutput:
        """Compute the output for [B, 3, H, W] normalised images."""
        raise NotImplementedError

    def compute_tokens(self, images: Tensor, insertions: Insertions, count: int | None = 1) -> Tensor:
        """The first `count` output tokens after the final norm, [B, count, feature_dim]: class, prompts, patches."""
        raise NotImplementedError

    def pool_blocks(self, images: Tensor, blocks: Sequence[int], final_norm: bool = True) -> Tensor:
        """[B, len(blocks), 2, feature_dim] from one pass: the class token and the mean patch token of each block."""
        raise NotImplementedError

    def find_unchanged_weights(self) -> Settings | None:
        """`weights_reference` if those tensors are unchanged, so that a checkpoint can omit them."""
        reference, state = self.weights_reference, self.state_dict()
        if not reference or not state.keys() >= set(reference["keys"]):
            return None
        return (
            reference if hash_tensors({key: state[key] for key in reference["keys"]}) == reference["digest"] else None
        )

    def load_referenced_weights(self, reference: Settings) -> dict[str, Tensor]:
        """The tensors of a `weights_reference`. Raises `UserError` unless they have its digest."""
        raise NotImplementedError

    def _normalize_input(self, images: Tensor) -> Tensor:
        return ((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last)

    def use_reduced_precision(self) -> torch.autocast:
        # Autocast's cache of weights would be stale inside a CUDA graph.
        return torch.autocast(self.mean.device.type, self.autocast, self.autocast is not None, cache_enabled=False)

    def forward(self, images: Tensor) -> BackboneOutput:
        images = self._normalize_input(images)
        with self.use_reduced_precision():
            features, maps = self.extract(images)
        return BackboneOutput(features.float(), maps)
