"""Scoring a trained model on any labelled images."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from cilx import catalog
from cilx.config.overrides import build_spec, find_unknown_paths
from cilx.data.listing import read_raw_data
from cilx.errors import UserError, make_unknown_name_error
from cilx.inference.predictor import Predictor
from cilx.results.calibration import compute_calibration_error
from cilx.specs import Settings


def evaluate_model(
    predictor: Predictor, data: str, data_path: Path | None, overrides: Settings, threshold: float = 0
) -> dict[str, Any]:
    """The object that `evaluate --json` prints, for the test split of `data`, or all its images if it has none."""
    component, implied = catalog.dataset.find(data)
    unknown_paths, known_paths = find_unknown_paths(overrides, {"dataset": component.Spec})
    for path in unknown_paths:
        raise make_unknown_name_error("setting", path, known_paths)
    dataset = component(build_spec(component.Spec, "dataset", overrides, implied))
    dataset.is_partial = True
    with read_raw_data(dataset, dataset.locate(data_path)) as raw:
        by_class = raw.test or raw.train
        if not (names := [name for name, images in by_class.items() for _ in images]):
            raise UserError(f"{data} has no labelled images.")
        probabilities = predictor.compute_probabilities([image for images in by_class.values() for image in images])
    split_source = f"the test images of {raw.split_source}" if raw.test else "all images"
    return {"split": split_source} | summarize_predictions(predictor.class_names, names, probabilities, threshold)


def summarize_predictions(
    class_names: list[str], true_names: list[str], probabilities: np.ndarray, threshold: float
) -> dict[str, Any]:
    """`probabilities` is [images, classes]. Images of other classes than `class_names` enter no accuracy."""
    label_lookup = {name: label for label, name in enumerate(class_names)}
    labels = np.array([label_lookup.get(name, -1) for name in true_names])
    predictions, confidences, is_known = probabilities.argmax(1), probabilities.max(1), labels >= 0
    is_correct, is_rejected = predictions == labels, confidences < threshold
    confusion: dict[str, Counter[str]] = {name: Counter() for name in true_names}
    for name, prediction in zip(true_names, predictions, strict=True):
        confusion[name][class_names[prediction]] += 1
    result: dict[str, Any] = {
        "accuracy": _compute_percentage(is_correct[is_known]),
        "per_class": {name: 100 * row[name] / row.total() for name, row in confusion.items() if name in label_lookup},
        "unknown_classes": [name for name in confusion if name not in label_lookup],
        "image_counts": {name: row.total() for name, row in confusion.items()},
        "confusion": {name: dict(row.most_common()) for name, row in confusion.items()},
        "calibration_error": (
            compute_calibration_error(confidences[is_known], is_correct[is_known]) if is_known.any() else None
        ),
    }
    if threshold:
        result["threshold"] = {
            "known_rejected": _compute_percentage(is_rejected[is_known]),
            "unknown_rejected": _compute_percentage(is_rejected[~is_known]),
            "accepted_accuracy": _compute_percentage(is_correct[is_known & ~is_rejected]),
        }
    return result


def _compute_percentage(flags: np.ndarray) -> float | None:
    return 100 * int(flags.sum()) / len(flags) if len(flags) else None
