"""The estimated work against the backbone passes that a run makes."""

import pytest
import torch
from support import load_digit_subset, make_config, run_training

from cilx.nn.backbone import Backbone
from cilx.runner.estimate import estimate_work
from cilx.runner.plan import plan_run


@pytest.mark.parametrize(
    "learner", ["rad", "feat-star", "podnet", "il2a", "sdc", "muc", "abd", "joint", "foster", "derpp"]
)
def test_the_estimate_is_within_a_factor_of_two_of_the_counted_passes(learner, empty_cache, monkeypatch):
    monkeypatch.setattr("cilx.runner.estimate.measure_rate", lambda backbone: 1.0)
    monkeypatch.setattr("cilx.data.images.get_inference_batch_size", lambda device, size: 8)
    config = make_config(
        learner, {"protocol.base": 2, "protocol.steps": 2, "recipe.base.epochs": 2, "recipe.later.epochs": 2}
    )
    data, passes = load_digit_subset(classes=6, train=48, test=2), []
    estimate = estimate_work(plan_run(config, open_data=lambda dataset, data_path: data))

    def count_passes(module, inputs, output):
        if isinstance(module, Backbone):
            passes.append(len(inputs[0]) * (1 if output.features.requires_grad else 1 / 3))

    empty_cache()
    with torch.nn.modules.module.register_module_forward_hook(count_passes):
        run_training(config, data)
    assert 0.5 < sum(estimate.task_work[:-1]) / sum(passes) < 2


def test_the_estimate_of_der_grows_by_one_frozen_backbone_per_task(monkeypatch):
    monkeypatch.setattr("cilx.runner.estimate.measure_rate", lambda backbone: 1.0)
    settings = {"protocol.base": 2, "protocol.steps": 4, "recipe.later.epochs": 2, "memory.total": 20}
    config = make_config("der", settings | {"method.warmup_ratio": 0, "method.balanced_epochs": 0})
    data = load_digit_subset(train=40, test=2)
    work = estimate_work(plan_run(config, open_data=lambda dataset, data_path: data)).task_work
    # Task 4 has 80 new images and 16 exemplars: 2 epochs with 4 frozen backbones, and one pass for herding.
    # Then 20 test images are scored.
    assert work[4] == pytest.approx(96 * (2 * (1 + 4 / 3) + 1 / 3) + 20 / 3)


def test_the_estimate_of_a_frozen_backbone_has_one_pass_per_training_and_test_image(monkeypatch):
    monkeypatch.setattr("cilx.runner.estimate.measure_rate", lambda backbone: 1.0)
    config = make_config("feat-star", {"protocol.base": 2, "protocol.steps": 4, "recipe.base.epochs": 0})
    data = load_digit_subset(train=40, test=30)
    work = estimate_work(plan_run(config, open_data=lambda dataset, data_path: data)).task_work
    assert sum(work[:5]) == pytest.approx(10 * (40 + 30) / 3)
