"""The methods that fit a classifier to a frozen backbone."""

from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.svm import LinearSVC
from support import load_digit_subset, make_config, make_tiny_config, run_training, train_and_collect_states
from torch.distributions import MultivariateNormal
from torch.testing import assert_close

from cilx.data.images import Images
from cilx.data.packing import PackedDataset, open_packed
from cilx.engine.factory import build_method
from cilx.nn.prototypes import compute_class_means, compute_covariance
from cilx.nn.svm import fit_svm
from cilx.results.metrics import compute_accuracy_matrix
from cilx_registry.methods.frozen.fecam import compute_shrunk_correlation
from cilx_registry.methods.frozen.fetril import translate_features
from cilx_registry.methods.frozen.low_rank_gaussians import BaseTaskGaussians, PooledGaussians
from cilx_registry.methods.frozen.random_features import add_to_gram


@pytest.mark.parametrize("method", ["feat-star", "fecam", "acil", "strata"])
def test_final_predictions_do_not_depend_on_the_later_split(method):
    records = [
        run_training(make_tiny_config(method, {"protocol.steps": steps}), load_digit_subset(train=24)).record
        for steps in (1, 4, 8)
    ]
    assert records[0].confusion == records[1].confusion == records[2].confusion


def test_feat_stars_accuracy_on_a_class_never_rises():
    correct = run_training(
        make_tiny_config("feat-star", {"protocol.steps": 8}), load_digit_subset(train=24)
    ).record.correct
    assert all(b <= a for before, after in pairwise(correct) for a, b in zip(before, after, strict=False))
    assert correct[-1][:2] != correct[0]


def test_frozen_methods_share_one_base_and_embed_each_image_once(monkeypatch, empty_cache):
    mapped, passed = Images.map, []
    monkeypatch.setattr(Images, "map", lambda images, embed: passed.append(len(images)) or mapped(images, embed))
    empty_cache()
    methods = ("feat-star", "fetril", "deesil")
    assert [run_training(make_tiny_config(method)).record.reused_base for method in methods] == [False, True, True]
    assert sum(passed) == 6 * (12 + 6)
    assert len({make_config(method, recipe=None).recipe for method in methods}) == 1


# With 4 images a class, every Newton system has fewer rows than columns.
@pytest.mark.parametrize(("c", "image_count"), [(0.01, 1000), (1, 1000), (100, 1000), (1, 4), (1e4, 4)])
def test_the_svm_finds_scikit_learns_weights(c, image_count):
    split = load_digit_subset(train=image_count).train
    features = F.normalize(torch.from_numpy(split.pixels[split.order, :, :, 0]).flatten(1).double())
    theirs = LinearSVC(C=c, tol=1e-10, dual=False, max_iter=100_000).fit(features, split.labels)
    ours = fit_svm(features, torch.from_numpy(split.labels), torch.arange(10), c)
    assert_close(ours[:, :-1], torch.from_numpy(theirs.coef_), atol=1e-3, rtol=1e-3)
    assert_close(ours[:, -1], torch.from_numpy(theirs.intercept_), atol=1e-3, rtol=1e-3)
    from_elsewhere = fit_svm(features, torch.from_numpy(split.labels), torch.arange(10), c, start=torch.randn(7, 65))
    assert_close(from_elsewhere, ours, atol=1e-3, rtol=1e-3)


def test_deesil_never_refits_and_ignores_a_features_length():
    model, (_, first, second) = train_and_collect_states("deesil")
    assert torch.equal(second["svm.weights"][:4], first["svm.weights"])
    features = torch.rand(5, 128)
    assert_close(model.classify(7 * features), model.classify(features))


def test_fetrils_pseudo_features_have_the_old_mean_and_the_nearest_new_spread():
    labels = torch.tensor([2] * 7 + [3] * 9)
    features = torch.randn(16, 4) + 10 * labels[:, None]
    means = torch.cat([torch.tensor([[33.0], [18.0]]).expand(2, 4), compute_class_means(features, labels)])
    pseudo, pseudo_labels = translate_features(features, labels, means, 2, "euclidean")
    assert_close(compute_class_means(pseudo, pseudo_labels), means[:2])
    for old, donor in ((0, 3), (1, 2)):
        assert_close(pseudo[pseudo_labels == old].T.cov(), features[labels == donor].T.cov())


def test_fetril_takes_one_class_a_step():
    assert run_training(make_tiny_config("fetril", {"protocol.steps": 4})).model.svm.weights.shape == (6, 129)


def test_fecams_correlation_is_invertible_with_few_images():
    matrix = compute_covariance(torch.rand(5, 20).double())
    correlation = compute_shrunk_correlation(matrix, 1, 1, 2)
    assert_close(correlation, correlation.T)
    assert_close(correlation.diag(), torch.ones(20).double())
    assert torch.linalg.eigvalsh(correlation).min() > 0.1
    assert_close(correlation, compute_shrunk_correlation(matrix, 3, 3, 1))


@pytest.mark.parametrize("column_count", [3, 1024, 2100])
def test_the_blockwise_gram_update_equals_the_full_product(column_count):
    rows = torch.randn(7, column_count, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    gram = rows[:3].T @ rows[:3]
    add_to_gram(gram, rows[3:])
    assert_close(gram, rows.T @ rows)


def test_acil_equals_ridge_regression_on_all_tasks_at_once():
    trainer = run_training(make_tiny_config("acil"))
    model, data = trainer.model, trainer._stream.train
    hidden = F.relu(data.map(model.embed).detach() @ model.projection).double()
    targets = F.one_hot(data.labels).double()
    expected = torch.linalg.solve(hidden.T @ hidden + 0.1 * torch.eye(256), hidden.T @ targets)
    assert_close(model.weights.double(), expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(("classifier", "shared_class_count"), [(BaseTaskGaussians, 2), (PooledGaussians, 4)])
def test_stratas_gaussians_equal_dense_ones_when_the_rank_suffices(classifier, shared_class_count):
    labels = torch.arange(4).repeat_interleave(40)
    features = (torch.randn(4, 40, 5) @ torch.randn(4, 5, 5) + torch.randn(4, 1, 5)).flatten(0, 1)
    gaussians = classifier(rank=8, mixing=0.3, ridge=1e-9)
    gaussians.add(features[:80], labels[:80])
    gaussians.add(features[80:], labels[80:])
    classes, points = features.split(40), torch.randn(9, 5)
    shared = torch.stack([rows.T.cov() for rows in classes[:shared_class_count]]).mean(0)
    if classifier is BaseTaskGaussians:
        shared *= 78 / 79  # It divides by the image count less one, not less the class count.
    dense = [MultivariateNormal(rows.mean(0), 0.3 * rows.T.cov() + 0.7 * shared).log_prob(points) for rows in classes]
    expected, scores = torch.stack(dense, dim=1), gaussians.scores(points)
    assert_close(scores - scores[:, :1], expected - expected[:, :1], atol=1e-3, rtol=1e-3)


def test_stratas_state_is_small_and_spans_no_image():
    model = build_method(make_config("strata", dataset="cifar100", recipe=None)).eval()
    width = model.embed(torch.rand(1, 3, 32, 32)).shape[1]
    rank = model.spec.rank
    assert 4 * (width * (rank + 2) + rank * (rank + 1) + 3) <= 2**20
    factors = run_training(make_tiny_config("strata")).model.gaussians.factors
    assert factors.any(2).sum(1).tolist() == [12 // 4] * 6


@pytest.mark.parametrize("method", ["fecam", "strata"])
def test_classes_of_five_images_are_recognised_after_large_ones(method, real_data):
    settings = {"protocol.base": 4, "protocol.steps": 1, "protocol.order": "0,1,2,3,4,5,6,7", "recipe.base.epochs": 3}
    config = make_config(method, settings | {"backbone.stem": "pooled"}, dataset="cifar100")
    packed = open_packed(config.build_dataset(), real_data / "cifar100-20-classes.zip").split_validation(0.25)
    labels = packed.train.labels
    is_kept = (labels < 4) | ((labels < 8) & (np.arange(len(labels)) - np.searchsorted(labels, labels) < 5))
    data = PackedDataset(
        list("01234567"), packed.train.select(is_kept), packed.test.select(packed.test.labels < 8), "small"
    )
    trainer = run_training(config, data)
    old, new = compute_accuracy_matrix(trainer.record)[1]
    assert (old > 40, new > 12.5) == (True, True)  # Chance is 12.5.
