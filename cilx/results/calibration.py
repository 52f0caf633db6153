"""Calibration from sums over images, so that a later task refines it without the earlier images.

Probabilities are softmax(scores / (temperature * spread ** exponent)), where spread is the standard deviation of the
image's own scores. The exponent serves distances, which all grow for an unusual image.
"""

from typing import Self

import numpy as np
from pydantic import BaseModel

TEMPERATURES = np.logspace(-7, 5, 12 * 6 + 1)
"""Wide enough for squared distances between unit vectors, and for log-densities in thousands of dimensions."""
EXPONENTS = (0.0, 0.4, 0.8)
"""Below 1, at which two classes would have the same probabilities for every image."""


class Calibration(BaseModel):
    image_count: int
    correct_count: int
    confidence_sums: list[list[float]]
    """By exponent and temperature, the sum over the images of the highest probability."""
    squared_error_sums: list[list[float]]
    """The same for its squared difference from 1 if the label is correct, and else from 0."""

    def __add__(self, other: Self) -> Self:
        return self.model_validate({name: np.add(value, getattr(other, name)).tolist() for name, value in self})

    def fit_parameters(self) -> tuple[float, float]:
        """The temperature at which mean confidence equals accuracy, and the exponent with the least error there."""
        # Laplace's rule keeps the accuracy below 1.
        correct_count = self.image_count * (self.correct_count + 1) / (self.image_count + 2)
        grid, candidates = np.log(TEMPERATURES), []
        for exponent, confidences, errors in zip(EXPONENTS, self.confidence_sums, self.squared_error_sums, strict=True):
            # np.interp needs ascending values, and confidence falls as the temperature rises.
            point = np.interp(-correct_count, np.negative(confidences), grid)
            candidates.append((np.interp(point, grid, errors), float(np.exp(point)), exponent))
        return min(candidates)[1:]


def compute_calibration_error(confidences: np.ndarray, is_correct: np.ndarray, bin_count: int = 15) -> float:
    """The expected calibration error in points, over bins of equal width."""
    bins = np.clip(np.ceil(confidences * bin_count).astype(int) - 1, 0, bin_count - 1)
    return float(100 * np.abs(np.bincount(bins, confidences - is_correct)).sum() / len(confidences))
