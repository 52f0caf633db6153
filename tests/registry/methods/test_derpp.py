"""DER++: its reservoir and its loss, against a sample-by-sample twin."""

from copy import deepcopy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support import load_tiny_digits, make_config, make_tiny_config, make_trainer, run_training
from torch.testing import assert_close

from cilx.data.images import to_float
from cilx.engine.checkpoint import Checkpoint
from cilx.engine.factory import build_method
from cilx.errors import UserError
from cilx.nn.network import Batch
from cilx.runner.plan import plan_run
from cilx_registry.methods.replay.derpp import NO_SLOT, draw_slots

BATCH_SIZE = 8


def make_first_stage(settings=None):
    """Task 0 has 24 images, and the reservoir 10 slots."""
    defaults = {"protocol.base": 2, "protocol.steps": 2, "recipe.base.batch_size": BATCH_SIZE, "memory.total": 10}
    trainer = make_trainer(make_config("derpp", defaults | (settings or {})), load_tiny_digits())
    return trainer.model, trainer.list_stages(0)[0]


def iterate_batches(model, stage):
    for indices in stage.sampler(stage.data.labels, BATCH_SIZE):
        images = stage.data[indices[:, 0]]
        yield Batch(model, to_float(images.pixels()), images.labels, indices=indices)


def compute_all_logits(model, images):
    weight, bias = (
        torch.cat([getattr(part, name) for part in (model.head, model.future)]) for name in ("weight", "bias")
    )
    return model.backbone(images).features @ weight[:, 0].T + bias[:, 0]


def test_every_offer_is_retained_with_probability_capacity_over_offers():
    capacity, offer_count, trial_count = 4, 20, 2000
    retained = torch.zeros(offer_count)
    for _ in range(trial_count):
        slots = [slot for start in range(0, 20, 5) for slot in draw_slots(start, min(start, capacity), capacity, 5)]
        retained[list({slot: offer for offer, slot in enumerate(slots) if slot != NO_SLOT}.values())] += 1
    assert retained.sum() == capacity * trial_count
    # Four standard errors.
    assert_close(retained / trial_count, torch.full((offer_count,), 0.2), rtol=0, atol=4 * (0.16 / trial_count) ** 0.5)


def test_loss_and_reservoir_equal_a_twin_that_stores_images_with_their_logits():
    model, stage = make_first_stage()
    reservoir = {}
    for epoch in range(3):
        offered = []
        for batch in iterate_batches(model, stage):
            current, dark, replayed = batch.images.split(BATCH_SIZE)
            write_slots, dark_slots, replayed_slots = batch.indices[:, 1].view(3, -1).tolist()
            terms, logits = model.loss(batch), compute_all_logits(model, current)
            expected = {"ce": F.cross_entropy(logits, batch.labels[:BATCH_SIZE])}
            expected |= dict.fromkeys(("mse", "replay_ce"), torch.tensor(0.0))
            if reservoir:
                assert len(set(dark_slots)) == len(set(replayed_slots)) == min(BATCH_SIZE, len(reservoir))
                images, _, targets = map(torch.stack, zip(*map(reservoir.get, dark_slots), strict=True))
                assert torch.equal(images, dark)
                expected["mse"] = 0.3 * (compute_all_logits(model, dark) - targets).square().sum() / (BATCH_SIZE * 6)
                images, labels, _ = map(torch.stack, zip(*map(reservoir.get, replayed_slots), strict=True))
                assert torch.equal(images, replayed)
                expected["replay_ce"] = 0.5 * F.cross_entropy(compute_all_logits(model, replayed), labels)
            assert_close(terms, expected)
            for row, slot in enumerate(write_slots):
                if slot != NO_SLOT:
                    reservoir[slot] = current[row], batch.labels[row], logits[row].detach()
            offered += batch.indices[:BATCH_SIZE, 0].tolist()
        assert sorted(offered) == list(range(24))
        assert model.offer_count == 24 * (epoch + 1)
        images, labels, logits = map(torch.stack, zip(*map(reservoir.get, range(10)), strict=True))
        stored = model.memory.images(model.task)
        assert torch.equal(to_float(stored.pixels()), images)
        assert torch.equal(stored.labels, labels)
        assert_close(model.stored_logits[:-1], logits)
        assert not model.stored_logits.requires_grad


def test_the_squared_error_is_zero_while_logits_equal_the_stored_ones():
    model, stage = make_first_stage()
    model.eval()
    errors = [model.loss(batch)["mse"].item() for batch in iterate_batches(model, stage)]
    assert errors == pytest.approx([0, 0, 0], abs=1e-10)


def test_without_replay_weights_the_gradient_is_that_of_fine_tuning_on_all_outputs():
    model, stage = make_first_stage({"method.alpha": 0, "method.beta": 0})
    *_, batch = iterate_batches(model, stage)
    parameters = [*model.backbone.parameters(), model.head.new.weight, model.future.weight]
    expected = F.cross_entropy(compute_all_logits(model, batch.images[:BATCH_SIZE]), batch.labels[:BATCH_SIZE])
    assert_close(*(torch.autograd.grad(loss, parameters) for loss in (sum(model.loss(batch).values()), expected)))


def test_a_new_task_takes_over_the_outputs_that_earlier_tasks_trained():
    trainer, images = make_trainer(make_tiny_config("derpp"), load_tiny_digits()), torch.rand(2, 3, 8, 8)
    initial = trainer.model.future.weight.clone()
    trainer._run_stages()
    assert not torch.equal(trainer.model.future.weight, initial)
    expected = compute_all_logits(trainer.model.eval(), images)
    trainer._advance_to_task(1)
    assert_close(compute_all_logits(trainer.model, images), expected)
    assert_close(trainer.model.scores(images), expected[:, :4])


def test_a_checkpoint_loads_into_a_stream_with_more_classes_and_gains_their_outputs():
    config = make_tiny_config("derpp")
    trainer, model = run_training(config), build_method(config)
    for index in range(3):
        model.start_task(replace(trainer._stream.get_task(index), total_class_count=8))
    Checkpoint(deepcopy(trainer.model.state_dict()), {}).restore(model)
    model.start_task(replace(model.task, index=3, old_class_count=6))
    stored = trainer.model.stored_logits[:-1]
    assert torch.equal(model.head.old.weight, trainer.model.head.weight)
    assert compute_all_logits(model, torch.rand(2, 3, 8, 8)).shape == (2, 8)
    assert torch.equal(model.stored_logits[:18], torch.cat([stored, stored.amin(1, keepdim=True).repeat(1, 2)], dim=1))


@pytest.mark.parametrize("addon", ["clad", "cwd"])
def test_add_ons_are_refused_before_training(addon):
    with pytest.raises(UserError, match=rf"'derpp' replays a reservoir.*Remove --with {addon}"):
        plan_run(make_tiny_config(f"derpp+{addon}"), open_data=lambda dataset, data_path: load_tiny_digits())
