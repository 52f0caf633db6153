"""EFC++, AdaGauss, LDC and ADC: each formula against a slow and obvious twin, and what each stage may change."""

from copy import deepcopy
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from support import (
    MemoryWriter,
    filter_state_dict,
    load_tiny_digits,
    make_tiny_config,
    make_trainer,
    run_training,
    state_dicts_equal,
)
from torch import nn
from torch.testing import assert_close

from cilx.config.resolve import build_run_config
from cilx.data.images import to_float
from cilx.engine.callback import ProgressCallback
from cilx.engine.checkpoint import Checkpoint
from cilx.engine.fitter import Fitter
from cilx.engine.runtime import Runtime
from cilx.engine.stages import Compute
from cilx.nn.network import Batch
from cilx.results.names import split_method_name
from cilx.testing import find_differing_keys
from cilx_registry.methods.exemplar_free import adc
from cilx_registry.methods.exemplar_free.adagauss import compute_anti_collapse_loss
from cilx_registry.methods.exemplar_free.cold_start import make_full_batches
from cilx_registry.methods.exemplar_free.efc import compute_elastic_loss, compute_feature_matrix, estimate_drift


@pytest.fixture(autouse=True)
def seed_generator():
    torch.manual_seed(0)


@cache
def train_with_checkpoints(learner):
    writer = MemoryWriter()
    return run_training(make_tiny_config(learner), writer=writer).model, writer


def list_keys_changed_by_stage(learner, position):
    """The state keys that the last task's stage at `position` changes from its first checkpoint on."""
    checkpoints = [c for c in train_with_checkpoints(learner)[1].checkpoints if c.metadata["cursor"]["task"] == 2]
    states = (
        next(c.model for c in checkpoints if c.metadata["cursor"]["stages"] == n) for n in (position, position + 1)
    )
    return find_differing_keys(*states)


def start_second_task(learner, settings=None):
    """The model after task 0 of `learner`, grown for task 1, and that task's stages by name."""
    writer = train_with_checkpoints(learner)[1]
    trainer = make_trainer(make_tiny_config(learner, settings), load_tiny_digits())
    Checkpoint(writer.finished[0], {}).restore(trainer.model)
    stages = {stage.name: stage for stage in trainer.list_stages(1)}
    return trainer.model.eval(), stages


def run_stage(model, stage):
    if isinstance(stage, Compute):
        with torch.no_grad():
            return stage.run()
    fitter = Fitter(model, stage, model.recipe.augment, Runtime.select(make_tiny_config("ldc").hardware))
    return list(fitter.run_epochs(0, (0,), ProgressCallback()))


def make_batch(model):
    return Batch(model, to_float(model.task.data.pixels()), model.task.data.labels)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("efc++", ["efc++"]),
        ("efc+++cwd", ["efc++", "cwd"]),
        ("efc++ + cwd", ["efc++", "cwd"]),
        ("lucir+clad+cwd", ["lucir", "clad", "cwd"]),
    ],
)
def test_method_name_may_end_in_the_addon_separator(name, expected):
    assert split_method_name(name) == expected


@pytest.mark.parametrize("row_count", [1, 7, 8, 9, 16, 23])
def test_full_batches_cover_every_row_in_one_size_without_duplicates(row_count):
    batches = make_full_batches(torch.zeros(row_count), 8)
    assert [len(batch.unique()) for batch in batches] == [min(8, row_count)] * -(-row_count // 8)
    assert torch.cat(batches).unique().tolist() == list(range(row_count))


@pytest.mark.parametrize("augment", [True, False])
def test_feature_stage_embeds_one_view_with_both_backbones_and_redraws_it_only_if_augmenting(augment):
    model, stages = start_second_task("ldc", {"method.augment": augment, "method.projector_min_steps": 6})
    stage, values = stages["projector"], []
    for _ in range(2):
        assert len(stage.sampler(stage.data.labels, 128)) * stage.schedule.epochs == 6
        values.append(stage.data.values.clone())
    # The backbone has not trained yet, so it equals the teacher.
    assert torch.equal(*values[0].unbind(1))
    assert torch.equal(*values) != augment
    assert torch.allclose(values[0][:, 1], model.task.data.map(model.embed), atol=1e-4) != augment


def test_efc_feature_matrix_is_the_mean_fisher_matrix_of_the_features():
    features, weights = torch.randn(9, 7, dtype=torch.float64), torch.randn(4, 7, dtype=torch.float64)
    expected = torch.zeros(7, 7, dtype=torch.float64)
    for feature in features:
        gradients = torch.func.jacrev(lambda point: (weights @ point).log_softmax(0))(feature)
        for probability, gradient in zip((weights @ feature).softmax(0), gradients, strict=True):
            expected += probability * gradient.outer(gradient) / len(features)
    matrix = compute_feature_matrix(features, weights)
    assert_close(matrix, expected)
    assert torch.linalg.eigvalsh(matrix).min() > -1e-12
    assert torch.linalg.matrix_rank(matrix) == len(weights) - 1


def test_efc_loss_sums_over_dimensions_and_averages_over_the_batch():
    changes, matrix = torch.randn(5, 7), torch.randn(20, 7).T.cov()
    expected = sum(change @ (10 * matrix + 0.1 * torch.eye(7)) @ change for change in changes) / 5
    assert_close(compute_elastic_loss(changes, matrix, 10, 0.1), expected)


def test_efc_drift_weights_use_one_min_max_scaling_over_all_classes():
    means, old, new, matrix = torch.randn(3, 7), torch.randn(9, 7), torch.randn(9, 7), torch.randn(20, 7).T.cov()
    scores = torch.tensor([[-(row - mean) @ matrix @ (row - mean) for row in old] for mean in means])
    weights = ((scores - scores.min()) / (scores.max() - scores.min()) / (2 * 0.2**2)).exp()
    assert_close(estimate_drift(means, old, new, matrix, 0.2), weights / weights.sum(1, keepdim=True) @ (new - old))


@pytest.mark.parametrize("matrix", [torch.eye(7), torch.zeros(7, 7)], ids=["distinct distances", "equal distances"])
def test_efc_moves_every_mean_by_a_shift_that_all_features_share(matrix):
    old, shift = torch.randn(9, 7), torch.randn(7)
    assert_close(estimate_drift(torch.randn(3, 7), old, old + shift, matrix, 0.2), shift.expand(3, 7))


def test_efc_freezes_batch_norm_after_the_first_task_and_has_no_class_bias():
    model, writer = train_with_checkpoints("efc++")
    base, _, last = writer.finished
    names = [name for name, module in model.backbone.named_modules() if isinstance(module, nn.BatchNorm2d)]
    assert names
    for name in names:
        assert state_dicts_equal(*(filter_state_dict(state, f"backbone.{name}.") for state in (base, last)))
    assert base["head.new.bias"].any(0).tolist() == [False, True, True, True]
    assert not last["head.old.bias"].any()
    assert not last["head.new.bias"].any()


def test_efc_stages_change_only_their_own_state():
    trained = list_keys_changed_by_stage("efc++", 0)
    assert [key for key in trained if not key.startswith("backbone.")] == ["head.new.weight"]
    assert "backbone.net.conv1.weight" in trained
    assert list_keys_changed_by_stage("efc++", 1) == ["prototypes.means"]
    assert list_keys_changed_by_stage("efc++", 2) == ["head.new.weight", "head.old.weight"]
    assert list_keys_changed_by_stage("efc++", 3) == ["factors", "feature_matrix", "image_counts", "prototypes.means"]


def test_efc_rebalances_on_fresh_draws_from_each_old_class_gaussian():
    model, _ = start_second_task("efc++")
    images = make_trainer(make_tiny_config("efc++"), load_tiny_digits()).model.task.data
    model.image_counts = torch.tensor([20_000, 10_000])
    stage = next(stage for stage in model.plan(model.task) if stage.name == "balanced")
    stage.sampler(stage.data.labels, 256)
    assert stage.data.labels.bincount().tolist() == [20_000, 10_000, 12, 12]
    for label in range(2):
        real, drawn = images[images.labels == label].map(model.embed), stage.data.values[stage.data.labels == label]
        assert (drawn.mean(0) - real.mean(0)).norm() < 0.05 * real.std(0).norm()
        assert (drawn.T.cov() - real.T.cov()).norm() < 0.05 * real.T.cov().norm()
    first_values = stage.data.values.clone()
    stage.sampler(stage.data.labels, 256)
    assert not torch.equal(stage.data.values[-1], first_values[-1])


def test_anti_collapse_loss_is_minus_one_for_a_whitened_batch_and_rises_as_a_dimension_shrinks():
    centred = torch.randn(40, 8).diff(dim=0)
    whitened = torch.linalg.qr(centred - centred.mean(0)).Q * (len(centred) - 1) ** 0.5
    assert compute_anti_collapse_loss(whitened) == pytest.approx(-1, abs=1e-4)
    assert compute_anti_collapse_loss(5 * whitened) == -1
    assert compute_anti_collapse_loss(whitened * torch.tensor([0.2, *[1] * 7])) == pytest.approx(-7.2 / 8, abs=1e-4)
    correlated = whitened @ torch.randn(8, 8)
    expected = -torch.linalg.cholesky(correlated.T.cov()).diag().clamp(max=1).mean()
    assert compute_anti_collapse_loss(correlated) == pytest.approx(expected.item(), abs=2e-3)


@pytest.mark.parametrize("row_count", [1, 2, 16, 100])
@pytest.mark.parametrize("rank", [0, 1, 64])
def test_anti_collapse_loss_has_a_finite_gradient_on_singular_batches(row_count, rank):
    features = (100 * torch.randn(row_count, rank) @ torch.randn(rank, 64)).requires_grad_()
    loss = compute_anti_collapse_loss(features)
    assert -1 <= loss <= 0
    assert torch.autograd.grad(loss, features)[0].isfinite().all()


def test_adagauss_moves_gaussians_through_an_affine_adapter_exactly():
    model, stages = start_second_task("adagauss", {"method.sample_count": 100_000})
    adapter = model.projectors["adapter"] = nn.Linear(8, 8).requires_grad_(False)
    means, covariances = adapter(model.prototypes.means), adapter.weight @ model.covariances @ adapter.weight.T
    run_stage(model, stages["drift"])
    assert (model.prototypes.means - means).norm() < 0.02 * covariances.sum(0).trace().sqrt()
    assert (model.covariances - covariances).norm() < 0.02 * covariances.norm()


def test_adagauss_scores_with_shrunk_copies_of_unshrunk_covariances_of_images_and_mirror_images():
    model, stages = start_second_task("adagauss", {"recipe.augment.flip": True})
    run_stage(model, stages["statistics"])
    pixels = to_float(model.task.data[model.task.data.labels == 3].pixels())
    with torch.no_grad():
        features = model.embed(torch.cat([pixels, pixels.flip(3)]))
    stored = model.covariances.clone()
    assert_close(stored[3], features.T.cov(), rtol=1e-3, atol=1e-5)
    shrunk = stored[3] + 3 * stored[3].diag().mean() * torch.eye(8)
    correlation = shrunk / shrunk.diag().outer(shrunk.diag()).sqrt()
    offset = features[0] / features[0].norm() - features.mean(0) / features.mean(0).norm()
    assert_close(model.classify(features)[0, 3], -offset @ correlation.inverse() @ offset, rtol=1e-3, atol=1e-6)
    assert torch.equal(model.covariances, stored)


def test_adagauss_trains_no_features_during_the_detached_epochs():
    model, stages = start_second_task("adagauss", {"method.detached_fraction": 0.5})
    model.requires_grad_(True)
    parameters = [model.backbone.net.conv1.weight, model.head.bottleneck.weight, model.head.new.weight]
    # Two epochs of two batches.
    for expected in [[False, False, True]] * 2 + [[True, True, True]]:
        gradients = torch.autograd.grad(sum(stages["later"].loss(make_batch(model)).values()), parameters)
        assert [bool(gradient.any()) for gradient in gradients] == expected
        stages["later"].after_step()


def test_adagauss_distils_from_new_to_old_features_and_adapts_from_old_to_new():
    model, stages = start_second_task("adagauss", {"method.weight": 10})
    nn.init.normal_(model.head.bottleneck.weight)
    batch = make_batch(model)
    old, new = model.teacher.head.bottleneck(batch.features), model.head.bottleneck(batch.features)
    expected = 10 * (model.projectors["distiller"](new) - old).square().sum() / old.numel()
    assert_close(stages["later"].loss(batch)["distillation"], expected)
    batch.__dict__["_extracted"] = batch._extracted._replace(features=model.embed_pairs(batch.images))
    assert_close(stages["adapter"].loss(batch)["mse"], (model.projectors["adapter"](old) - new).square().mean())


def test_adagauss_saves_no_images_head_distiller_or_adapter():
    state = train_with_checkpoints("adagauss")[1].finished[-1]
    stored = {key.removeprefix("teacher.") for key, value in state.items() if value.numel() and "backbone." not in key}
    assert stored == {"head.bottleneck.weight", "head.bottleneck.bias", "prototypes.means", "covariances", "step_count"}


def test_ldc_recovers_a_linear_drift_and_moves_the_old_means_by_it(monkeypatch):
    settings = {"method.projector_min_steps": 600, "method.projector_lr": 0.01}
    model, _ = start_second_task("ldc", settings)
    # Features of rank 8, in which the 24 images of the task span the old means.
    basis, drift = torch.randn(8, 128), torch.randn(128, 128) / 128**0.5
    old = torch.randn(24, 8) @ basis
    monkeypatch.setattr(model, "map_views", lambda function: torch.stack([old, old @ drift.T], dim=1))
    means = model.prototypes.means = torch.randn(2, 8) @ basis
    for stage in model.make_drift_stages():
        run_stage(model, stage)
    assert (model.prototypes.means - means @ drift.T).norm() < 0.02 * means.norm()


def test_drift_compensation_changes_neither_backbone_nor_the_new_means():
    assert list_keys_changed_by_stage("ldc", 1) == ["projector.weight"]
    assert list_keys_changed_by_stage("ldc", 2) == ["projector.weight", "prototypes.means"]
    assert list_keys_changed_by_stage("adc", 1) == ["prototypes.means"]
    for learner in ("ldc", "adc"):
        model = train_with_checkpoints(learner)[0]
        data = model.task.data
        assert_close(model.prototypes.means[-1], data[data.labels == 5].map(model.embed).mean(0))


def test_ldc_and_adc_train_the_same_network():
    states = [train_with_checkpoints(learner)[1].finished[-1] for learner in ("ldc", "adc")]
    for prefix in ("backbone.", "head."):
        assert state_dicts_equal(*(filter_state_dict(state, prefix) for state in states))


def test_ldc_drops_rotation_outputs_and_distils_only_real_old_classes():
    learner = "ldc/method.rotation=true"
    base_weight = train_with_checkpoints(learner)[1].finished[0]["head.new.weight"]
    model, stages = start_second_task(learner)
    assert base_weight.shape == (2, 4, 128)
    assert torch.equal(model.head.old.weight, base_weight[:, :1])
    assert stages["later"].expand is None
    nn.init.normal_(model.head.old.weight)
    batch = make_batch(model)
    term = model.loss(batch)["distillation"]
    targets = (batch.teacher.logits / 2).softmax(1)
    assert_close(term, -10 * (targets * (batch.logits[:, :2] / 2).log_softmax(1)).sum(1).mean())
    old_gradient, new_gradient = torch.autograd.grad(term, [model.head.old.weight, model.head.new.weight])
    assert old_gradient.any()
    assert not new_gradient.any()


@torch.no_grad()
def test_ldc_predicts_the_nearest_normalised_mean_whatever_the_head_holds():
    model = deepcopy(train_with_checkpoints("ldc")[0])
    for parameter in model.head.parameters():
        parameter.normal_()
    images = to_float(model.task.data.pixels())
    distances = torch.cdist(F.normalize(model.embed(images)), F.normalize(model.prototypes.means))
    assert torch.equal(model.scores(images).argmax(1), distances.argmin(1))


def test_adc_step_has_its_norm_over_the_batch_before_clipping_to_the_bounds():
    images, embed, target = torch.randn(5, 3, 4, 4), nn.Sequential(nn.Flatten(), nn.Linear(48, 6)), torch.randn(6)
    unclipped = adc.perturb_images(images, embed, target, 25, (-1e9, 1e9))
    gradient = torch.func.grad(lambda inputs: (embed(inputs) - target).square().sum(1).mean())(images)
    assert_close(images - unclipped, 25 * gradient / gradient.norm())
    assert torch.equal(adc.perturb_images(images, embed, target, 25, (-1, 2)), unclipped.clamp(-1, 2))


@pytest.mark.parametrize("scale", [0, 1])
def test_adc_moves_every_mean_by_a_shift_that_all_features_share(scale, monkeypatch):
    model, stages = start_second_task("adc")
    shift, means = scale * torch.randn(128), model.prototypes.means.clone()
    monkeypatch.setattr(model, "embed", lambda images: model.teacher.embed(images) + shift)
    run_stage(model, stages["drift"])
    assert_close(model.prototypes.means, means + shift)


@pytest.mark.parametrize("in_place", [False, True])
def test_adc_averages_the_kept_images_or_else_the_unperturbed_views(in_place, monkeypatch):
    model, stages = start_second_task("adc", {"method.augment": False, "method.in_place": in_place})
    images = to_float(model.task.data.pixels())
    # An image's old feature is its mean pixel, its new one is 100 times that, and every perturbation ends at 0.1.
    monkeypatch.setattr(model, "embed_with_teacher", lambda images: images.mean((1, 2, 3))[:, None])
    monkeypatch.setattr(model, "embed", lambda images: 100 * images.mean((1, 2, 3))[:, None])
    perturbed = (torch.full_like(images[:8], 0.1) - model.backbone.mean) / model.backbone.std
    monkeypatch.setattr(adc, "perturb_images", lambda *arguments: perturbed)
    model.prototypes.means = torch.tensor([[0.0], [1.0]])
    run_stage(model, stages["drift"])
    # Class 1 keeps the images only where it is compared with the moved mean of class 0.
    second_drift = 9.9 if in_place else 99 * images.mean((1, 2, 3)).topk(8).values.mean()
    assert_close(model.prototypes.means, torch.tensor([[9.9], [1 + second_drift]]))
    assert model._pending_metrics["fallback_count"] == (not in_place)


@pytest.mark.parametrize(
    ("method", "dataset", "expected"),
    [
        ("ldc", "cifar100", {"recipe.later.lr": 0.05, "recipe.augment.auto_augment": "cifar10"}),
        ("adc", "tinyimagenet", {"recipe.later.lr": 0.001, "recipe.augment.auto_augment": "off"}),
        ("adagauss", "cifar100", {"recipe.later.batch_size": 256, "recipe.augment.auto_augment": "trivial"}),
        ("efc++", "tinyimagenet", {"recipe.base.optimizer": "adam", "recipe.augment.crop_area": 1}),
        ("efc++", "imagenet100", {"recipe.base.optimizer": "sgd", "recipe.later.lr": 1e-5, "method.head_lr_scale": 10}),
    ],
)
def test_defaults_follow_the_paper_for_each_data_set(method, dataset, expected):
    settings = build_run_config(method, dataset).to_settings()
    assert {path: settings[path] for path in expected} == expected
