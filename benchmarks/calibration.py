"""The expected calibration error of `predict`'s probabilities, on test images. It needs no MLflow store.

python benchmarks/calibration.py cifar100 --data DIR --methods strata,fecam,icarl --set recipe.base.epochs=20
"""

import argparse
import json
from pathlib import Path

import numpy as np
import torch

from cilx.config.resolve import build_run_config
from cilx.engine.calibrator import convert_to_probabilities
from cilx.engine.callback import ProgressCallback
from cilx.engine.factory import build_task_stream
from cilx.engine.trainer import RunWriter, Trainer
from cilx.results.calibration import compute_calibration_error
from cilx.runner.plan import plan_run


def measure_calibration(method: str, arguments: argparse.Namespace) -> dict[str, object]:
    overrides = dict(override.split("=", 1) for override in arguments.set)
    plan = plan_run(
        build_run_config(
            method,
            arguments.dataset,
            recipe="slim",
            overrides=overrides,
            validate=arguments.validate,
            data_path=arguments.data,
        )
    )
    assert plan.packed
    stream = build_task_stream(plan.config, plan.packed)
    trainer = Trainer(plan.config, stream, plan.packed.digest, RunWriter(), ProgressCallback())
    calibration = trainer.run().calibration
    assert calibration
    with torch.no_grad():
        scores = trainer.model.classify(stream.test.map(trainer.model.eval().embed)).cpu()
    is_correct = np.asarray(scores.argmax(1) == stream.test.labels)
    fitted, raw = (convert_to_probabilities(scores, value).amax(1).numpy() for value in (calibration, None))
    return {
        "method": method,
        "device": plan.runtime.device_name,
        "accuracy": 100 * is_correct.mean(),
        "mean_confidence": 100 * fitted.mean(),
        "calibration_error": compute_calibration_error(fitted, is_correct),
        "uncalibrated_error": compute_calibration_error(raw, is_correct),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--methods", default="strata,fecam,icarl")
    parser.add_argument("--set", action="append", default=[], metavar="PATH=VALUE")
    parser.add_argument("--validate", action="store_true")
    arguments = parser.parse_args()
    for method in arguments.methods.split(","):
        print(json.dumps(measure_calibration(method, arguments)), flush=True)
