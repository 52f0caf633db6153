"""Collecting the scores on which a model is calibrated. They are always those of training images."""

from collections.abc import Iterable
from copy import deepcopy
from dataclasses import replace

import torch
from torch import Tensor

from cilx.data.images import Images
from cilx.data.tasks import Task
from cilx.engine.frozen import FrozenMethod
from cilx.engine.method import Method
from cilx.results.calibration import EXPONENTS, TEMPERATURES, Calibration

_HELD_OUT_STRIDE = 10
_MAX_HELD_OUT_PER_CLASS = 30
_MAX_NETWORK_IMAGES_PER_CLASS = 20


def _scale_scores(scores: Tensor, exponent: float) -> Tensor:
    """Relative to each image's highest score."""
    gaps = scores - scores.amax(1, keepdim=True)
    return gaps / gaps.std(1, correction=0, keepdim=True).clamp(min=1e-30) ** exponent


def convert_to_probabilities(scores: Tensor, calibration: Calibration | None) -> Tensor:
    """[N, classes] in float64 on the host. Without `calibration`, the plain softmax."""
    temperature, exponent = calibration.fit_parameters() if calibration else (1, 0)
    return (_scale_scores(scores.cpu().double(), exponent) / temperature).softmax(1)


def summarize_scores(scores: Tensor, labels: Tensor) -> Calibration:
    """From [N, classes] `scores` and their true `labels`."""
    scores = scores.cpu().float()
    is_correct = (scores.argmax(1) == labels).double()
    # The clamp keeps the exponentials out of the subnormal range, which is slow.
    totals = [
        torch.stack([(gaps / temperature).clamp_(min=-50).exp_().sum(1) for temperature in TEMPERATURES])
        for gaps in (_scale_scores(scores, exponent) for exponent in EXPONENTS)
    ]
    confidences = 1 / torch.stack(totals).double()
    return Calibration(
        image_count=len(labels),
        correct_count=int(is_correct.sum()),
        confidence_sums=confidences.sum(2).tolist(),
        squared_error_sums=(confidences - is_correct).square().sum(2).tolist(),
    )


def can_refit_classifier(model: Method) -> bool:
    """Whether `fit_classifier` is all that the model learns from each task's features."""
    return type(model).plan is FrozenMethod.plan


def calibrate_all_tasks(untrained: Method, tasks: Iterable[tuple[Task, Tensor]]) -> Calibration | None:
    """Fit `untrained` to each task's features without every tenth, and score those on the final classifier.

    Class statistics in many dimensions fit their own images far better than any others.
    """
    assert isinstance(untrained, FrozenMethod)
    held_out = []
    for task, features in tasks:
        untrained.start_task(task)
        untrained.is_scored = task.seen_class_count == task.total_class_count
        held_out.append(_fit_without_held_out(untrained.eval(), features))
    return _summarize_features(untrained, *map(torch.cat, zip(*held_out, strict=True)))


def calibrate_current_task(model: Method, features: Tensor) -> Calibration | None:
    """The same on a copy of `model` that has yet to fit the `features` of its task."""
    copy = deepcopy(model, {id(model.backbone): model.backbone, id(model.task): model.task})
    return _summarize_features(copy, *_fit_without_held_out(copy.eval(), features))


def calibrate_network(model: Method, train: Images) -> Calibration:
    """From a sample of `train` without the exemplars, which the model has seen in every task."""
    others = train[~torch.isin(train.indices, model.memory.rows.cpu())]
    train = others if len(others) else train
    sample = train[train.compute_rank_in_class() < _MAX_NETWORK_IMAGES_PER_CLASS]
    return summarize_scores(sample.map(model.scores), sample.labels)


def _fit_without_held_out(model: Method, features: Tensor) -> tuple[Tensor, Tensor]:
    """Return the held-out features and their labels."""
    assert isinstance(model, FrozenMethod)
    data = model.task.data
    ranks, features = data.compute_rank_in_class(), features.to(data.device)
    # From the third image on, so that every class keeps two.
    is_held_out = (ranks % _HELD_OUT_STRIDE == 2) & (ranks < _HELD_OUT_STRIDE * _MAX_HELD_OUT_PER_CLASS)
    model.task = replace(model.task, data=data[~is_held_out])
    model.fit_classifier(features[~is_held_out], model.task.data.labels)
    return features[is_held_out], data.labels[is_held_out]


def _summarize_features(model: Method, features: Tensor, labels: Tensor) -> Calibration | None:
    return summarize_scores(model.classify(features), labels) if len(labels) else None
