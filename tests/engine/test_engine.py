import importlib
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    MemoryWriter,
    assert_same_run,
    filter_state_dict,
    load_digit_subset,
    make_tiny_config,
    make_trainer,
    run_training,
    state_dicts_equal,
    train_and_collect_states,
)

from cilx.cache import keys as code_keys
from cilx.engine.callback import ProgressCallback
from cilx.engine.checkpoint import Checkpoint
from cilx.engine.stages import make_shuffled_batches
from cilx.engine.trainer import score_reference
from cilx.errors import DivergedError, UserError
from cilx.nn.heads import CosineHead, LinearHead
from cilx.specs import Schedule


@given(count=st.integers(4, 70), size=st.integers(2, 20))
def test_an_epoch_visits_every_image_once_and_has_no_tiny_batch(count, size):
    batches = make_shuffled_batches(torch.zeros(count), size)
    assert sorted(torch.cat(batches).tolist()) == list(range(count))
    assert all(min(4, size) <= len(batch) <= size + 3 for batch in batches)


def test_rates_equal_torchs_schedulers():
    schedulers = torch.optim.lr_scheduler
    for fields, make in (
        ({}, lambda optimizer: schedulers.CosineAnnealingLR(optimizer, 160)),
        ({"decay": "steps", "milestones": "0.5,0.75"}, lambda optimizer: schedulers.MultiStepLR(optimizer, [80, 120])),
    ):
        optimizer = torch.optim.SGD([torch.zeros(1)], 0.1)
        scheduler = make(optimizer)
        for epoch in range(160):
            assert Schedule(epochs=160, lr=0.1, **fields).compute_learning_rate(epoch / 160) == pytest.approx(
                scheduler.get_last_lr()[0]
            )
            optimizer.step()
            scheduler.step()


@pytest.mark.parametrize("kind", [LinearHead, CosineHead])
def test_growing_a_head_preserves_the_old_logits(kind):
    head, features = kind(8), torch.randn(5, 8)
    head.grow(3)
    before = head(features)
    head.grow(2)
    head.grow(4)
    torch.testing.assert_close(head(features)[:, :3], before)
    assert head(features).shape == (5, 9)


@pytest.mark.parametrize(
    ("learner", "changes", "reused"),
    [
        ("fetril", {"protocol.steps": 1}, True),
        ("replay", {"recipe.later.epochs": 1}, True),
        ("rad", {"method.rotation": False}, True),
        ("rad", {}, False),
        ("replay+cwd", {}, False),
        ("feat-star", {"recipe.base.lr": 0.03}, False),
        ("feat-star", {"recipe.augment.flip": True}, False),
        ("feat-star", {"protocol.order_seed": 1}, False),
        ("feat-star", {"backbone.stem": "pooled"}, False),
    ],
)
def test_the_base_model_is_shared_exactly_when_it_is_the_same(learner, changes, reused, empty_cache):
    empty_cache()
    run_training(make_tiny_config("feat-star"))
    assert run_training(make_tiny_config(learner, changes)).record.reused_base == reused


def test_another_seed_or_precision_trains_other_weights_on_the_same_tasks():
    first = run_training(make_tiny_config("feat-star"))
    for options in ({"seed": 1}, {"precision": "bf16"}):
        other = run_training(make_tiny_config("feat-star", **options))
        assert other.record.tasks == first.record.tasks
        assert not state_dicts_equal(other.model.backbone.state_dict(), first.model.backbone.state_dict())


def test_the_code_digest_follows_edits_to_a_plug_in_and_to_what_it_imports(tmp_path, monkeypatch):
    (tmp_path / "my_method.py").write_text("class Mine:\n    def loss(self):\n        import my_helper\n")
    monkeypatch.syspath_prepend(tmp_path)
    digests = []
    for file, text in (("my_helper", "A = 1"), ("unrelated", "B = 1"), ("my_helper", "A = 2")):
        (tmp_path / f"{file}.py").write_text(text)
        importlib.invalidate_caches()
        monkeypatch.setattr(code_keys, "_module_cache", {})
        digests.append(code_keys.compute_code_digest(importlib.import_module("my_method").Mine))
    del sys.modules["my_method"]
    assert digests[0] == digests[1] != digests[2]


def test_the_reference_is_joint_training_whatever_the_class_order():
    data, by_name = load_digit_subset(classes=6, train=30), []
    for order_seed in (1, 2):
        config = make_tiny_config("joint", {"protocol.order_seed": order_seed, "recipe.base.epochs": 6})
        joint = run_training(config, data)
        reference = score_reference(config, joint._stream, data.digest, ProgressCallback())
        assert reference == joint.record.correct[-1]
        assert sum(reference) > 0.6 * sum(joint.record.total)
        by_name.append(dict(zip(joint.record.class_names, reference, strict=True)))
    assert by_name[0] == by_name[1]


def test_joint_at_every_step_starts_as_finetune_and_ends_as_the_reference():
    every_step = run_training(make_tiny_config("joint/method.every_step=true")).record
    assert every_step.correct[0] == run_training(make_tiny_config("finetune")).record.correct[0]
    assert every_step.correct[-1] == run_training(make_tiny_config("joint")).record.correct[-1]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_streamed_and_resident_images_give_the_same_run(device, monkeypatch, empty_cache):
    runs = []
    for limit in (0, 2**31):
        empty_cache()
        monkeypatch.setattr("cilx.data.images._MAX_RESIDENT_BYTES", {device: limit})
        runs.append(
            run_training(
                make_tiny_config("icarl", device=device, precision="fp32"), load_digit_subset(classes=6, train=36)
            )
        )
        assert (runs[-1]._stream.train._store._resident is not None) == bool(limit)
    assert_same_run(*runs)


def test_only_trainable_parameters_change():
    _, (base, first, second) = train_and_collect_states("finetune/method.ce_over=new")
    assert torch.equal(second["head.old.weight"], torch.cat([base["head.new.weight"], first["head.new.weight"]]))
    assert not state_dicts_equal(filter_state_dict(first, "backbone."), filter_state_dict(second, "backbone."))


def test_a_non_finite_loss_stops_the_run():
    with pytest.raises(DivergedError, match=r"'ce' is not finite in epoch \d of stage 'later'"):
        run_training(make_tiny_config("finetune", {"recipe.later.lr": 1e30}))


def test_a_vision_transformer_trains():
    record = run_training(make_tiny_config("finetune", {"backbone.name": "test_vit", "recipe.base.epochs": 8})).record
    assert record.losses["base/ce"][-1] < record.losses["base/ce"][0]


def test_a_checkpoint_from_a_later_format_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("cilx.engine.checkpoint.FORMAT_VERSION", 99)
    Checkpoint({"x": torch.ones(1)}, {}).save(tmp_path / "file")
    with pytest.raises(UserError, match="format 99"):
        Checkpoint.load(tmp_path / "file")


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_other_gpu_precisions_learn_and_resume(precision):
    config = make_tiny_config("rad", {"recipe.base.epochs": 8}, device="cuda", precision=precision)
    data, writer = load_digit_subset(classes=6, train=60), MemoryWriter()
    uninterrupted_run = run_training(config, data, writer)
    assert sum(uninterrupted_run.record.correct[0]) > 0.8 * sum(uninterrupted_run.record.total[:2])
    resumed = make_trainer(config, data)
    resumed.restore(next(checkpoint for checkpoint in writer.checkpoints if checkpoint.optimizer))
    resumed.run()
    assert_same_run(uninterrupted_run, resumed)


@pytest.mark.gpu
def test_gpu_memory_stays_flat_over_tasks():
    peaks, callback = [], ProgressCallback()
    callback.on_task_start = lambda index: torch.cuda.reset_peak_memory_stats()
    callback.on_task_end = lambda record: peaks.append(torch.cuda.max_memory_allocated())
    config = make_tiny_config("lucir", {"protocol.steps": 8}, device="cuda", precision="auto")
    run_training(config, load_digit_subset(), callback=callback)
    assert peaks[-1] < 1.1 * peaks[2]
