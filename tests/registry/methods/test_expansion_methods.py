"""WA, DER, FOSTER and MEMO: the properties that define each, and CLAD on them."""

from copy import deepcopy
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import (
    MemoryWriter,
    filter_state_dict,
    load_tiny_digits,
    make_config,
    make_tiny_config,
    make_trainer,
    state_dicts_equal,
)
from torch.testing import assert_close

from cilx.data.tasks import Task
from cilx.engine.factory import build_method
from cilx.engine.stages import Fit
from cilx.errors import UserError
from cilx.nn.heads import BiasFreeHead, LinearHead
from cilx.nn.losses import softmax_distillation
from cilx.nn.network import Batch
from cilx.testing import TINY_SETTINGS, find_differing_keys
from cilx_registry.methods.replay.expansion import compute_auxiliary_labels
from cilx_registry.methods.replay.foster import balanced_distillation, compute_class_weights, get_default_beta
from cilx_registry.methods.replay.wa import align_weights

HOSTS = ["wa", "der", "foster", "memo"]
seeds = st.integers(0, 2**31)


class TrainedRun:
    """A tiny run, with the stages of its last task and the state before and after each of them."""

    def __init__(self, learner):
        writer = MemoryWriter()
        settings = TINY_SETTINGS | {"memory.per_class": 3}
        settings |= {"method.balanced_epochs": 2} if learner.startswith("der") else {}
        trainer = make_trainer(make_config(learner, settings), load_tiny_digits(), writer)
        self.stages, self.before, self.after = {}, {}, {}
        iterate_stages = trainer._iterate_stages

        def record_stages():
            for stage in iterate_stages():
                self.stages[stage.name], self.before[stage.name] = stage, deepcopy(trainer.model.state_dict())
                yield stage
                self.after[stage.name] = deepcopy(trainer.model.state_dict())

        trainer._iterate_stages = record_stages
        self.record, self.model, self.states = trainer.run(), trainer.model.eval(), writer.finished

    def list_changed_modules(self, stage_name, depth=1):
        keys = find_differing_keys(self.before[stage_name], self.after[stage_name])
        return {".".join(key.split(".")[:depth]) for key in keys}


train_once = cache(TrainedRun)


def make_grown_trainer(learner, task_index, settings=None):
    trainer = make_trainer(make_tiny_config(learner, settings), load_tiny_digits())
    for index in range(task_index + 1):
        trainer._advance_to_task(index)
    trainer.model.eval()
    return trainer


def make_batch(model):
    return Batch(model.requires_grad_(True), torch.rand(6, 3, 8, 8), torch.arange(6))


def make_head(head_class):
    head = head_class(5)
    head.grow(4)
    head.grow(3)
    return head.requires_grad_(False)


def count_parameters(*modules):
    return sum(parameter.numel() for module in modules for parameter in module.parameters())


def test_widening_a_head_keeps_its_outputs_and_reset_keeps_only_the_given_block():
    head, features = make_head(LinearHead), torch.randn(2, 8)
    head.old.bias.fill_(1)
    head.new.bias.fill_(1)
    expected = head(features[:, :5])
    head.widen(3)
    assert_close(head(features), expected)
    weight = head.weight.clone()
    head.reset(kept_class_count=4, kept_dim=5)
    is_kept = (torch.arange(7) < 4)[:, None] & (torch.arange(8) < 5)
    assert torch.equal((head.weight == weight)[:, 0], is_kept)
    assert head.bias.flatten().tolist() == [1] * 4 + [0] * 3


@given(seeds)
def test_alignment_equalises_mean_norms_is_idempotent_and_keeps_old_rows_and_new_ranks(seed):
    torch.manual_seed(seed)
    head, features = make_head(BiasFreeHead), torch.randn(8, 5)
    head.new.weight.mul_(3)
    head.new.bias.normal_()
    old_weight, ranks = head.old.weight.clone(), head(features)[:, 4:].argsort()
    align_weights(head)
    aligned = head.weight.clone()
    assert_close(sum(row.norm() for row in aligned[4:]) / 3, sum(row.norm() for row in aligned[:4]) / 4)
    assert torch.equal(aligned[:4], old_weight)
    assert torch.equal(head(features)[:, 4:].argsort(), ranks)
    align_weights(head)
    assert_close(head.weight, aligned)


@pytest.mark.parametrize("method", ["wa", "memo"])
def test_a_later_task_ends_with_an_aligned_head(method):
    head = train_once(method).model.head
    assert_close(head.new.weight.norm(dim=2).mean(), head.old.weight.norm(dim=2).mean())


def test_wa_mixes_its_losses_by_the_old_class_share_and_distils_the_aligned_model():
    run = train_once("wa")
    assert state_dicts_equal(*map(filter_state_dict, run.states[1:], ("head.", "teacher.head.")))
    batch = make_batch(run.model)
    terms = run.model.loss(batch)
    assert_close(terms["ce"], F.cross_entropy(batch.logits, batch.labels) / 3)
    assert_close(terms["distillation"], softmax_distillation(batch.logits, batch.teacher.logits, 2) * 2 / 3)


def test_wa_with_clipping_has_no_negative_head_weight_after_any_step():
    trainer, minima = make_grown_trainer("wa/method.clip=true", 1), []
    trainer._callback.on_step_end = lambda epochs: minima.append(trainer.model.head.weight.min().item())
    trainer._run_stages()
    assert len(minima) > 1
    assert min(minima) == 0
    assert train_once("wa").model.head.weight.min() < 0


@pytest.mark.parametrize("learner", ["der", "memo", "foster", "foster/method.predictor=boosted"])
def test_expansion_keeps_the_old_classes_scores(learner):
    trainer, images = make_grown_trainer(learner, 0), torch.rand(4, 3, 8, 8)
    # A task starts from FOSTER's student, so the boosted predictor keeps its scores in task 1 only.
    for index in (1,) if "boosted" in learner else (1, 2):
        expected = trainer.model.scores(images)
        trainer._advance_to_task(index)
        assert_close(trainer.model.eval().scores(images)[:, : 2 * index], expected)


@pytest.mark.parametrize("method", ["der", "memo"])
def test_a_new_branch_starts_equal_to_the_previous_one(method):
    first, second = make_grown_trainer(method, 1).model.embed(torch.rand(4, 3, 8, 8)).chunk(2, dim=1)
    assert torch.equal(first, second)


@pytest.mark.parametrize(("method", "suffix", "source"), [("der", "", ""), ("memo", "stage.", "net.layer4.")])
def test_old_branches_stay_bit_identical_with_their_batch_norm_statistics(method, suffix, source):
    states = train_once(method).states
    for index in (0, 1):
        branch = filter_state_dict(states[2], f"old_branches.{index}.{suffix}")
        assert state_dicts_equal(branch, filter_state_dict(states[index], f"backbone.{source}"))
        assert not state_dicts_equal(branch, filter_state_dict(states[2], f"backbone.{source}"))


@pytest.mark.parametrize("method", ["der", "memo"])
def test_the_main_loss_scores_all_branches_and_the_auxiliary_loss_leaves_the_main_head_out(method):
    model = train_once(method).model
    batch = make_batch(model)
    terms = model.loss(batch)
    assert compute_auxiliary_labels(batch.labels, 4).tolist() == [0, 0, 0, 0, 1, 2]
    assert model.auxiliary_head(batch.features).shape == (6, 3)
    assert_close(terms["ce"], F.cross_entropy(model.scores(batch.images), batch.labels))
    weights = [model.head.old.weight, model.head.new.weight, model.auxiliary_head.new.weight]
    gradients = torch.autograd.grad(terms["auxiliary"], weights, allow_unused=True)
    assert [gradient is None for gradient in gradients] == [True, True, False]


def test_der_retrains_only_its_main_head_on_equal_class_counts():
    run = train_once("der")
    subset = run.stages["balanced"].data
    assert subset.labels.bincount().tolist() == [3] * 6
    assert len(subset.indices.unique()) == 18
    assert run.list_changed_modules("balanced") == run.list_changed_modules("reset_balanced") == {"head"}
    assert run.list_changed_modules("reset_heads") == {"head", "auxiliary_head"}
    batch = make_batch(run.model)
    expected = F.cross_entropy(run.model.scores(batch.images) / 5, batch.labels)
    assert_close(run.stages["balanced"].loss(batch)["ce"], expected)


def test_default_schedules_of_der_and_foster_are_the_authors():
    schedules = {}
    for method in ("der", "foster"):
        config = make_config(method, {"protocol.base": 2, "protocol.steps": 2}, recipe=None)
        stages = make_trainer(config, load_tiny_digits()).list_stages(1)
        schedules |= {f"{method}/{stage.name}": stage.schedule for stage in stages if isinstance(stage, Fit)}
    assert [schedules[name].epochs for name in ("der/warmup", "der/later")] == [10, 160]
    rates = [schedules["der/warmup"].compute_learning_rate(step / 20) for step in range(20)]
    assert rates == pytest.approx([0.01 * (step // 2 + 1) for step in range(20)])
    assert [(schedules[name].epochs, schedules[name].weight_decay) for name in schedules if "foster" in name] == [
        (170, 5e-4),
        (130, 0),
    ]


@pytest.mark.parametrize("zero_init", [False, True])
def test_der_starts_each_residual_block_as_the_identity(zero_init):
    state = build_method(make_config("der", {"method.zero_init": zero_init})).state_dict()
    assert [bool(scale.any()) for key, scale in state.items() if key.endswith("bn2.weight")] == [not zero_init] * 8


def test_memo_on_resnet32_starts_as_that_network_and_adds_one_stage_per_task():
    for index in range(3):
        model = make_grown_trainer("memo", index, {"backbone.name": "resnet32"}).model
        assert count_parameters(model.backbone, model.old_branches) == 112_016 + 351_488 * (index + 1)
        images = torch.rand(2, 3, 8, 8)
        assert torch.equal(model.embed(images), model.backbone(images).features.repeat(1, index + 1))


def test_memo_sends_gradient_through_its_frozen_branches_into_the_trunk():
    model = make_grown_trainer("memo", 2).model
    batch = make_batch(model)
    model.old_branches.requires_grad_(False)
    with torch.no_grad():
        model.head.reset()
        for part in (model.head.old, model.head.new):
            part.weight[..., -model.backbone.feature_dim :] = 0
    model.loss(batch)["ce"].backward()
    assert model.backbone.net.conv1.weight.grad.any()
    assert not any(parameter.grad.any() for parameter in model.backbone.net.layer4.parameters())


@pytest.mark.parametrize(
    ("settings", "is_frozen"),
    [({}, False), ({"protocol.base": 4, "protocol.steps": 1}, True), ({"method.train_trunk": False}, True)],
)
def test_memo_keeps_old_features_exactly_when_its_trunk_is_frozen(settings, is_frozen):
    trainer, images = make_grown_trainer("memo", 1, settings), torch.rand(4, 3, 8, 8)
    old_before, new_before = trainer.model.embed(images).chunk(2, dim=1)
    trainer._run_stages()
    old_after, new_after = trainer.model.eval().embed(images).chunk(2, dim=1)
    assert torch.equal(old_before, old_after) == is_frozen
    assert not torch.equal(new_before, new_after)


def test_memo_refuses_a_backbone_without_stages():
    with pytest.raises(UserError, match=r"splits a ResNet.*Use resnet32"):
        build_method(make_config("memo", {"backbone.name": "test_efficientnet"}))


@given(st.lists(st.integers(1, 100), min_size=2, max_size=8, unique=True), st.floats(0.9, 0.99))
def test_foster_class_weights_are_inverse_effective_numbers_with_mean_one(counts, beta):
    inverses = torch.tensor([1 / sum(beta**index for index in range(count)) for count in sorted(counts)])
    weights = compute_class_weights(torch.tensor(sorted(counts)), beta)
    assert_close(weights, inverses / inverses.mean())
    assert (weights.diff() < 0).all()
    assert_close(compute_class_weights(torch.full((4,), counts[0]), beta), torch.ones(4))


@given(seeds)
def test_foster_compression_equals_distillation_to_reweighted_probabilities(seed):
    torch.manual_seed(seed)
    logits, teacher_logits, weights = torch.randn(4, 6), 3 * torch.randn(4, 6), torch.rand(6) + 0.1
    targets = weights * (teacher_logits / 2).softmax(1)
    expected = -(targets / targets.sum(1, keepdim=True) * (logits / 2).log_softmax(1)).sum() / 4
    assert_close(balanced_distillation(logits, teacher_logits, weights, 2), expected)
    assert_close(
        balanced_distillation(logits, teacher_logits, torch.ones(6), 2), softmax_distillation(logits, teacher_logits, 2)
    )


@pytest.mark.parametrize(
    ("base_size", "size", "expected"),
    [
        (10, 10, [0.98, 0.975, 0.97, 0.965, 0.96, 0.955, 0.95, 0.945, 0.94]),
        (20, 20, [0.97, 0.96, 0.95, 0.94]),
        (5, 5, [0.96] * 19),
        (50, 10, [0.94] * 5),
        (50, 5, [0.94] * 10),
        (50, 2, [0.95] * 25),
    ],
)
def test_foster_default_beta_follows_the_authors_configurations(base_size, size, expected):
    tasks = [Task(index + 1, base_size + index * size, size, 100, None) for index in range(len(expected))]
    assert [get_default_beta(base_size, task) for task in tasks] == pytest.approx(expected)


def test_foster_boosts_beside_a_frozen_network_and_compresses_into_a_copy_of_it():
    run = train_once("foster")
    assert {name.split(".")[0] for name in run.list_changed_modules("compression")} == {"backbone", "head"}
    for prefix in ("backbone.", "head."):
        frozen = filter_state_dict(run.states[2], f"teacher.{prefix}")
        assert state_dicts_equal(frozen, filter_state_dict(run.states[1], prefix))
    student, previous = run.before["compression"], run.states[1]
    assert state_dicts_equal(filter_state_dict(student, "backbone."), filter_state_dict(previous, "backbone."))
    old_rows = torch.cat([previous["head.old.weight"], previous["head.new.weight"]])
    assert torch.equal(student["head.old.weight"], old_rows)
    assert torch.equal(run.before["later"]["teacher.boosted_head.old.weight"][..., :128], old_rows)
    boosted = filter_state_dict(run.after["later"], "backbone.")
    assert state_dicts_equal(filter_state_dict(student, "teacher.booster."), boosted)
    assert run.record.costs["parameter_count"] == count_parameters(run.model.backbone, run.model.head)


def test_foster_divides_only_the_boosting_logits_by_the_weights_of_its_image_counts():
    run = train_once("foster")
    model, counts = deepcopy(run.model), torch.tensor([3, 3, 3, 3, 12, 12])
    model.backbone.load_state_dict(model.teacher.booster.state_dict())
    batch = make_batch(model)
    logits, terms = model.teacher.scores(batch.images), model.loss(batch)
    assert_close(terms["ce"], F.cross_entropy(logits / compute_class_weights(counts, 0.96), batch.labels))
    assert_close(terms["distillation"], softmax_distillation(logits, batch.teacher.logits))
    expected = model.spec.compression_weight * balanced_distillation(
        batch.logits, logits, compute_class_weights(counts, 0.97), 2
    )
    assert_close(run.stages["compression"].loss(batch)["distillation"], expected)


def test_foster_predictor_changes_the_scored_network_and_not_the_training():
    student, boosted = train_once("foster"), train_once("foster/method.predictor=boosted")
    images = torch.rand(4, 3, 8, 8)
    assert state_dicts_equal(student.states[-1], boosted.states[-1])
    assert torch.equal(boosted.model.scores(images), student.model.teacher.scores(images))
    assert not torch.equal(boosted.model.scores(images), student.model.scores(images))


@pytest.mark.parametrize("method", HOSTS)
def test_clad_changes_the_trained_backbone_and_with_eta_zero_reproduces_its_host(method):
    host, silent, active = (train_once(name) for name in (method, f"{method}+clad/clad.eta=0", f"{method}+clad"))
    assert {key.split(".")[0] for key in find_differing_keys(host.states[-1], silent.states[-1])} == {"addons"}
    assert min(active.record.losses["later/clad_offline"]) > 0
    assert not state_dicts_equal(*(filter_state_dict(run.states[-1], "backbone.") for run in (host, active)))
