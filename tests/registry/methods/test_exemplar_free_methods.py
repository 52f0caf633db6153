"""The exemplar-free methods that train their backbone, each loss against a slow and obvious twin."""

import math
from copy import deepcopy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import (
    MemoryWriter,
    filter_state_dict,
    load_digit_subset,
    make_config,
    make_tiny_config,
    run_training,
    state_dicts_equal,
    train_and_collect_states,
    write_images,
)
from torch.distributions import Categorical, Normal, kl_divergence
from torch.testing import assert_close
from torchvision.transforms.v2.functional import gaussian_blur

from cilx.errors import UserError
from cilx.nn.losses import frobenius_distillation, local_cross_entropy, sigmoid_loss
from cilx.nn.network import Batch
from cilx.runner.plan import plan_run
from cilx_registry.methods.exemplar_free.abd import batch_norm_divergence, build_blur_matrix
from cilx_registry.methods.exemplar_free.ewc import elastic_penalty, flatten_tensors
from cilx_registry.methods.exemplar_free.il2a import add_mixed_images, compute_semantic_term, get_pair_index
from cilx_registry.methods.exemplar_free.muc import compute_discrepancy, make_mosaics
from cilx_registry.methods.exemplar_free.rad import feature_kl
from cilx_registry.methods.exemplar_free.sdc import estimate_drift, make_class_batches, triplet_loss
from cilx_registry.methods.exemplar_free.ssre import ExpandedConvolution, expand_blocks


def compute_gradient(loss, tensor):
    return torch.autograd.grad(loss, tensor, retain_graph=True, materialize_grads=True)[0]


def find_modules_changed_by_stage(learner, stage):
    """The top-level parts of the model that the last task's stage at position `stage` changes."""
    writer = MemoryWriter()
    run_training(make_tiny_config(learner), writer=writer)
    last = [c for c in writer.checkpoints if c.metadata["cursor"]["task"] == 2]
    inside, after = (
        next(c.model for c in last if c.metadata["cursor"]["stages"] == done) for done in (stage, stage + 1)
    )
    return {key.split(".")[0] for key in inside if not torch.equal(inside[key], after[key])}


def test_local_cross_entropy_leaves_old_logits_without_gradient():
    logits = torch.randn(4, 6, requires_grad=True)
    grad = compute_gradient(local_cross_entropy(logits, torch.tensor([4, 5, 4, 5]), 4), logits)
    assert not grad[:, :4].any()
    assert grad[:, 4:].all()


def test_rads_kl_runs_from_student_to_teacher():
    student, teacher = torch.randn(5, 9, requires_grad=True), torch.randn(5, 9)
    assert_close(
        feature_kl(student, teacher), kl_divergence(Categorical(logits=student), Categorical(logits=teacher)).mean()
    )
    equal = feature_kl(student, student.detach())
    assert equal == 0
    assert_close(compute_gradient(equal, student), torch.zeros(5, 9))


def test_rad_teacher_is_the_base_model_and_batch_norm_is_frozen():
    _, (base, _, last) = train_and_collect_states("rad")
    assert state_dicts_equal(filter_state_dict(last, "teacher.backbone."), filter_state_dict(base, "backbone."))
    assert all(torch.equal(last[key], base[key]) for key in base if "running_" in key)


def test_rad_without_later_epochs_is_feat_star_on_its_base():
    rad, control = (
        run_training(make_tiny_config(name)) for name in ("rad/recipe.later.epochs=0", "feat-star/method.rotation=true")
    )
    assert rad.record.correct == control.record.correct
    assert torch.equal(rad.model.prototypes.means, control.model.prototypes.means)


def test_rads_weights_and_switches():
    model, _ = train_and_collect_states("rad")
    batch = Batch(model, torch.rand(4, 3, 8, 8), torch.tensor([16, 17, 22, 23]))
    baseline = model.loss(batch)
    model.spec = model.spec.model_copy(update={"alpha": 2, "beta": 3})
    assert_close(model.loss(batch), {"ce": 2 * baseline["ce"], "distillation": 3 * baseline["distillation"]})
    plain = run_training(make_tiny_config("rad/method.rotation=false/method.distillation=false"))
    assert (plain.model.teacher, plain.model.head.outputs_per_class, list(plain.record.losses)) == (
        None,
        1,
        ["base/ce", "later/ce"],
    )


def test_ewcs_penalty():
    weights, anchor, fisher = torch.randn(9, requires_grad=True), torch.randn(9), torch.rand(9)
    assert_close(compute_gradient(elastic_penalty(weights, anchor, fisher), weights), fisher * (weights - anchor))
    model, _ = train_and_collect_states("ewc")
    assert elastic_penalty(flatten_tensors(list(model.backbone.parameters())), model.anchor, model.fisher) == 0
    assert 0 < model.fisher.max() <= 1.001e-4


def test_ewc_without_its_penalty_is_local_finetuning():
    shared = {"recipe.later.lr": 0.01, "recipe.later.weight_decay": 0}
    names = ("finetune/method.ce_over=new", "ewc/method.weight=0", "ewc")
    finetune, free, held = (run_training(make_tiny_config(name, shared)).model.backbone.state_dict() for name in names)
    assert state_dicts_equal(finetune, free)
    assert not state_dicts_equal(finetune, held)


def test_sigmoid_loss():
    logits, labels = torch.randn(4, 5, requires_grad=True), torch.tensor([3, 4, 4, 3])
    targets = torch.cat([logits[:, :3].sigmoid(), F.one_hot(labels - 3)], dim=1)
    grad = compute_gradient(sigmoid_loss(logits, labels, logits.detach()[:, :3]), logits)
    assert_close(grad, (logits.sigmoid() - targets) / 20)
    assert_close(grad[:, :3], torch.zeros(4, 3))
    assert sigmoid_loss(100 * logits.sign(), labels, -100 * logits.sign()[:, :3]).isfinite()


def test_mucs_side_heads_train_alone_and_do_not_predict():
    assert find_modules_changed_by_stage("muc", 1) == {"sides"}
    model, _ = train_and_collect_states("muc")
    images = torch.rand(3, 3, 8, 8)
    before = model.scores(images)
    model.sides.linear.weight.data.normal_()
    assert torch.equal(model.scores(images), before)


def test_mucs_discrepancy_and_mosaics():
    logits = torch.randn(3, 6, 4)
    a, b, c = logits.softmax(2)
    assert_close(compute_discrepancy(logits), (a - b).abs().mean() + (a - c).abs().mean() + (b - c).abs().mean())
    assert compute_discrepancy(logits[:1].repeat(3, 1, 1)) == 0
    flat_images = torch.arange(32.0).view(32, 1, 1, 1).expand(32, 3, 8, 8)
    assert min(len(mosaic.unique()) for mosaic in make_mosaics(flat_images)) > 4


def test_mucs_own_unlabelled_images_are_used_and_enter_the_identity(tmp_path):
    results = []
    for shade in (0, 200):
        write_images(tmp_path, np.full((2, 20, 30, 3), shade, np.uint8))
        trainer = run_training(make_tiny_config("muc", {"method.unlabelled": str(tmp_path)}))
        results.append((trainer.model.hash_external_inputs(), trainer.record.losses["sides/discrepancy"]))
    assert all(first != second for first, second in zip(*results, strict=True))


def test_muc_refuses_unlabelled_images_that_are_the_runs_own(tmp_path):
    test = load_digit_subset().test
    write_images(tmp_path, [*test.pixels[test.order[:2]], np.full((8, 8, 3), 9, np.uint8)])
    with pytest.raises(UserError, match=r"2 images of method\.unlabelled"):
        plan_run(make_config("muc", {"method.unlabelled": str(tmp_path)}))


def test_triplet_loss_equals_a_loop():
    units, labels = F.normalize(torch.randn(6, 4)), [0, 0, 0, 1, 1, 2]
    hinges = [
        ((units[a] - units[p]).norm() - (units[a] - units[n]).norm() + 0.1).clamp(min=0)
        for a in range(6)
        for p in range(6)
        for n in range(6)
        if a != p and labels[a] == labels[p] != labels[n]
    ]
    assert_close(triplet_loss(units, torch.tensor(labels), 0.1), sum(hinges) / len(hinges))


def test_sdcs_batches_hold_whole_groups_of_at_least_two_classes():
    labels = torch.tensor([0] * 20 + [1] * 3 + [2] * 9 + [3] * 9 + [4] * 9)
    counts = [labels[batch].unique(return_counts=True)[1].tolist() for batch in make_class_batches(labels, 16, 8)]
    assert counts == [[8, 8], [8, 8, 8]]


def test_sdcs_drift():
    means, before, shift = torch.randn(3, 4), F.normalize(torch.randn(20, 4)), torch.randn(4)
    assert not estimate_drift(means, before, before, 0.2).any()
    assert_close(estimate_drift(means, before, before + shift, 0.2), shift.expand(3, 4))
    after = torch.randn(20, 4)
    assert_close(estimate_drift(means, before, after, 1e4), (after - before).mean(0).expand(3, 4))
    assert_close(estimate_drift(means, before, after, 1e-4), (after - before)[torch.cdist(means, before).argmin(1)])
    _, (_, first, second) = train_and_collect_states("sdc", {"recipe.later.lr": 1e-3})
    assert not torch.equal(second["prototypes.means"][:4], first["prototypes.means"])


def test_abd_generator_stage_and_head_term_do_not_update_the_backbone():
    assert find_modules_changed_by_stage("abd", 0) == {"generator"}
    model, _ = train_and_collect_states("abd")
    model.backbone.requires_grad_(True)
    terms = model.loss(Batch(model, *model._add_synthetic_images(torch.rand(4, 3, 8, 8), torch.tensor([4, 5, 4, 5]))))
    stem = model.backbone.net.conv1.weight
    assert not compute_gradient(terms["head_ce"], stem).any()
    assert compute_gradient(terms["ce"], stem).any()
    assert not any(module._forward_pre_hooks for module in model.modules())
    model.backbone = deepcopy(model.teacher.backbone)
    assert model.loss(Batch(model, torch.rand(4, 3, 8, 8), torch.tensor([4, 5])))["distillation"] == 0


def test_abds_image_priors():
    maps = torch.randn(6, 3, 9, 9)
    variance, mean = torch.var_mean(maps, (0, 2, 3), correction=0)
    assert batch_norm_divergence(maps, mean, variance) == pytest.approx(0, abs=1e-6)
    expected = kl_divergence(Normal(mean + 1, (2 * variance).sqrt()), Normal(mean, variance.sqrt())).mean()
    assert_close(batch_norm_divergence(maps, mean + 1, 2 * variance), expected)
    assert_close(build_blur_matrix(9) @ maps @ build_blur_matrix(9).T, gaussian_blur(maps, [5, 5], [math.sqrt(2)] * 2))


def test_il2as_pair_labels_are_symmetric_and_fill_their_range():
    a, b = torch.combinations(torch.arange(7)).T
    assert sorted(get_pair_index(a, b).tolist()) == list(range(21))
    assert torch.equal(get_pair_index(a, b), get_pair_index(b, a))
    labels = torch.tensor([5, 6, 7] * 100)
    images, mixed = add_mixed_images(F.one_hot(labels - 5).float()[:, :, None, None], labels, 5, 0.1)
    for shares, label in zip(images[300:].flatten(1), mixed[300:].tolist(), strict=True):
        present = shares.nonzero().flatten()
        assert label == (-1 if len(present) == 1 else -2 - get_pair_index(*present))
        assert label == -1 or 0.399 < shares.max() < 0.601


def test_il2as_semantic_term_and_covariances():
    weights, roots, labels = torch.randn(5, 4, requires_grad=True), torch.randn(3, 4, 4), torch.tensor([2, 0])
    covariances = roots @ roots.mT
    term = compute_semantic_term(weights, covariances, labels)
    for row, y in zip(term, labels, strict=True):
        assert_close(row, torch.stack([(w - weights[y]) @ covariances[y] @ (w - weights[y]) for w in weights]))
        assert row[y] == 0
    assert compute_gradient(term.sum(), weights).any()
    model, states = train_and_collect_states("il2a")
    assert torch.equal(model.covariances[:4], states[1]["covariances"])
    data = model.task.data
    assert_close(model.covariances[5], data[data.labels == 5].map(model.embed).detach().T.cov())


def test_pass_distils_the_whole_batchs_norm_and_its_prototypes_reach_only_the_head():
    features, teacher = torch.randn(4, 6, requires_grad=True), torch.randn(4, 6)
    doubled = frobenius_distillation(features.repeat(2, 1), teacher.repeat(2, 1))
    assert_close(doubled, math.sqrt(2) * frobenius_distillation(features, teacher))
    assert not compute_gradient(frobenius_distillation(features, features.detach()), features).any()
    model, (base, _, last) = train_and_collect_states("pass")
    assert base["radius"] == last["radius"] > 0
    model.requires_grad_(True).prototypes.means = model.prototypes.means[:4]
    loss = model.prototype_loss()
    assert not compute_gradient(loss, model.backbone.net.conv1.weight).any()
    pulls = compute_gradient(loss, model.head.old.bias)
    assert (pulls[:, 1:] > 0).all(), "prototypes are labelled as upright"
    assert pulls[:, 0].sum() < 0


def test_ssre_folding_and_merging_preserve_the_outputs():
    backbone = run_training(make_tiny_config("feat-star")).model.backbone
    images = torch.rand(4, 3, 8, 8)
    before = backbone(images).features
    expand_blocks(backbone)
    expanded = [module for module in backbone.modules() if isinstance(module, ExpandedConvolution)]
    assert len(expanded) == 16
    assert_close(backbone(images).features, before, rtol=1e-4, atol=1e-5)
    for module in expanded:
        module.side.weight.data.normal_(std=0.02)
    branched = backbone(images).features
    assert not torch.allclose(branched, before, atol=1e-2)
    for module in expanded:
        module.merge()
    assert_close(backbone.eval()(images).features, branched, rtol=1e-4, atol=1e-5)


def test_ssre_changes_only_centre_taps_and_does_not_grow():
    _, (_, first, second) = train_and_collect_states("ssre")
    first, second = filter_state_dict(first, "backbone."), filter_state_dict(second, "backbone.")
    assert first.keys() == second.keys()
    moved = {key: first[key] != second[key] for key in first if not torch.equal(first[key], second[key])}
    assert len(moved) == 16
    assert all(mask.sum() == mask[:, :, 1, 1].sum() for mask in moved.values())
