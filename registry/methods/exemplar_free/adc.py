from collections.abc import Callable, Iterator

import torch
from pydantic import Field
from torch import Tensor

from cilx import catalog
from cilx.data.images import to_float
from cilx.engine.stages import Compute, Stage

from .cosine_lwf import CosineLwf

_MIN_GRADIENT_NORM = 1e-20


def perturb_images(
    images: Tensor, embed: Callable[[Tensor], Tensor], target: Tensor, step_size: float, bounds: tuple[Tensor, Tensor]
) -> Tensor:
    """One step that brings the features of [B, 3, H, W] `images` nearer to `target`. Its norm spans the whole batch."""
    with torch.enable_grad():
        images = images.detach().requires_grad_()
        # The sum has the direction of the paper's mean, and its gradient does not underflow in fp16.
        (gradient,) = torch.autograd.grad((embed(images) - target).square().sum(), images)
    direction = gradient / torch.linalg.vector_norm(gradient).clamp(min=_MIN_GRADIENT_NORM)
    return (images.detach() - step_size * direction).clamp(*bounds)


@catalog.method("adc")
class Adc(CosineLwf):
    """Adversarial Drift Compensation (Goswami et al., 2024): LwF whose old means move with images perturbed to them."""

    class Spec(CosineLwf.Spec):
        image_count: int = Field(100, ge=1, description="New images that are perturbed for each old class")
        step_count: int = Field(3, ge=0, le=1000, description="Gradient steps of the perturbation")
        step_size: float = Field(25, gt=0, description="Alpha, the norm of a step over all images of a class")
        in_place: bool = Field(False, description="Filter against means that have already moved, as the authors do")

    spec: Spec

    def make_drift_stages(self) -> Iterator[Stage]:
        spec, task = self.spec, self.task
        # The time estimate takes task 1 for every later task, so this is the mean count from here to the last task.
        old_class_count = (task.old_class_count + task.total_class_count - task.new_class_count) // 2
        forward_count = old_class_count * min(spec.image_count, len(task.data)) * 2 * (spec.step_count + 1)
        yield Compute("drift", self._move_means, forward_count=len(task.data) + forward_count)

    def _move_means(self) -> None:
        spec, old_means = self.spec, self.prototypes.means
        views, old_features, bounds = self._collect_views()
        image_count = min(spec.image_count, len(views))
        # A task with fewer images keeps the step per image.
        step_size = spec.step_size * (image_count / spec.image_count) ** 0.5
        nearest = torch.cdist(old_means, old_features).topk(image_count, largest=False).indices.cpu()
        moved_means, kept_counts = old_means.clone(), []
        for label, mean in enumerate(old_means):
            originals = images = self._normalize(views[nearest[label]].to(mean.device))
            for _ in range(spec.step_count):
                images = perturb_images(images, self._embed_normalized, mean, step_size, bounds)
            pairs = self.embed_pairs(self._denormalize(images))
            is_kept = torch.cdist(pairs[:, 0], moved_means if spec.in_place else old_means).argmin(1) == label
            kept_counts.append(int(is_kept.sum()))
            pairs = pairs[is_kept] if kept_counts[-1] else self.embed_pairs(self._denormalize(originals))
            moved_means[label] += (pairs[:, 1] - pairs[:, 0]).mean(0)
        self.prototypes.means = moved_means
        self.log_metric("kept_fraction", sum(kept_counts) / (image_count * len(old_means)))
        self.log_metric("fallback_count", kept_counts.count(0))

    def _collect_views(self) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor]]:
        """One view of each image as uint8 on the host, their old features, and the range of their normalised pixels."""
        views, features = [], []
        extremes: list[Tensor] = []
        for pixels in self.iterate_views():
            views.append(pixels.cpu())
            features.append(self.embed_with_teacher(to_float(pixels)))
            extremes += self._normalize(pixels).aminmax()
        return torch.cat(views), torch.cat(features), torch.stack(extremes).aminmax()

    def _normalize(self, pixels: Tensor) -> Tensor:
        """The step size is in the units of the backbone's normalised input."""
        return (to_float(pixels) - self.backbone.mean) / self.backbone.std

    def _denormalize(self, images: Tensor) -> Tensor:
        return images * self.backbone.std + self.backbone.mean

    def _embed_normalized(self, images: Tensor) -> Tensor:
        return self.embed_with_teacher(self._denormalize(images))
