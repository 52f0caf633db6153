"""Costs and top-5 accuracy, against values that follow from each method's structure."""

import itertools
import shutil
import time
from types import SimpleNamespace

import pytest
from support import ROOT, invoke_cli, load_tiny_digits, make_tiny_config, make_trainer, run_training

from cilx.engine.callback import ProgressCallback
from cilx.engine.factory import build_backbone, build_task_stream
from cilx.results.costs import compute_cost_metrics
from cilx.results.record import Record


def count_parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


def count_bytes(*modules):
    return sum(tensor.nbytes for module in modules for tensor in module.state_dict().values())


def test_a_plain_network_stores_its_exemplars_but_not_its_teacher():
    trainer = run_training(make_tiny_config("icarl"))
    assert trainer.model.teacher is not None
    costs, class_count = trainer.record.costs, len(trainer.record.total)
    prototype_bytes = class_count * trainer.model.backbone.feature_dim * 4
    assert costs["state_bytes"] == class_count * 3 * (8 * 8 * 3) + prototype_bytes
    assert (costs["parameter_count"], costs["backbone_passes"]) == (count_parameters(trainer.model.backbone), 1)


def test_a_teacher_that_is_kept_counts_as_state_but_not_as_parameters():
    trainer = run_training(make_tiny_config("rad/method.classifier=head"))
    model, costs = trainer.model, trainer.record.costs
    assert costs["state_bytes"] == count_bytes(model.teacher, model.prototypes) + model.feature_variance.nbytes
    assert costs["parameter_count"] == count_parameters(model.backbone) + count_parameters(model.head)


def test_strata_takes_a_pass_for_each_view_and_its_mirror_image():
    config = make_tiny_config("strata/method.views=4/method.mirror=true/method.expansion=0")
    assert run_training(config).record.costs["backbone_passes"] == 8


def test_der_has_the_parameters_and_passes_of_one_backbone_per_task():
    config = make_tiny_config("der")
    record, backbone = run_training(config).record, build_backbone(config)
    task_count = len(record.tasks)
    assert record.costs["backbone_passes"] == task_count > 2
    assert record.costs["parameter_count"] / count_parameters(backbone) == pytest.approx(task_count, rel=0.01)
    assert record.costs["state_bytes"] / count_bytes(backbone) == pytest.approx(task_count - 1, rel=0.01)


def test_top5_accuracy_counts_the_five_highest_scores():
    config, packed = make_tiny_config("finetune"), load_tiny_digits()
    trainer, images = run_training(config, packed), build_task_stream(config, packed).test
    scores = images.map(trainer.model.scores).tolist()
    hits = [sorted(row, reverse=True).index(row[label]) < 5 for row, label in zip(scores, images.labels, strict=True)]
    expected, values = 100 * sum(hits) / len(hits), compute_cost_metrics(trainer.record)
    assert values["final_top5_accuracy"] == expected < 100
    assert values["avg_top5_accuracy"] == pytest.approx((100 + 100 + expected) / 3)


def test_a_cached_base_model_counts_as_long_as_it_took_to_train(monkeypatch, empty_cache):
    """The clock advances by 1,000 s for each training step, and otherwise stands still."""
    steps, clock = itertools.count(1), SimpleNamespace(seconds=0)

    class AdvanceClock(ProgressCallback):
        def on_step_end(self, *arguments):
            clock.seconds = 1000 * next(steps)

    empty_cache()
    monkeypatch.setattr(time, "monotonic", lambda: clock.seconds)
    config, packed = make_tiny_config("feat-star"), load_tiny_digits()
    first, second = (make_trainer(config, packed, callback=AdvanceClock()).run() for _ in range(2))
    assert (first.reused_base, second.reused_base, second.seconds[0]) == (False, True, 0)
    assert sum(second.training_seconds) == sum(first.training_seconds) == clock.seconds > 0


def test_values_that_cover_only_some_tasks_are_missing():
    record = Record(tasks=[["a"], ["b"]], total=[4, 4], training_seconds=[3.0], top5_correct=[None, 6])
    known = {key: value for key, value in compute_cost_metrics(record).items() if value is not None}
    assert known == {"final_top5_accuracy": 75}


def test_runs_stored_without_costs_show_them_as_missing(tmp_path, monkeypatch):
    shutil.unpack_archive(ROOT / "tests" / "fixtures" / "format-1.tar.xz", tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    markdown = invoke_cli("compare --format markdown --method rad --columns avg,top5,parameters,memory,time,passes")
    (row,) = (line.strip("| ").split(" | ") for line in markdown.splitlines() if line.startswith("| rad"))
    assert (float(row[1]) > 0, row[2:]) == (True, ["-"] * 5)
