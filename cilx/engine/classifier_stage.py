"""The stage in which a frozen method fits its classifier."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from torch import Tensor

from cilx.engine.stages import Compute


@dataclass(frozen=True)
class ClassifierStage(Compute):
    get_features: Callable[[], Tensor]
    """The features of the task's training images. Calibration and `run` share one computation of them."""


def make_classifier_stage(compute_features: Callable[[], Tensor], fit: Callable[[Tensor], None]) -> ClassifierStage:
    get_features = cache(compute_features)
    return ClassifierStage("classifier", lambda: fit(get_features()), get_features)
