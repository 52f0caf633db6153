"""A backbone with its head, and the outputs of one training batch."""

from collections.abc import Callable
from copy import deepcopy
from functools import cached_property

import torch
from torch import Tensor, nn

from cilx.errors import LossConflictError, UserError
from cilx.nn.backbone import Backbone, BackboneOutput
from cilx.nn.heads import Head

Terms = dict[str, Tensor]
"""Named scalar loss terms, already weighted. The engine minimises their sum and logs each."""
Forward = Callable[[Backbone, Tensor], BackboneOutput]


def merge_terms(*parts: Terms) -> Terms:
    merged: Terms = {}
    for terms in parts:
        if duplicates := merged.keys() & terms.keys():
            raise LossConflictError(f"Two loss terms are named '{min(duplicates)}'. Rename the add-on's term.")
        merged |= terms
    return merged


class Network(nn.Module):
    def __init__(self, backbone: Backbone, head: Head) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = head
        self.teacher: Network | None = None

    def snapshot(self) -> "Network":
        """A frozen copy of the backbone and head as they are now."""
        return Network(deepcopy(self.backbone), deepcopy(self.head)).requires_grad_(False).eval()

    def embed(self, images: Tensor) -> Tensor:
        """[B, 3, H, W] images in 0..1 to what `classify` takes."""
        return self.backbone(images).features

    def classify(self, features: Tensor) -> Tensor:
        """[B, classes seen]; the highest score is the prediction."""
        return self.head.compute_class_scores(features)

    def scores(self, images: Tensor) -> Tensor:
        return self.classify(self.embed(images))


def run_backbone(backbone: Backbone, images: Tensor) -> BackboneOutput:
    return backbone(images)


def skip_backbone(backbone: Backbone, features: Tensor) -> BackboneOutput:
    return BackboneOutput(features)


class Batch:
    """Augmented images with their outputs, each computed at most once however many loss terms read it."""

    def __init__(
        self,
        network: Network,
        images: Tensor,
        labels: Tensor,
        forward: Forward = run_backbone,
        indices: Tensor | None = None,
    ) -> None:
        self.images = images
        self.labels = labels
        self.indices = torch.arange(len(labels), device=labels.device) if indices is None else indices
        """The stage's sampler's tensor for this batch, on the device. `Fit.expand` does not change it."""
        self.head = network.head
        self._network = network
        self._forward = forward

    def extract(self, backbone: Backbone, inputs: Tensor | None = None) -> BackboneOutput:
        """An uncached pass of `backbone` over `inputs` or `images`, compiled and split like the main pass."""
        return self._forward(backbone, self.images if inputs is None else inputs)

    @cached_property
    def _extracted(self) -> BackboneOutput:
        return self.extract(self._network.backbone)

    @property
    def features(self) -> Tensor:
        return self._extracted.features

    @property
    def maps(self) -> tuple[Tensor, ...]:
        return self._extracted.maps

    @cached_property
    def logits(self) -> Tensor:
        return self.head(self.features)

    @cached_property
    def teacher(self) -> "Batch":
        """The same images through the frozen teacher."""
        if self._network.teacher is None:
            raise UserError("The loss reads batch.teacher, which exists only with `distils = True`, from task 1 on.")
        batch = Batch(self._network.teacher, self.images, self.labels, self._forward, self.indices)
        with torch.no_grad():
            _ = batch.features
        return batch
