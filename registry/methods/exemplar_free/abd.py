import math
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from cilx import catalog
from cilx.data.tasks import Task
from cilx.engine.method import Method
from cilx.engine.stages import Fit, Stage
from cilx.errors import UserError
from cilx.nn.backbone import Backbone
from cilx.nn.losses import local_cross_entropy
from cilx.nn.network import Batch, Terms
from cilx.specs import ComponentSpec, DataInfo, Settings

from ...recipes import BRIGHTNESS, make_augmentation_settings, make_schedule_settings


class Generator(nn.Module):
    """From noise to normalised images of `size` pixels."""

    NOISE = 1000

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        rounds = 2 if size <= 32 else 3 if size <= 64 else 5
        side = math.ceil(size / 2**rounds)
        self.start = nn.Sequential(nn.Linear(self.NOISE, 128 * side**2), nn.Unflatten(1, (128, side, side)))
        layers: list[nn.Module] = [nn.BatchNorm2d(128)]
        for width in [128] * (rounds - 1) + [64]:
            layers += [nn.Upsample(scale_factor=2), nn.Conv2d(128, width, 3, padding=1)]
            layers += [nn.BatchNorm2d(width, eps=0.8), nn.LeakyReLU(0.2, inplace=True)]
        self.body = nn.Sequential(*layers, nn.Conv2d(64, 3, 3, padding=1))
        self.finish = nn.Sequential(nn.Tanh(), nn.BatchNorm2d(3, affine=False))

    def forward(self, count: int, backbone: Backbone) -> Tensor:
        noise = torch.randn(count, self.NOISE, device=backbone.mean.device)
        with backbone.use_reduced_precision():
            images = self.body(self.start(noise).contiguous(memory_format=torch.channels_last))
        return self.finish(images[..., : self.size, : self.size].float())


def build_blur_matrix(size: int) -> Tensor:
    """M such that M x M' is x under a reflect-padded 5x5 Gaussian; a padding's gradient is not repeatable on CUDA."""
    kernel = torch.exp(-(torch.arange(-2.0, 3) ** 2) / 4)
    padded = F.pad(torch.eye(size)[:, None], (2, 2), mode="reflect")
    return F.conv1d(padded, (kernel / kernel.sum()).view(1, 1, 5))[:, 0].T


def batch_norm_divergence(maps: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    """KL(running || batch) between each channel's Gaussians, averaged over channels."""
    batch_variance, batch_mean = torch.var_mean(maps.float(), dim=(0, 2, 3), correction=0)
    batch_variance, variance = batch_variance + 1e-8, variance + 1e-8
    return ((batch_variance / variance).log() - 1 + (variance + (mean - batch_mean) ** 2) / batch_variance).mean() / 2


@catalog.method("abd")
class Abd(Method):
    """Always Be Dreaming (Smith et al., 2021): replay images that a generator inverts from the previous model."""

    class Spec(ComponentSpec):
        generator_epochs: int = Field(250, ge=0, description="Generator epochs before each later task; 25 under slim")
        generator_steps: int = Field(40, ge=1, description="Steps in each of those epochs")
        distillation_weight: float = Field(0.1, ge=0, description="Weight of the distillation through the old head")
        statistics_weight: float = Field(50, ge=0, description="Weight of the generator's BatchNorm loss")
        smoothness_weight: float = Field(1e-3, ge=0, description="Weight of its smoothness loss")
        content_temperature: float = Field(1000, gt=0, description="Temperature of its content loss")

    spec: Spec
    distils = True
    recipe_settings: ClassVar[dict[str, Settings]] = {
        "slim": {"method.generator_epochs": 25},
        # Training images share a tensor with generated ones, which have the data's size.
        "pretrained": {"recipe.augment.crop_size": 0},
    }
    blur: Tensor

    @classmethod
    def defaults(cls, info: DataInfo) -> Settings:
        if info.is_large:
            steps = make_schedule_settings(
                "base", "later", epochs=100, drops=(30, 60, 80, 90), lr=0.1, weight_decay=1e-4, batch_size=256
            )
            return (
                make_augmentation_settings(info)
                | steps
                | {"method.generator_epochs": 100, "method.generator_steps": 500}
            )
        steps = make_schedule_settings("base", "later", epochs=250, drops=(100, 150, 200), lr=0.1, weight_decay=2e-4)
        return make_augmentation_settings(info, brightness=BRIGHTNESS) | steps

    def build(self) -> None:
        if not any(isinstance(module, nn.BatchNorm2d) for module in self.backbone.modules()):
            raise UserError("abd inverts BatchNorm statistics, and this backbone has none. Choose another.")
        self.generator = Generator(self.backbone.info.image_size)
        self.register_buffer("blur", build_blur_matrix(self.generator.size), persistent=False)

    def plan(self, task: Task) -> Iterator[Stage]:
        if task.index:
            later, steps = self.recipe.later, self.spec.generator_steps
            adam = later.make_constant_schedule(self.spec.generator_epochs, 1e-3, optimizer="adam", weight_decay=0)
            # The loss draws noise and ignores its batch, which only counts the steps.
            yield Fit(
                "generator",
                task.data[:1],
                adam,
                self._generator_loss,
                [self.generator],
                sampler=lambda labels, size: [torch.zeros(1, dtype=torch.long)] * steps,
            )
        yield self.make_training_stage(task, expand=self._add_synthetic_images)

    def loss(self, batch: Batch) -> Terms:
        assert self.teacher
        old, share = self.task.old_class_count, self.task.old_class_count / self.task.seen_class_count
        real = len(batch.labels)
        labels = torch.cat([batch.labels, batch.teacher.logits[real:].argmax(1)])
        errors = F.cross_entropy(self.head(batch.features.detach()), labels, reduction="none")
        through_old_head = F.linear(batch.features - batch.teacher.features, self.teacher.head.weight[:, 0])
        return {
            "ce": (1 - share) * local_cross_entropy(batch.logits[:real], batch.labels, old),
            "head_ce": ((1 - share) * errors[:real].mean() + share * errors[real:].mean()) / 2,
            "distillation": self.spec.distillation_weight * through_old_head.square().mean(),
        }

    def _add_synthetic_images(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The generated half gets its labels in `loss`, from the teacher's pass that is made there anyway."""
        synthetic_images = self.generator(len(labels), self.backbone)
        return torch.cat([images, synthetic_images * self.backbone.std + self.backbone.mean]), labels

    def _generator_loss(self, batch: Batch) -> Terms:
        teacher, spec = self.teacher, self.spec
        assert teacher
        synthetic_images = self.generator(self.recipe.later.batch_size, self.backbone)
        gaps: list[Tensor] = []

        def measure(norm: Any, inputs: tuple[Tensor, ...]) -> None:
            gaps.append(batch_norm_divergence(inputs[0], norm.running_mean, norm.running_var))

        with ExitStack() as hooks:
            for module in teacher.backbone.modules():
                if isinstance(module, nn.BatchNorm2d):
                    hooks.enter_context(module.register_forward_pre_hook(measure))
            logits = teacher.scores(synthetic_images * self.backbone.std + self.backbone.mean)
        shares = logits.softmax(1).mean(0)
        return {
            "content": F.cross_entropy(logits / spec.content_temperature, logits.argmax(1)),
            "diversity": 1 + (shares * (shares + 1e-12).log()).sum() / math.log(max(2, len(shares))),
            "statistics": spec.statistics_weight * torch.stack(gaps).mean(),
            "smoothness": spec.smoothness_weight
            * F.mse_loss(synthetic_images, self.blur @ synthetic_images @ self.blur.T),
        }
