"""Scoring a network on the test images, with no task label."""

import torch
from torch import Tensor

from cilx.data.tasks import TaskStream
from cilx.engine.method import Method
from cilx.errors import DivergedError
from cilx.nn.network import Network
from cilx.nn.prototypes import compute_class_means

_MIN_RELATIVE_RANGE = 1e-5
"""Below this, the differences between images are float32 rounding error."""


class Evaluator:
    def __init__(self, network: Network, stream: TaskStream, frozen: bool = False) -> None:
        """With `frozen`, each test image is embedded once, however often it is scored."""
        self._network = network
        self._stream = stream
        self._frozen = frozen
        self._features: dict[int, Tensor] = {}
        self.top5_correct = 0
        """Of the images that the last `compute_confusion` scored."""

    def compute_confusion(self, tasks: int) -> Tensor:
        """[true class, predicted class] counts over the test images of the first `tasks` tasks, if any."""
        classes = sum(self._stream.sizes[:tasks])
        pairs = [torch.empty(0, dtype=torch.long)]
        self.top5_correct = 0
        extremes: list[Tensor] = []
        for index in range(tasks):
            if not len(labels := self._stream.get_test_images(index).labels):
                continue
            features = self._embed(index)
            extremes += features.aminmax(dim=0)
            scores = self._classify(features)
            if scores.shape[1] != classes:
                raise ValueError(f"The method gave {scores.shape[1]} scores per image for {classes} classes seen.")
            pairs.append(labels * classes + scores.argmax(1))
            self.top5_correct += int((scores.topk(min(5, classes)).indices == labels[:, None]).sum())
        if classes > 1 and sum(map(len, pairs)) > 1:
            _reject_collapse(torch.stack(extremes), tasks - 1)
        return torch.cat(pairs).bincount(minlength=classes**2).view(classes, classes)

    def compute_later_class_scores(self) -> list[list[float]]:
        """For each class after the base task, the mean score of its test images for every class seen."""
        later = range(1, len(self._stream))
        means = [
            compute_class_means(self._classify(self._embed(i)), self._stream.get_test_images(i).labels) for i in later
        ]
        return [row for task in means for row in task.tolist()]

    @torch.no_grad()
    def _embed(self, index: int) -> Tensor:
        self._network.eval()
        features = self._features.get(index)
        if features is None:
            images, network = self._stream.get_test_images(index), self._network
            features = network.embed_images(images) if isinstance(network, Method) else images.map(network.embed)
        if self._frozen:
            self._features[index] = features
        return features

    @torch.no_grad()
    def _classify(self, features: Tensor) -> Tensor:
        scores = self._network.classify(features).cpu()
        if not scores.isfinite().all():
            raise DivergedError("The model's scores are not finite. Decrease the learning rate.")
        return scores


def _reject_collapse(extremes: Tensor, task_index: int) -> None:
    """`extremes` stacks the minimum and maximum of each feature over the test images of each task."""
    minimum, maximum = extremes.float().aminmax(dim=0)
    if (maximum - minimum).max() <= _MIN_RELATIVE_RANGE * extremes.abs().max():
        raise DivergedError(
            f"After task {task_index}, every test image has the same features: the network has collapsed. "
            "Decrease the learning rate or the loss weights."
        )
