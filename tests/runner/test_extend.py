"""`cilx extend`: equality with a single run, missing cells, resuming and refusals."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support import invoke_cli, load_digit_subset, write_images

from cilx import api
from cilx.config.run_config import TrackingConfig
from cilx.data.extension import Exemplars, build_extension_data, select_class
from cilx.engine.callback import ProgressCallback
from cilx.engine.checkpoint import Checkpoint
from cilx.errors import UserError
from cilx.results.metrics import compute_metrics
from cilx.results.record import Record
from cilx.runner.execute import execute_run
from cilx.runner.extend import plan_extension
from cilx.testing import find_differing_keys
from cilx.tracking.store import Store

_OPTIONS = {"recipe": "slim", "base_epochs": 2, "device": "cpu", "precision": "fp32", "reference": False, "quiet": True}


def write_digits(root, digits, train_count=12, test_count=6):
    packed = load_digit_subset(10, train_count, test_count)
    for name, split in (("train", packed.train), ("test", packed.test)):
        for digit in digits:
            if len(order := select_class(split, digit).order):
                write_images(Path(root, name, f"digit {digit}"), split.pixels[order])
    return Path(root)


def train_base(method, root, **options):
    settings = {"dataset.image_size": 8} | options.pop("settings", {})
    return api.run(method, root, settings=settings, **_OPTIONS | {"steps": 0} | options)


def load_checkpoint(run):
    store = Store()
    with store.download_checkpoint(store.get_run(run.run_id)) as file:
        return Checkpoint.load(file)


def list_files(run):
    root = Path(Store().get_run(run.run_id).artifact_uri)
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("method", "options"), [("strata", {}), ("bic", {"exemplars": 3, "epochs": 2})])
def test_two_extensions_without_old_images_equal_one_run(directory, empty_cache, method, options):
    order = [f"digit {digit}" for digit in range(7)]
    protocol = {"protocol.name": "sizes", "protocol.sizes": "4,2,1", "protocol.order": order}
    expected = train_base(method, write_digits("all", range(7)), steps=None, settings=protocol, **options)
    run = train_base(method, write_digits("base", range(4)), settings={"protocol.order": order[:4]}, **options)
    for previous, name, digits in (("base", "second", [4, 5]), ("second", "third", [6])):
        shutil.rmtree(previous)
        empty_cache()
        run = run.extend(write_digits(name, digits), quiet=True)
    images = sorted(Path("all/test").rglob("*.png"))
    assert run.predict(images) == expected.predict(images)
    differing_keys = find_differing_keys(load_checkpoint(run).model, load_checkpoint(expected).model)
    assert all(key.endswith(".rows") for key in differing_keys)
    if method == "strata":
        assert not load_checkpoint(run).exemplars
    else:
        assert load_checkpoint(run).exemplars["pixels"].shape == (7 * 3, 8, 8, 3)
    first, second, third = expected.accuracy_matrix
    assert run.accuracy_matrix == [first, [None, second[1]], [None, None, third[2]]]
    assert set(run.metrics.values()) == {None}


def test_old_tasks_are_scored_only_on_their_own_test_images(directory):
    parent = train_base("feat-star", write_digits("base", range(4)))
    parent_files, new = list_files(parent), write_digits("new", [4, 5])
    result = invoke_cli("extend --json", parent.name, "new")
    assert result["parent_run_id"] == parent.run_id
    assert Store().get_run(result["run_id"]).tags["mlflow.parentRunId"] == parent.run_id
    assert list_files(parent) == parent_files
    assert invoke_cli("extend --json", parent.name, "new")["run_id"] == result["run_id"]
    old_accuracy = api.load(result["run_id"]).evaluate("base")["accuracy"]
    assert result["accuracy_matrix"][1][0] == old_accuracy
    assert result["forgetting"] == parent.accuracy[0] - old_accuracy
    assert result["intransigence"] is None

    def get_old_accuracy(**options):
        return parent.extend(new, again=True, quiet=True, **options).accuracy_matrix[1][0]

    shutil.rmtree("base/train")
    assert get_old_accuracy() == old_accuracy
    Path("base/test").rename("moved")
    assert get_old_accuracy(old_data="moved") == old_accuracy
    Path("moved/digit 0/0.png").unlink()
    assert get_old_accuracy(old_data="moved") is None
    with pytest.raises(UserError, match="test images of no class"):
        get_old_accuracy(old_data=write_digits("other", [8, 9]))


def test_known_classes_are_refused_or_ignored(directory):
    parent = train_base("feat-star", write_digits("base", range(4)))
    write_digits("both", range(6))
    assert "already has every class" in invoke_cli("extend", parent.name, "base", code=2)
    assert "digit 0, digit 1" in invoke_cli("extend", parent.name, "both", code=2)
    write_digits("case", [3, 4])
    for split in ("train", "test"):
        Path("case", split, "digit 3").rename(Path("case", split, "Digit 3"))
    assert "Digit 3" in invoke_cli("extend", parent.name, "case", code=2)
    for option, message in [("method.distance=cosine", "fixed by the parent"), ("recipe.later.lrr=1", "Did you mean")]:
        assert message in invoke_cli("extend --new-only --set", option, parent.name, "both", code=2)
    assert len(api.runs()) == 1
    shutil.rmtree("base")
    result = invoke_cli("extend --json --new-only", parent.name, "both")
    assert result["tasks"][1:] == [["digit 4", "digit 5"]]
    assert result["final_accuracy"] is not None
    joint = train_base("joint", Path("both"))
    assert "cannot be extended" in invoke_cli("extend", joint.name, "both", code=2)


def test_one_class_of_one_image_is_learned_and_not_scored(directory):
    parent = train_base("feat-star", write_digits("base", range(4)))
    (image,) = write_digits("new", [7], train_count=1, test_count=0).rglob("*.png")
    output = invoke_cli("extend", parent.name, "new/train")
    assert "The new task is not scored" in " ".join(output.split())
    child = api.runs()[0]
    assert child.accuracy_matrix[1][1] is None
    assert not {"accuracy", "new_task_accuracy"} & Store().get_run(child.run_id).metrics.keys()
    assert child.predict([image]) == ["digit 7"]
    assert invoke_cli("show --json", child.run_id)["final_accuracy"] is None


def test_stopped_extension_resumes_to_the_same_model(directory):
    parent = train_base("icarl", write_digits("base", range(4)), exemplars=3)
    store, data = Store(), write_digits("new", [4, 5])
    plan = plan_extension(
        store, store.get_run(parent.run_id), data, TrackingConfig(), overrides={"recipe.later.epochs": 3}
    )
    hardware = plan.config.hardware.model_copy(update={"checkpoint_seconds": 0})

    class StopInSecondEpoch(ProgressCallback):
        step_count = 0

        def on_step_end(self, epoch_fraction):
            self.step_count += 1
            if self.step_count == 2:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        execute_run(
            replace(plan, config=plan.config.model_copy(update={"hardware": hardware})), store, StopInSecondEpoch()
        )
    stopped = api.runs()[0]
    shutil.rmtree("base")
    assert "Resuming" in invoke_cli("extend --epochs 3", parent.name, "new")
    repeated = parent.extend(data, epochs=3, again=True, quiet=True)
    assert repeated.run_id != stopped.run_id
    assert not find_differing_keys(load_checkpoint(stopped).model, load_checkpoint(repeated).model)


def test_old_images_that_are_not_exemplars_cannot_be_read():
    packed = load_digit_subset(3, 4, 2)
    exemplars = Exemplars(np.array([1, 3]), np.array(packed.train.pixels[:2]))
    train = build_extension_data([["0", "1"], ["2"]], exemplars, {"2": select_class(packed.train, 2)}, {}, "key").train
    assert np.array_equal(train.pixels[train.order[exemplars.indices]], exemplars.pixels)
    assert train.labels[4:].tolist() == [2] * 4
    with pytest.raises(IndexError):
        train.pixels.take(train.order[2], axis=0)


def test_metrics_that_need_a_missing_cell_are_missing():
    record = Record(tasks=[["a"], ["b"], ["c"]], total=[10] * 3, correct=[[9], [None, 8], [5, 6, 7]])
    metrics = compute_metrics(record)
    assert (metrics["final_accuracy"], metrics["avg_incremental_accuracy"], metrics["forgetting"]) == (60, None, None)
