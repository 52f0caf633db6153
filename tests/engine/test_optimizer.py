import math

import pytest
import torch
from torch import nn

from cilx.config.run_config import HardwareConfig
from cilx.engine.optimizer import Optimizer, ParameterGroup
from cilx.engine.runtime import Runtime
from cilx.specs import Schedule


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["sgd", "adam", "adamw"])
def test_parameter_groups_take_the_steps_of_torchs_unfused_optimizer(name, device):
    actual, expected = ([nn.Parameter(torch.linspace(1, 2, 3, device=device)) for _ in range(2)] for _ in range(2))
    schedule = Schedule(epochs=1, lr=0.1, optimizer=name, weight_decay=0.3)
    groups = [ParameterGroup([actual[1]], lr_scale=0.5, weight_decay=0)]
    optimizer = Optimizer(actual, schedule, Runtime.select(HardwareConfig(device=device, precision="fp32")), groups)
    reference_groups = [{"params": expected[:1], "weight_decay": 0.3}, {"params": expected[1:], "weight_decay": 0}]
    reference_class = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[name]
    reference = reference_class(reference_groups, **({"momentum": 0.9} if name == "sgd" else {}))
    for rate in (0.1, 0.05, 0.02):
        optimizer.set_learning_rate(rate)
        optimizer.backward_and_step(torch.cat(actual).sin().sum(), None)
        reference.param_groups[0]["lr"], reference.param_groups[1]["lr"] = rate, rate / 2
        reference.zero_grad()
        torch.cat(expected).sin().sum().backward()
        reference.step()
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("decay", "expected"),
    [("cosine", [0, 1, 2, 1, 0]), ("quarter-cosine", [0, 1, 2, math.sqrt(2), 0]), ("steps", [0, 1, 2, 0.2, 0.2])],
)
def test_the_rate_rises_linearly_during_warmup_and_then_decays(decay, expected):
    schedule = Schedule(epochs=1, lr=2, warmup=0.2, decay=decay, milestones=(0.5,))
    assert [schedule.compute_learning_rate(progress) for progress in (0, 0.1, 0.2, 0.6, 1)] == pytest.approx(expected)
    assert schedule.make_constant_schedule(1, 3).compute_learning_rate(0) == 3
