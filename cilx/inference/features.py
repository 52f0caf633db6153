"""A trained model's features of its own data set, with their labels."""

from pathlib import Path
from typing import Literal

import numpy as np

from cilx.config.stored import load_dataset
from cilx.data.packing import open_packed
from cilx.data.tasks import TaskStream
from cilx.errors import UserError
from cilx.inference.predictor import Predictor
from cilx.results.stored_run import StoredRun


def compute_labelled_features(
    run: StoredRun, predictor: Predictor, split: Literal["test", "train"], data: Path | None
) -> dict[str, np.ndarray]:
    """Return the arrays of `cilx features` for every class. Labels and predictions index `class_names`."""
    if "parent_run_id" in run.settings:
        raise UserError(
            f"{run.name} extends another run, so it has no single data set. Use the run that it started from."
        )
    dataset, data_path = load_dataset(predictor.settings, data)
    dataset.info = predictor.config.backbone.component.adapt_data(predictor.config.backbone.spec, dataset.info)
    packed = open_packed(dataset, data_path).split_validation(dataset.spec.holdout)
    names = [name for task in predictor.tasks for name in task]
    has_equal_images = packed.compute_normalized_digest(dataset.info) == run.settings["data_digest"]
    if not has_equal_images or set(names) != set(packed.class_names):
        raise UserError("These are not the images and class names of the run. Pass --data with the copy that it used.")
    classes = [[packed.class_names.index(name) for name in task] for task in predictor.tasks]
    stream = TaskStream(packed, classes, predictor.device, dataset.info.image_size)
    images = stream.test if split == "test" else stream.train
    features, predictions = predictor.embed(images)
    labels = images.labels.numpy()
    return {
        "features": features.flatten(1).float().numpy(),
        "labels": labels,
        "predictions": predictions.numpy(),
        "tasks": np.arange(len(stream)).repeat(stream.sizes)[labels],
        "class_names": np.array(names),
    }
