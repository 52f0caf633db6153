"""What holds for every registered method and add-on. Registering one is enough to have it tested here."""

import re
from contextlib import nullcontext
from statistics import fmean

import pytest
import torch
from support import (
    LEARNERS,
    assert_same_run,
    filter_state_dict,
    load_digit_subset,
    load_tiny_digits,
    make_config,
    make_noise_dataset,
    make_tiny_config,
    make_trainer,
    run_training,
    state_dicts_equal,
)

from cilx import catalog
from cilx.engine.callback import ProgressCallback
from cilx.engine.stages import Scratch
from cilx.errors import UserError
from cilx.results.metrics import compute_accuracy_matrix
from cilx.runner.plan import plan_run
from cilx.specs import DataInfo
from cilx.testing import ContractChecker
from cilx_registry.methods.pretrained.transformer_method import TransformerMethod

each_learner = pytest.mark.parametrize("learner", LEARNERS)
each_method = pytest.mark.parametrize("method", catalog.method.list_components())
each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def make_config_and_data(learner, device, **options):
    """On a GPU with enough steps per stage to pass the warm-up and replay a graph."""
    if device == "cpu":
        return make_tiny_config(learner), load_tiny_digits()
    config = make_tiny_config(learner, {"recipe.later.epochs": 4}, device=device, precision="auto", **options)
    return config, load_digit_subset(classes=6, train=36, test=6)


# Prompts only steer pretrained features, so test_transformer_methods.py checks these methods on such weights.
@pytest.mark.parametrize("learner", [name for name in LEARNERS if name not in ("l2p", "dualprompt", "coda-prompt")])
@pytest.mark.slow
def test_learns_real_images(learner):
    """The loss weights, the later optimizer and the step minimum are the shipped ones."""
    settings = {"protocol.base": 4, "protocol.steps": 1, "recipe.base.epochs": 6, "recipe.base.lr": 0.03}
    settings["recipe.base.batch_size"] = 32
    if learner in ("il2a", "pass"):
        # Their 2,000 steps pass each image four or five times.
        settings["recipe.later.batch_size"] = 8
    matrix = compute_accuracy_matrix(
        run_training(make_config(learner, settings), load_digit_subset(classes=8, train=48)).record
    )
    assert matrix[0][0] > 70  # Chance is 25.
    assert matrix[1][1] > 25  # Chance is 12.5, and a model that ignores the new task has 0.
    assert fmean(matrix[1]) > 25


@each_learner
def test_meets_the_contract(learner):
    checker = ContractChecker(make_tiny_config(learner), load_tiny_digits())
    assert set(checker.run_checks().values()) == {None}
    model, (base, _, last) = checker._trainer.model, checker._writer.finished
    # The checks would pass vacuously on a model that does not train.
    assert not state_dicts_equal(base, last) or model.oracle
    is_unchanged = state_dicts_equal(filter_state_dict(last, "backbone."), filter_state_dict(base, "backbone."))
    assert is_unchanged == (model.frozen or isinstance(model, TransformerMethod))
    assert (model.task.all_train_images is not None) == model.oracle


@pytest.mark.gpu
@each_learner
def test_resumes_exactly_and_predicts_from_a_checkpoint_on_cuda(learner):
    checker = ContractChecker(*make_config_and_data(learner, "cuda"))
    checker._host_reads = nullcontext()
    checker._check_host_reads = lambda: None
    assert set(checker.run_checks().values()) == {None}


@each_method
@pytest.mark.parametrize("recipe", catalog.recipe.list_components())
def test_no_recipe_replaces_a_methods_optimizer(method, recipe):
    own, config = make_config(method, recipe=None), make_config(method, recipe=recipe)
    if not config.method.component.frozen and method not in ("finetune", "joint"):
        assert (config.recipe.later.optimizer, config.recipe.later.lr) == (
            own.recipe.later.optimizer,
            own.recipe.later.lr,
        )
    assert config.recipe.later.min_steps >= own.recipe.later.min_steps
    assert (
        config.recipe.later.epochs == catalog.recipe.find(recipe)[0].settings(config.data_info)["recipe.later.epochs"]
    )


@each_learner
@pytest.mark.parametrize(("sizes", "images"), [([1, 1, 2], 4), ([2, 2], 2), ([4, 4], 1), ([2, 2], 1)])
@pytest.mark.slow
def test_tiny_classes_tasks_and_memories_train_or_are_refused_with_numbers(learner, sizes, images):
    settings = {"protocol.name": "sizes", "protocol.sizes": sizes, "recipe.base.epochs": 1, "recipe.later.epochs": 1}
    method = make_config(learner).method.component
    config = make_config(learner, settings | ({"memory.per_class": 1} if method.exemplars != "never" else {}))
    data = load_digit_subset(classes=sum(sizes), train=images, test=2)
    try:
        plan_run(config, open_data=lambda dataset, given: data)
    except UserError as error:
        assert re.search(r"requires at least \d.* has \d", str(error))  # noqa: PT017 (either outcome is right)
    else:
        assert len(run_training(config, data).record.correct[-1]) == sum(sizes)


class StopInsideFirstStage(ProgressCallback):
    done = 0

    def on_step_end(self, epochs):
        self.done += epochs
        if self.done > 1.2:
            raise KeyboardInterrupt


@each_device
@each_learner
@pytest.mark.slow
def test_fresh_interrupted_and_cached_base_models_agree(learner, device, empty_cache):
    config, data = make_config_and_data(learner, device)
    empty_cache()
    fresh, cached = run_training(config, data), run_training(config, data)
    has_base_model = any(isinstance(stage, Scratch) for stage in make_trainer(config, data).list_stages(0))
    assert (fresh.record.reused_base, cached.record.reused_base) == (False, has_base_model)
    assert_same_run(fresh, cached)
    empty_cache()
    with pytest.raises(KeyboardInterrupt):
        run_training(config, data, callback=StopInsideFirstStage())
    assert_same_run(fresh, run_training(config, data))


@pytest.mark.gpu
@each_learner
def test_captured_steps_equal_eager_ones(learner, empty_cache, monkeypatch):
    replay, replays = torch.cuda.CUDAGraph.replay, []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    empty_cache()
    eager = run_training(*make_config_and_data(learner, "cuda", capture=False))
    assert not replays
    empty_cache()
    assert_same_run(eager, run_training(*make_config_and_data(learner, "cuda")))
    assert replays


@each_method
@pytest.mark.parametrize("size", [32, 64, 224])
@pytest.mark.slow
def test_runs_at_every_image_size_with_its_own_defaults(method, size, monkeypatch):
    monkeypatch.setattr(catalog.dataset.find("digits")[0], "info", DataInfo("digits", size))
    monkeypatch.setattr("cilx.data.images.get_inference_batch_size", lambda device, size: 8)
    settings = {"backbone.name": "resnet18-slim", "protocol.steps": 1, "recipe.base.epochs": 1}
    settings |= {"recipe.later.epochs": 1, "recipe.later.batch_size": 2 if method == "abd" else 8}
    if issubclass(catalog.method.find(method)[0], TransformerMethod):
        settings |= {"backbone.name": "vit-slim"} | ({"method.expansion": 64} if method == "ranpac" else {})
    record = run_training(
        make_tiny_config(method, settings, recipe=None), make_noise_dataset(size, classes=4, count=3)
    ).record
    assert [len(correct) for correct in record.correct] == [2, 4]
