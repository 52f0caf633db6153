"""The exemplars that replay methods keep of earlier tasks."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilx.data.images import Images
from cilx.data.tasks import Task
from cilx.specs import MemorySpec

_CHUNK_IMAGE_COUNT = 256


def select_by_herding(features: Tensor, count: int) -> Tensor:
    """Pick rows of [N, D] one by one, keeping the mean of their unit vectors near that of all (iCaRL)."""
    units = F.normalize(features.cpu().double())
    mean = units.mean(0)
    gap = mean.clone()
    selected: list[int] = []
    for _ in range(min(count, len(units))):
        # All candidates have length 1, so the nearest new mean is the largest inner product.
        gains = units @ gap
        gains[selected] = -torch.inf
        selected.append(int(gains.argmax()))
        gap += mean - units[selected[-1]]
    return torch.tensor(selected, dtype=torch.long)


class Memory(nn.Module):
    """Image indices, not pixels, per class in selection order. A class smaller than its quota is kept in full."""

    rows: Tensor
    labels: Tensor

    def __init__(self, spec: MemorySpec) -> None:
        super().__init__()
        self.spec = spec
        self.register_buffer("rows", torch.empty(0, dtype=torch.long))
        self.register_buffer("labels", torch.empty(0, dtype=torch.long))

    def images(self, task: Task) -> Images:
        return task.data.select_indices(self.rows, self.labels)

    def add(self, candidates: Images, quota: int, embed: Callable[[Tensor], Tensor]) -> None:
        """Select `quota` images of each new class, and truncate the old classes to their first `quota`."""
        features = candidates.map(embed).cpu() if self.spec.selection == "herding" else None
        kept = candidates.select_indices(self.rows, self.labels)
        kept = kept[kept.compute_rank_in_class() < quota]
        for label in candidates.labels.unique():
            members = (candidates.labels == label).nonzero().flatten()
            selected = (
                torch.randperm(len(members))[:quota]
                if features is None
                else select_by_herding(features[members], quota)
            )
            kept += candidates[members[selected]]
        self.store(kept)

    def store(self, images: Images) -> None:
        """Replace the exemplars with `images`, in their order and with any duplicates."""
        self.rows, self.labels = images.indices.to(images.device), images.labels.to(images.device)


def copy_exemplar_pixels(model: nn.Module, train: Images) -> dict[str, Tensor]:
    """The sorted `indices` that any `Memory` of `model` holds, and their `pixels` as packed. Empty without any."""
    rows = [module.rows.cpu() for module in model.modules() if isinstance(module, Memory)]
    indices = torch.cat(rows).unique()
    if not len(indices):
        return {}
    groups = torch.arange(len(indices)).split(_CHUNK_IMAGE_COUNT)
    chunks = train.select_indices(indices, indices).iterate_stored_pixels(groups)
    return {"indices": indices, "pixels": torch.cat([chunk.cpu() for chunk in chunks])}
