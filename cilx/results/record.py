"""A run's primary record. Every metric derives from its counts."""

import math

from pydantic import BaseModel

from cilx.errors import UserError
from cilx.results.calibration import Calibration

FORMAT_VERSION = 1
"""The format of runs and checkpoints. Incrementing it requires a tested migration from every released version."""


def check_format(version: int, what: str) -> None:
    if version > FORMAT_VERSION:
        raise UserError(f"{what} has format {version}, and this cilx reads up to {FORMAT_VERSION}. Upgrade cilx.")


class Record(BaseModel):
    """Per-class lists follow the order in which the classes are learned."""

    format: int = FORMAT_VERSION
    tasks: list[list[str]]
    """The class names of each task."""
    total: list[int]
    """Test images per class. A class that `extend` added may have none."""
    test_digests: list[str] = []
    """Of each class's test images, by which `extend` recognises them wherever they are stored."""
    correct: list[list[int | None]] = []
    """After each task, the correctly labelled test images of every class seen. None in a task that was not scored."""
    reference_correct: list[int] | None = None
    """The same for the model trained on all classes at once."""
    seconds: list[float] = []
    training_seconds: list[float] = []
    """Per task, without evaluation. Work that came from a cache counts as long as it first took."""
    top5_correct: list[int | None] = []
    """After each task, the test images whose class is among the five highest scores. None if any were not scored."""
    costs: dict[str, float] = {}
    """Of the final model: `parameter_count`, `state_bytes` and `backbone_passes`."""
    losses: dict[str, list[float]] = {}
    """The mean of each loss term per epoch, under `stage/term`, running on across tasks."""
    metrics: dict[str, list[float | None]] = {}
    """The same for `log_metric`, per epoch or per `Compute` stage. None stands for a value that is not finite."""
    calibration: Calibration | None = None
    """What the final model's probabilities derive from."""
    reused_base: bool = False
    similarity: list[list[float]] = []
    """For each later class, the base model's mean score for each base class."""
    confusion: list[tuple[int, int, int]] = []
    """After the last task: (true class, predicted class, images), for every pair that occurs."""

    @property
    def class_names(self) -> list[str]:
        return [name for task in self.tasks for name in task]

    def add_losses(self, stage: str, epochs: list[dict[str, float]]) -> None:
        for terms in epochs:
            for term, value in terms.items():
                self.losses.setdefault(f"{stage}/{term}", []).append(value)

    def add_calibration(self, calibration: Calibration | None) -> None:
        if calibration:
            self.calibration = self.calibration + calibration if self.calibration else calibration

    def add_metrics(self, stage: str, values: dict[str, float]) -> None:
        for name, value in values.items():
            self.metrics.setdefault(f"{stage}/{name}", []).append(value if math.isfinite(value) else None)
