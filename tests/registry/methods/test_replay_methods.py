"""The replay methods and their add-ons, each loss against a slow and obvious twin."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import (
    MemoryWriter,
    filter_state_dict,
    load_digit_subset,
    make_tiny_config,
    run_training,
    state_dicts_equal,
    train_and_collect_states,
)
from torch.testing import assert_close

from cilx.data.memory import select_by_herding
from cilx.nn.losses import cosine_distillation, softmax_distillation
from cilx.nn.network import Batch
from cilx_registry.addons.clad import select_conflict_classes
from cilx_registry.addons.cwd import decorrelation_loss
from cilx_registry.methods.replay.bic import Correction, fit_correction
from cilx_registry.methods.replay.lucir import margin_ranking_loss
from cilx_registry.methods.replay.podnet import ProxyHead, compute_cluster_centres, nca_loss, pod_spatial_loss

seeds = st.integers(0, 2**31)


def compute_gradient(loss, tensor):
    return torch.autograd.grad(loss, tensor, retain_graph=True)[0]


def make_batch(model, labels, features=None):
    batch = Batch(model, torch.rand(len(labels), 3, 8, 8), torch.tensor(labels))
    if features is not None:
        batch._extracted = batch._extracted._replace(features=features)
    return batch


@given(seeds)
def test_herding_equals_the_direct_rule(seed):
    torch.manual_seed(seed)
    features = torch.randn(25, 6).double() + 1
    units, selected = F.normalize(features), []
    for k in range(1, 21):
        gaps = {
            i: (units.mean(0) - (units[selected].sum(0) + units[i]) / k).norm() for i in range(25) if i not in selected
        }
        selected.append(min(gaps, key=gaps.get))
    assert select_by_herding(features, 20).tolist() == selected
    assert select_by_herding(features * (torch.rand(25, 1) + 0.1), 5).tolist() == selected[:5]


@pytest.mark.parametrize("selection", ["herding", "random"])
def test_a_fixed_total_truncates_each_class_to_its_first_exemplars(selection):
    _, states = train_and_collect_states(
        "replay", {"memory.per_class": 0, "memory.total": 13, "memory.selection": selection}
    )
    assert [state["memory.labels"].bincount().tolist() for state in states] == [[6] * 2, [3] * 4, [2] * 6]
    assert torch.equal(states[2]["memory.rows"].view(6, 2)[:2], states[0]["memory.rows"].view(2, 6)[:, :2])


def test_with_a_memory_larger_than_the_classes_replay_sees_what_joint_training_does():
    trainer = run_training(make_tiny_config("replay", {"memory.per_class": 99}))
    kept = trainer.model.memory.images(trainer.model.task)
    assert torch.equal(kept.labels[kept.indices.argsort()], trainer._stream.train.labels)


def test_logit_distillation():
    teacher = torch.randn(6, 4)
    logits = torch.cat([teacher, torch.randn(6, 3)], dim=1).requires_grad_()
    probabilities = (teacher / 2).softmax(1)
    assert_close(softmax_distillation(logits, teacher), -(probabilities * probabilities.log()).sum(1).mean())
    assert_close(compute_gradient(softmax_distillation(logits, teacher), logits), torch.zeros(6, 7))
    other = torch.randn(6, 4)
    assert not compute_gradient(softmax_distillation(logits, other), logits)[:, 4:].any()
    assert_close(softmax_distillation(logits + 5, other), softmax_distillation(logits, other))


@pytest.mark.parametrize("learner", ["lwf/memory.per_class=0", "lucir", "lucir/memory.per_class=0"])
def test_old_class_weights_stay_bit_identical(learner):
    _, (base, first, _) = train_and_collect_states(learner)
    assert torch.equal(first["head.old.weight"], base["head.new.weight"])
    assert "head.scale" not in base or base["head.scale"] != first["head.scale"]


def test_icarl_predicts_by_exemplar_means_and_not_by_its_head():
    model, _ = train_and_collect_states("icarl", {"memory.per_class": 1})
    exemplars = model.memory.images(model.task)
    with torch.no_grad():
        model.head.old.weight.normal_()
        assert torch.equal(exemplars.map(model.scores).argmax(1), exemplars.labels)
    assert_close(model.prototypes.means.norm(dim=1), torch.ones(6))


def test_bic_holds_out_a_balanced_set_and_then_moves_only_its_newest_pair():
    writer = MemoryWriter()
    model = run_training(make_tiny_config("bic"), writer=writer).model
    assert model.held_out.labels.bincount().tolist() == [1] * 6
    assert model.memory.labels.bincount().tolist() == [2] * 6
    assert not torch.isin(model.held_out.rows, model.memory.rows).any()
    after = {
        c.metadata["cursor"]["stages"]: c.model for c in writer.checkpoints[::-1] if c.metadata["cursor"]["task"] == 2
    }
    assert [key for key in after[2] if not torch.equal(after[2][key], after[3][key])] == ["correction.pair"]
    assert torch.equal(model.correction.old[:, 2], writer.finished[1]["correction.pair"])
    assert model.correction.old[:, 0].tolist() == [1, 0]


@pytest.mark.parametrize("seed", range(3))
def test_bics_correction_is_the_minimum_of_a_grid_search(seed):
    torch.manual_seed(seed)
    correction, labels = Correction(), torch.arange(4).repeat(20)
    correction.start_task(2)
    logits = (2 * F.one_hot(labels) + torch.randn(80, 4) + torch.tensor([0, 0, 4, 4])).double()

    def compute_loss(pair):
        correction.pair.data = pair
        return F.cross_entropy(correction(logits), labels).item() + 0.05 * pair[1].item() ** 2

    grid = torch.cartesian_prod(torch.linspace(0, 2, 41), torch.linspace(-4, 1, 51))
    assert compute_loss(fit_correction(logits, labels, 2, 0.05, 200)) <= min(map(compute_loss, grid)) + 1e-4
    assert torch.equal(correction(logits)[:, :2], logits[:, :2])
    assert fit_correction(logits, labels, 2, 0.05, 0).tolist() == [1, 0]


@given(seeds, st.integers(1, 4))
def test_margin_ranking_equals_a_loop(seed, new):
    torch.manual_seed(seed)
    cosines, labels = torch.rand(8, 3 + new) * 2 - 1, torch.randint(3 + new, (8,))
    hinges = [
        max(0, 0.5 - row[label] + rival)
        for row, label in zip(cosines.tolist(), labels.tolist(), strict=True)
        if label < 3
        for rival in sorted(row[3:])[-2:]
    ]
    assert margin_ranking_loss(cosines, labels, 3, 0.5, 2) == pytest.approx(sum(hinges) / max(len(hinges), 1), abs=1e-6)
    assert margin_ranking_loss(cosines, torch.full((8,), 3), 3, 0.5, 2) == 0


def test_lucirs_weight_grows_with_old_over_new_and_its_margin_ignores_the_scale():
    model, _ = train_and_collect_states("lucir")
    batch = make_batch(model, [0, 1, 4, 5])
    terms = model.loss(batch)
    assert_close(
        terms["distillation"], 5 * math.sqrt(4 / 2) * cosine_distillation(batch.features, batch.teacher.features)
    )
    assert cosine_distillation(batch.features, 3 * batch.features).abs() < 1e-6
    model.head.scale.data *= 7
    assert model.loss(batch)["margin"] == terms["margin"] > 0
    assert batch.features.min() < 0


def test_pod_spatial():
    maps = [torch.randn(3, 4, 5, 5, requires_grad=True), torch.randn(3, 8, 2, 2)]
    others = [torch.randn_like(stage) for stage in maps]

    def pooled(image):
        vector = torch.cat([(image**2).sum(1).flatten(), (image**2).sum(2).flatten()])
        return vector / vector.norm()

    distances = [(pooled(a[i]) - pooled(b[i])).norm() for a, b in zip(maps, others, strict=True) for i in range(3)]
    assert_close(pod_spatial_loss(maps, others), sum(distances) / 6)
    assert_close(pod_spatial_loss([-3 * stage for stage in maps], others), pod_spatial_loss(maps, others))
    equal = pod_spatial_loss(maps, [stage.detach() for stage in maps])
    assert equal == 0
    assert compute_gradient(equal, maps[0]).isfinite().all()


def test_podnets_classifier_and_loss():
    logits, labels = torch.randn(6, 5), torch.randint(5, (6,))
    shifted = logits - logits.amax(1, keepdim=True)
    slow = [-a[y] + (1 + a.exp().sum() - a[y].exp()).log() for a, y in zip(shifted, labels, strict=True)]
    assert_close(nca_loss(logits, labels), sum(slow) / 6)
    assert_close(nca_loss(logits, logits.argmax(1)), F.cross_entropy(logits, logits.argmax(1)))
    head, features = ProxyHead(8, 10), torch.randn(4, 8)
    head.grow(3)
    head.new.weight.data = head.new.weight[:, :1].repeat(1, 10, 1)
    assert_close(head(features), 2 * F.cosine_similarity(features[:, None], head.weight[:, 0], dim=2) - 2)


def test_proxies_start_at_cluster_centres_even_of_tiny_classes():
    centres = torch.eye(3).double()
    found = compute_cluster_centres(centres.repeat(20, 1) + 0.01 * torch.randn(60, 3), 3)
    assert torch.cdist(centres, found).amin(1).max() < 0.02
    assert compute_cluster_centres(centres[:2].repeat(9, 1), 10).shape == (10, 3)


@given(seeds)
def test_decorrelation_equals_the_d_by_d_form(seed):
    torch.manual_seed(seed)
    features, labels = torch.randn(12, 7).double(), torch.randint(6, (12,))
    total = samples = 0
    for label in labels.unique():
        if len(units := F.normalize(features[labels == label])) > 1:
            z = (units - units.mean(0)) / (units.var(0) + 1e-8).sqrt()
            total += (z.T @ z)[~torch.eye(7, dtype=torch.bool)].square().mean()
            samples += len(units)
    assert_close(decorrelation_loss(features, labels), total / samples)


def test_decorrelation_of_tiny_classes():
    assert decorrelation_loss(torch.randn(4, 7), torch.arange(4)) == 0
    assert decorrelation_loss(torch.randn(2, 7), torch.zeros(2)) == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("learner", ["lucir+cwd/cwd.eta=0", "lucir+clad/clad.eta=0", "podnet+clad/clad.eta=0"])
def test_an_add_on_at_eta_zero_reproduces_its_host_exactly(learner):
    host = run_training(make_tiny_config(learner.split("+")[0])).model.state_dict()
    for name, equal in ((learner, True), (learner.split("/")[0], False)):
        state = run_training(make_tiny_config(name)).model.state_dict()
        assert state_dicts_equal(host, {key: state[key] for key in host}) == equal


def test_each_add_on_acts_in_its_own_tasks():
    losses = run_training(make_tiny_config("lucir+cwd+clad")).record.losses
    assert {key for key in losses if "cwd" in key or "clad" in key} == {
        "base/cwd",
        "later/clad_online",
        "later/clad_offline",
    }


def test_conflict_sets():
    similarity = torch.tensor([[1.0, 5, 5, 0, 5]])
    assert select_conflict_classes(similarity, 0.5, "most").nonzero()[:, 1].tolist() == [1, 2]
    assert select_conflict_classes(similarity, 0.01, "least").nonzero()[:, 1].tolist() == [3]
    assert select_conflict_classes(torch.rand(50, 100), 0.29, "random").sum(1).tolist() == [29] * 50


def test_clad_equals_the_papers_loops_with_unequal_exemplar_counts():
    trainer = run_training(
        make_tiny_config("lucir+clad", {"clad.proportion": 0.5}), load_digit_subset(classes=6, train=12)
    )
    model, task = trainer.model, trainer.model.task
    (clad,) = model.attached_addons
    kept = model.memory.images(task)[1:11]
    model.memory.rows, model.memory.labels = kept.indices, kept.labels
    with torch.no_grad():
        clad._predict_conflicts(model, task)
        stored, logits = kept.map(model.embed), task.data.map(model.scores)[:, :4]
    labels = [0, 1, 1, 2, 4, 4, 5]
    features = torch.randn(7, 128, requires_grad=True)
    slow = []
    for feature, label in zip(features[4:], labels[4:], strict=True):
        rivals = logits[task.data.labels == label].mean(0).topk(2).indices.tolist()
        for others, their_labels in ((features, labels), (stored, kept.labels.tolist())):
            terms = [
                1 + F.cosine_similarity(feature, x, dim=0)
                for x, y in zip(others, their_labels, strict=True)
                if y in rivals
            ]
            slow.append(sum(terms) / max(len(terms), 1))
    fast, slow = sum(clad.loss(make_batch(model, labels, features)).values()), 4 * sum(slow) / 3
    assert_close(fast, slow)
    assert_close(compute_gradient(fast, features), compute_gradient(slow, features))
    assert [term.item() for term in clad.loss(make_batch(model, [0, 1, 2])).values()] == [0, 0]


@pytest.mark.parametrize(
    "change", ["classes=least", "similarity=oracle", "online=false", "offline=false", "detach=true", "proportion=1"]
)
def test_every_clad_ablation_changes_the_training(change):
    baseline, changed = (
        run_training(make_tiny_config(name)).model.state_dict() for name in ("lucir+clad", f"lucir+clad/clad.{change}")
    )
    assert (
        not state_dicts_equal(filter_state_dict(baseline, "backbone."), filter_state_dict(changed, "backbone."))
        or "addons.clad.joint.head.new.bias" in changed
    )


def test_cwd_can_drop_the_gradient_of_pairs_and_of_nothing_else():
    features, labels = torch.randn(7, 16), torch.tensor([0, 0, 1, 1, 1, 1, 2])
    features[1] = features[0] + 1e-4 * torch.randn(16)
    losses = [decorrelation_loss(features.requires_grad_(), labels, keep) for keep in (True, False)]
    with_pair_gradient, without_pair_gradient = (compute_gradient(loss, features) for loss in losses)
    assert_close(*losses)
    assert_close(with_pair_gradient[2:], without_pair_gradient[2:])
    assert with_pair_gradient[:2].norm() > 10 * with_pair_gradient[2:].norm()
    assert not without_pair_gradient[:2].any()
