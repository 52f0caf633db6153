"""The few-shot and long-tailed protocols."""

import pytest
import torch
from support import load_digit_subset, make_config

from cilx.engine.factory import build_task_stream
from cilx.errors import UserError
from cilx.runner.plan import plan_run


def make_protocol_config(name, **fields):
    return make_config("feat-star", {f"protocol.{key}": value for key, value in ({"name": name} | fields).items()})


def test_few_shot_keeps_the_base_task_and_every_test_image():
    packed, config = load_digit_subset(10, 20, 4), make_protocol_config("few-shot", base=6, ways=2, shots=3)
    configs = (
        make_protocol_config("steps", base=6),
        config,
        make_protocol_config("few-shot", shots=3, base=6, sample_seed=1),
    )
    full, stream, reseeded = (build_task_stream(config, packed) for config in configs)
    plan = plan_run(config, open_data=lambda dataset, path: packed)
    assert stream.sizes == [6, 2, 2]
    assert stream.train.labels.bincount().tolist() == plan.layout.train_counts == [20] * 6 + [3] * 4
    assert "3-shot" in plan.data_label
    assert torch.equal(stream.get_task(0).data.indices, full.get_task(0).data.indices)
    assert len(stream.test) == 40
    assert not torch.equal(stream.train.indices, reseeded.train.indices)


@pytest.mark.parametrize(
    "fields", [{"base": 5, "ways": 2}, {"base": 6, "ways": 2, "steps": 4}, {"base": 0}, {"shots": 21}]
)
def test_impossible_few_shot_stream_is_refused(fields):
    with pytest.raises(UserError):
        make_protocol_config("few-shot", **fields).build_protocol().limit_train_counts([20] * 10)


def test_long_tail_has_the_counts_of_cifar100_lt():
    ordered, shuffled = (
        make_protocol_config("long-tailed", tail=tail).build_protocol().limit_train_counts([500] * 100)
        for tail in ("ordered", "shuffled")
    )
    assert ordered == [int(500 * 0.01 ** (rank / 99)) for rank in range(100)]
    assert (ordered[0], ordered[-1], sum(ordered)) == (500, 5, 10_847)
    assert shuffled != ordered == sorted(shuffled, reverse=True)
