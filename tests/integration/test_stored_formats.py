"""Runs and checkpoints of every released format open and predict. fixtures/write_stored_runs.py wrote them."""

import json
import shutil

import pytest
from sklearn.datasets import load_digits
from support import ROOT, invoke_cli

from cilx import api, catalog
from cilx.results.record import FORMAT_VERSION

FIXTURES = ROOT / "tests" / "fixtures"


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def expected_runs(request, tmp_path, monkeypatch):
    """Unpack a store into the working directory, and return what its runs reported when they were written."""
    shutil.unpack_archive(FIXTURES / f"format-{request.param}.tar.xz", tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    catalog.load_files([FIXTURES / "narrow_backbone.py"])
    return json.loads((tmp_path / "expected.json").read_text())


def test_stored_runs_report_their_metrics_and_predict_their_labels(expected_runs):
    images = (load_digits().images[..., None].repeat(3, axis=3) * 255 / 16).round().astype("uint8")
    for name, expected in expected_runs.items():
        run = api.load(name)
        assert (run.metrics, run.accuracy_matrix) == (expected["metrics"], expected["accuracy_matrix"]), name
        assert run.predict(images[: len(expected["labels"])]) == expected["labels"], name
    assert len(expected_runs) == 25


def test_stored_runs_are_tabulated_and_a_stopped_one_opens(expected_runs):
    averages = sorted(row["avg_incremental_accuracy"] for row in invoke_cli("compare --format json"))
    assert averages == sorted(run["metrics"]["avg_incremental_accuracy"] for run in expected_runs.values())
    (stopped,) = api.runs("stopped")
    assert (stopped.finished, len(stopped.accuracy_matrix)) == (False, 2)
    assert stopped.features(task=1)["features"].shape == (364, 8)


def test_reuse_runs_keeps_a_finished_run_and_resumes_a_stopped_one(expected_runs):
    command = "run icarl digits --recipe slim --base 4 --steps 3 --base-epochs 4 --epochs 2 --backbone resnet18-narrow"
    command += " --device cpu --precision fp32 --no-reference --reuse-runs --json"
    assert invoke_cli(command)["run_name"] in expected_runs
    (stopped,) = api.runs("stopped")
    resumed = invoke_cli(f"{command} --experiment stopped")
    assert (resumed["run_id"], resumed["status"]) == (stopped.run_id, "finished")
    assert resumed["accuracy_matrix"][:2] == stopped.accuracy_matrix[:2]
    assert invoke_cli(f"{command} --set recipe.later.min_steps=9")["run_name"] not in expected_runs
