"""The loops that cilx is timed against: ResNet-18 with the 3x3 stem, crop and flip, in fp32."""

import time
import warnings
from collections.abc import Callable
from typing import Any

import timm
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from cilx.data.packing import PackedDataset

Epoch = Callable[[], float]
"""Trains for one epoch, and returns the images a second."""


class PilImages(Dataset[tuple[Tensor, int]]):
    def __init__(self, data: PackedDataset) -> None:
        self.pixels, self.targets = data.train.pixels, data.train.labels.tolist()
        self.pipeline = transforms.Compose(
            [
                transforms.RandomCrop(32, padding=4),
                transforms.RandomHorizontalFlip(),
                transforms.ToTensor(),
                transforms.Normalize((0.5,) * 3, (0.27,) * 3),
            ]
        )

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, row: int) -> tuple[Tensor, int]:
        return self.pipeline(Image.fromarray(self.pixels[row])), self.targets[row]


def _build_network(data: PackedDataset, device: torch.device) -> tuple[nn.Module, torch.optim.SGD, dict[str, Any]]:
    """With its optimiser and loader options. On a GPU it gets eight workers, pinned memory and cuDNN's autotuning."""
    model = timm.create_model("resnet18", num_classes=len(data.class_names))
    model.conv1, model.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    torch.backends.cudnn.benchmark = on_gpu = device.type == "cuda"
    loading = {"num_workers": 8 * on_gpu, "pin_memory": on_gpu, "persistent_workers": on_gpu}
    return model, torch.optim.SGD(model.to(device).parameters(), 0.01, 0.9, weight_decay=5e-4), loading


def make_plain_loop(data: PackedDataset, batch_size: int, device: torch.device) -> Epoch:
    model, optimizer, loading = _build_network(data, device)
    loader = DataLoader(PilImages(data), batch_size, shuffle=True, **loading)

    def epoch() -> float:
        start_time = time.perf_counter()
        for images, labels in loader:
            loss = F.cross_entropy(model(images.to(device)), labels.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            loss.item()
        return len(data.train.labels) / (time.perf_counter() - start_time)

    return epoch


def make_avalanche_loop(data: PackedDataset, batch_size: int, device: torch.device) -> Epoch:
    """Its second task, whose batches are half new images and half exemplars. Only the training epoch is timed."""
    # It warns of its own deprecated calls in every epoch, whatever the filters say.
    warnings.showwarning = lambda *details: None
    from avalanche.benchmarks import nc_benchmark
    from avalanche.core import SupervisedPlugin
    from avalanche.training import Naive
    from avalanche.training.plugins import EvaluationPlugin, ReplayPlugin

    class Clock(SupervisedPlugin):
        def before_training_epoch(self, strategy: Any, **_: Any) -> None:
            self.images, self.start_time = 0, time.perf_counter()

        def after_training_iteration(self, strategy: Any, **_: Any) -> None:
            self.images += len(strategy.mb_y)
            strategy.loss.item()

        def after_training_epoch(self, strategy: Any, **_: Any) -> None:
            self.rate = self.images / (time.perf_counter() - self.start_time)

    model, optimizer, loading = _build_network(data, device)
    images, clock = PilImages(data), Clock()
    first, second = nc_benchmark(images, images, 2, task_labels=False, shuffle=False).train_stream
    replay = ReplayPlugin(len(images), batch_size=batch_size // 2, batch_size_mem=batch_size // 2)
    options = {"train_mb_size": batch_size, "device": device, "evaluator": EvaluationPlugin(loggers=[])}
    strategy = Naive(model=model, optimizer=optimizer, plugins=[replay, clock], **options)
    strategy.train(first, **loading)

    def epoch() -> float:
        strategy.train(second, **loading)
        return clock.rate

    return epoch
