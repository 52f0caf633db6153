"""Calibration, `predict`, `evaluate` and the model registry."""

import csv
from dataclasses import replace
from pathlib import Path

import mlflow.pyfunc
import numpy as np
import pandas as pd
import pytest
import torch
from support import invoke_cli, load_tiny_digits, make_tiny_config, run_training, write_images

from cilx import api
from cilx.engine.calibrator import convert_to_probabilities, summarize_scores
from cilx.engine.checkpoint import Checkpoint
from cilx.engine.frozen import FrozenMethod
from cilx.inference.evaluation import summarize_predictions
from cilx.results.calibration import compute_calibration_error
from cilx.tracking.store import Store


@pytest.mark.parametrize("temperature", [1e-4, 0.3, 2000])
def test_temperature_that_generated_the_labels_is_recovered_from_parts(temperature):
    logits = 2 * torch.randn(6000, 10)
    labels, scores = torch.multinomial(logits.softmax(1), 1)[:, 0], temperature * logits
    parts = summarize_scores(scores[:1000], labels[:1000]) + summarize_scores(scores[1000:], labels[1000:])
    assert parts.fit_parameters() == pytest.approx(summarize_scores(scores, labels).fit_parameters())
    assert parts.fit_parameters() == pytest.approx((temperature, 0), rel=0.1)
    assert torch.allclose(convert_to_probabilities(scores, parts).float(), logits.softmax(1), atol=0.05)


def test_scale_that_differs_by_image_is_divided_out():
    logits = 2 * torch.randn(3000, 20)
    labels, scores = torch.multinomial(logits.softmax(1), 1)[:, 0], torch.randn(3000, 1).exp() * logits
    assert summarize_scores(scores, labels).fit_parameters()[1] == 0.8


def test_calibration_error_matches_a_loop_over_bins():
    confidences, is_correct = torch.rand(500).double().numpy(), torch.rand(500).numpy() < 0.6
    masks = [(confidences > index / 15) & (confidences <= (index + 1) / 15) for index in range(15)]
    expected = sum(mask.mean() * abs(confidences[mask].mean() - is_correct[mask].mean()) for mask in masks)
    assert compute_calibration_error(confidences, is_correct) == pytest.approx(100 * expected)


@pytest.mark.parametrize("method", ["fecam", "icarl"])
def test_calibration_does_not_depend_on_test_images(method):
    packed = load_tiny_digits()
    inverted = replace(packed, test=replace(packed.test, pixels=255 - packed.test.pixels))
    first, second = (run_training(make_tiny_config(method), data).record for data in (packed, inverted))
    assert first.correct != second.correct
    assert first.calibration.image_count
    assert first.calibration == second.calibration


@pytest.mark.parametrize("learner", ["acil", "fetril", "strata", "ranpac/method.tuning=none/method.ridge=10"])
def test_calibration_is_unchanged_by_skipping_intermediate_solves(learner, monkeypatch):
    config = make_tiny_config(learner)
    calibration = run_training(config).record.calibration
    monkeypatch.setattr(FrozenMethod, "is_scored", property(lambda self: True, lambda self, value: None))
    assert calibration.image_count > 0
    expected = run_training(config).record.calibration
    assert (calibration.image_count, calibration.correct_count) == (expected.image_count, expected.correct_count)
    if learner == "fetril":
        # The SVM's solution depends on its start, within the solver's tolerance.
        assert calibration.fit_parameters() == pytest.approx(expected.fit_parameters(), rel=1e-3)
    else:
        assert calibration == expected


def test_evaluation_of_a_worked_example():
    probabilities = np.array([[0.9, 0.1], [0.4, 0.6], [0.2, 0.8], [0.3, 0.7], [0.55, 0.45]])
    result = summarize_predictions(["a", "b"], ["a", "a", "b", "b", "new"], probabilities, threshold=0.65)
    assert (result["accuracy"], result["per_class"], result["unknown_classes"]) == (75, {"a": 50, "b": 100}, ["new"])
    assert result["confusion"] == {"a": {"a": 1, "b": 1}, "b": {"b": 2}, "new": {"a": 1}}
    assert result["threshold"] == {"known_rejected": 25, "unknown_rejected": 100, "accepted_accuracy": 100}


def test_commands_and_registered_versions_give_the_same_probabilities(directory):
    packed = load_tiny_digits()
    for name, split in (("train", packed.train), ("test", packed.test)):
        for label in range(6):
            images = split.pixels[split.order[split.labels == label]]
            write_images(Path("base" if label < 4 else "new", name, f"={label}"), images)
    options = "--recipe slim --steps 0 --base-epochs 2 --exemplars 2 --set dataset.image_size=8 --no-reference --json"
    base = invoke_cli(f"run icarl ./base {options}")
    assert "not a valid model name" in invoke_cli("extend --register a/b", base["run_id"], "new", code=2)
    assert [api.load(base["run_id"]).register("digits") for _ in range(2)] == ["models:/digits/1"] * 2
    child = invoke_cli("extend --json --epochs 1 --register digits", base["run_id"], "new")
    assert child["model_uri"] == "models:/digits/2"

    rows = invoke_cli("predict --json --top-k 9", child["run_id"], "new/test")
    for row in rows:
        probabilities = [candidate["probability"] for candidate in row["top_k"]]
        assert probabilities == sorted(probabilities, reverse=True)
        assert (len(probabilities), sum(probabilities)) == (6, pytest.approx(1))
        assert row["top_k"][0] == {"label": row["label"], "probability": row["probability"]}
    threshold = float(np.median([row["probability"] for row in rows]))
    lines = invoke_cli(f"predict --threshold {threshold}", child["run_id"], "new/test").splitlines()
    expected_labels = ["unknown" if row["probability"] < threshold else row["label"] for row in rows]
    assert [line.split("\t")[1] for line in lines] == expected_labels

    frame = pd.DataFrame({"image": [Path(row.pop("image")).read_bytes() for row in rows]})
    assert mlflow.pyfunc.load_model("models:/digits/2").predict(frame, params={"top_k": 9}) == rows
    (served,) = Path(Store().get_run(child["run_id"]).artifact_uri, "model").rglob("*.safetensors")
    assert not Checkpoint.load(served).exemplars

    result = invoke_cli("evaluate --json --confusion confusion.csv", child["run_id"], "new")
    assert result["accuracy"] == child["accuracy_matrix"][1][1]
    header, *matrix = csv.reader(Path("confusion.csv").read_text().splitlines())
    assert header[1:3] == [row[0] for row in matrix] == ["'=4", "'=5"]
    assert [sum(map(int, row[1:])) for row in matrix] == [6, 6]
    assert "=4, =5 (not counted" in invoke_cli("evaluate", base["run_id"], "new")
