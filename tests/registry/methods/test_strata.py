"""strata's pooled classifier and its descriptors."""

import pytest
import torch
from support import make_config, make_tiny_config, run_training, state_dicts_equal

from cilx.engine.factory import build_method
from cilx.errors import UserError
from cilx_registry.methods.frozen.low_rank_gaussians import BaseTaskGaussians, PooledGaussians
from cilx_registry.methods.frozen.strata import pool_filter_responses


def sample_classes(class_count, image_count, dimension, separation=0.4):
    generator = torch.Generator().manual_seed(0)
    means = separation * torch.randn(class_count, 1, dimension, generator=generator)
    return means + torch.randn(class_count, image_count, dimension, generator=generator)


def fit_gaussians(gaussians, *tasks):
    for classes in tasks:
        labels = torch.arange(len(classes)).repeat_interleave(classes.shape[1]) + len(gaussians.means)
        gaussians.add(classes.flatten(0, 1), labels)
    return gaussians


def compute_class_accuracies(gaussians, classes):
    predictions = gaussians.scores(classes.flatten(0, 1)).argmax(1).view(len(classes), -1)
    return (predictions == torch.arange(len(classes))[:, None]).float().mean(1)


def test_the_pooled_state_is_independent_of_every_task_boundary():
    classes = sample_classes(6, 20, 16)
    joint, split = (fit_gaussians(PooledGaussians(4, 0.1, 0.01), *classes.split(sizes)) for sizes in (6, [1, 3, 2]))
    assert state_dicts_equal(joint.state_dict(), split.state_dict())


def test_pooling_removes_the_bias_against_a_small_base_task():
    train, test = sample_classes(12, 140, 128).split([40, 100], dim=1)
    gaps = []
    for classifier in (BaseTaskGaussians, PooledGaussians):
        accuracies = compute_class_accuracies(fit_gaussians(classifier(64, 0.1, 0.01), *train.split(4)), test)
        gaps.append(accuracies[4:].mean() - accuracies[:4].mean())
    assert gaps[0] > 0.3
    assert abs(gaps[1]) < 0.1


@pytest.mark.parametrize(("image_count", "rank"), [(1, 4), (2, 4), (8, 0)])
def test_pooled_scores_separate_classes_that_have_no_directions(image_count, rank):
    classes = sample_classes(3, image_count, 16, separation=3)
    gaussians = fit_gaussians(PooledGaussians(rank, 0.1, 0.01), classes)
    assert compute_class_accuracies(gaussians, classes).tolist() == [1, 1, 1]


def test_a_transformers_descriptor_joins_the_class_tokens_of_its_last_blocks():
    config = make_tiny_config("strata/backbone.name=vit-slim/method.views=1/method.mirror=false/method.stages=2")
    model, images = run_training(config).model.eval(), torch.rand(3, 3, 8, 8)
    blocks = model.embed(images).unflatten(1, (2, -1))
    torch.testing.assert_close(torch.cosine_similarity(blocks[:, 1], model.backbone(images).features), torch.ones(3))
    assert not torch.allclose(blocks[:, 0], blocks[:, 1])


def test_a_grid_is_rejected_on_a_transformer():
    with pytest.raises(UserError, match=r"method\.grid=2"):
        build_method(make_tiny_config("strata/backbone.name=vit-slim/method.grid=2"))


def test_the_cells_of_a_grid_average_to_the_global_pool():
    images, squares = torch.rand(2, 3, 32, 32), []
    for grid in (1, 2):
        config = make_config(f"strata/method.expansion=0/method.mirror=false/method.grid={grid}", dataset="cifar100")
        squares.append(build_method(config).eval().embed(images).square().unflatten(1, (-1, grid**2)))
    torch.testing.assert_close(squares[1].sum(2, keepdim=True), squares[0])
    assert not torch.allclose(squares[1][..., 0], squares[1][..., 1])


@pytest.mark.parametrize(("channel_count", "side"), [(3, 1), (5, 8), (4, 16), (7, 4)])
def test_filter_responses_equal_a_loop_over_positions(channel_count, side):
    generator = torch.Generator().manual_seed(0)
    stage, filters = (
        torch.randn(2, channel_count, side, side, generator=generator),
        torch.randn(5, 6, generator=generator),
    )
    step, used_count = max(1, side // 8), min(channel_count, len(filters))
    starts = range(0, side, step)
    cells = [stage[:, :used_count, y : y + step, x : x + step].mean((2, 3)) for y in starts for x in starts]
    expected = [sum((cell @ column / column.norm()).relu() for cell in cells) for column in filters[:used_count].T]
    torch.testing.assert_close(pool_filter_responses(stage, filters), torch.stack(expected, dim=1) / len(cells))


def test_filter_responses_separate_maps_whose_channels_have_equal_means():
    coinciding, alternating = torch.eye(2)[[0, 0]], torch.eye(2)
    stages = torch.stack([coinciding, alternating])[:, :, None].expand(-1, -1, 2, -1)
    assert torch.equal(*stages.mean((2, 3)))
    responses = pool_filter_responses(stages, torch.tensor([[1.0], [-1.0]]))
    assert responses.flatten().tolist() == pytest.approx([0, 0.5**1.5])


def test_the_filters_are_independent_of_the_seed_and_extend_the_upright_view_only():
    models = [
        build_method(make_config("strata/method.views=2", dataset="cifar100", seed=seed)).eval() for seed in (0, 1)
    ]
    assert torch.equal(models[0].filters, models[1].filters)
    assert models[0].embed(torch.rand(1, 3, 32, 32)).shape[1] == 2 * (16 + 32 + 64 + 128) + 3 * models[0].spec.expansion


@pytest.mark.parametrize("classifier", [BaseTaskGaussians, PooledGaussians])
def test_the_default_ridge_avoids_the_loss_at_as_many_images_as_dimensions(classifier):
    train, test = sample_classes(8, 116, 120, separation=0.3).split([16, 100], dim=1)
    fixed, default = (
        compute_class_accuracies(fit_gaussians(classifier(64, 0.1, ridge), train), test).mean()
        for ridge in (0.01, None)
    )
    assert default > fixed + 0.1
