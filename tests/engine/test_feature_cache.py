import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import assert_same_run, load_tiny_digits, make_tiny_config, make_trainer, run_training
from tiny_transformer import make_weights_settings

from cilx.cache.paths import get_cache_directory
from cilx.cache.pruning import list_cache_items, remove_cache_item
from cilx.data.images import Images
from cilx.engine import feature_cache
from cilx.engine.factory import build_task_stream
from cilx.engine.feature_cache import map_cached
from cilx.results.costs import pop_cached_seconds


@pytest.fixture
def embedded_counts(monkeypatch, empty_cache):
    """The size of each set of images that is passed through a network, starting from an empty cache."""
    counts, original = [], Images.map
    monkeypatch.setattr(Images, "map", lambda images, embed: counts.append(len(images)) or original(images, embed))
    empty_cache()
    return counts


@pytest.fixture
def images():
    return build_task_stream(make_tiny_config("feat-star"), load_tiny_digits()).train


def flatten_pixels(images):
    return images.flatten(1)


def test_methods_splits_orders_and_seeds_share_one_pass_over_pretrained_weights(embedded_counts, tmp_path):
    settings = make_weights_settings(tmp_path) | {"recipe.base.epochs": 0}
    config = make_tiny_config("simplecil", settings)
    fresh = run_training(config)
    assert sum(embedded_counts) == 6 * (12 + 6)
    embedded_counts.clear()
    assert_same_run(fresh, run_training(config))
    for seed, learner in enumerate(["ranpac/method.tuning=none", "feat-star", "acil"]):
        run_training(
            make_tiny_config(learner, settings | {"protocol.order_seed": seed, "protocol.steps": 4}, seed=seed)
        )
    assert embedded_counts == []
    run_training(make_tiny_config("simplecil", settings | {"backbone.normalize": True}))
    assert sum(embedded_counts) == 6 * (12 + 6)


@pytest.mark.parametrize("learner", ["simplecil", "ranpac/method.tuning=none", "strata", "l2p"])
def test_planning_a_sweep_on_pretrained_weights_embeds_no_image(embedded_counts, tmp_path, learner):
    settings = make_weights_settings(tmp_path) | ({} if learner == "l2p" else {"recipe.base.epochs": 0})
    assert make_trainer(make_tiny_config(learner, settings), load_tiny_digits()).find_base_model() is None
    assert embedded_counts == []


def test_frozen_methods_share_the_features_of_a_base_model_but_not_of_another(embedded_counts):
    run_training(make_tiny_config("feat-star"))
    embedded_counts.clear()
    run_training(make_tiny_config("acil"))
    assert embedded_counts == []
    run_training(make_tiny_config("acil", seed=1))
    assert sum(embedded_counts) == 6 * (12 + 6)


@torch.no_grad()
def test_a_changed_embedding_never_gets_cached_features(embedded_counts, images):
    model = make_trainer(make_tiny_config("feat-star"), load_tiny_digits()).model.eval()
    original = model.embed_images(images)
    # A hook changes neither the weights nor the code.
    with model.backbone.register_forward_hook(
        lambda module, inputs, output: output._replace(features=-output.features)
    ):
        assert torch.equal(model.embed_images(images), -original)

    class Subclass(type(model)):
        def embed(self, images):
            return super().embed(images)

    model.__class__ = Subclass
    embedded_counts.clear()
    model.embed_images(images)
    assert embedded_counts == [len(images)]


def test_only_missing_images_are_embedded_and_rows_follow_the_request(embedded_counts, images):
    map_cached(images[:20], flatten_pixels, {})
    request = images[torch.randperm(len(images))]
    actual = map_cached(request, flatten_pixels, {})
    assert embedded_counts == [20, len(images) - 20]
    assert torch.equal(actual, request.map(flatten_pixels))


def test_corrupt_and_pruned_entries_are_computed_again(embedded_counts, images):
    expected = map_cached(images, flatten_pixels, {})
    (shard,) = get_cache_directory("features").glob("*/*.safetensors")
    shard.write_bytes(shard.read_bytes()[:-8])
    assert torch.equal(map_cached(images, flatten_pixels, {}), expected)
    (item,) = (item for item in list_cache_items() if item.kind == "features")
    assert remove_cache_item(item)
    assert torch.equal(map_cached(images, flatten_pixels, {}), expected)
    assert embedded_counts == [len(images)] * 3


def test_a_hit_is_charged_its_share_of_the_original_time(embedded_counts, images, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(feature_cache.time, "monotonic", lambda: clock[0])

    def embed_in_a_minute(batch):
        clock[0] += 60 * (len(batch) > 2)
        return flatten_pixels(batch)

    map_cached(images, embed_in_a_minute, {})
    pop_cached_seconds()
    map_cached(images[: len(images) // 2], embed_in_a_minute, {})
    assert pop_cached_seconds() == 30


def test_concurrent_runs_divide_the_images_between_them(embedded_counts, images, monkeypatch):
    monkeypatch.setattr(feature_cache, "get_inference_batch_size", lambda device, size: 1)
    barrier, started_threads = threading.Barrier(2, timeout=60), set()

    def embed_concurrently(batch):
        if len(batch) > 2 and threading.get_ident() not in started_threads:
            started_threads.add(threading.get_ident())
            barrier.wait()
        return flatten_pixels(batch)

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: map_cached(images, embed_concurrently, {}), range(2))
    assert sum(embedded_counts) == len(images)
    assert torch.equal(first, second)
