import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from support import assert_same_run, load_digit_subset, make_tiny_config, run_training

from cilx.blocking import allow_other_runs
from cilx.engine.callback import ProgressCallback
from cilx.engine.interleave import Interleaver
from cilx.engine.runtime import Runtime


class SwitchingCallback(ProgressCallback):
    """Lets another thread run in the middle of every epoch."""

    def __init__(self, name, log):
        self.name, self.log = name, log

    def on_step_end(self, fraction):
        self.log.append(self.name)
        with allow_other_runs():
            time.sleep(1e-4)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_interleaved_runs_equal_the_same_runs_alone(device, empty_cache):
    learners = ["lucir", "muc"] + ["pass", "pass", "rad", "il2a"] * (device == "cuda")
    configs = [make_tiny_config(name, seed=seed, device=device, precision="auto") for seed, name in enumerate(learners)]
    data, log = load_digit_subset(classes=6, train=12 if device == "cpu" else 150), []
    empty_cache()
    expected = [run_training(config, data) for config in configs]
    empty_cache()
    interleaver = Interleaver(Runtime.select(configs[0].hardware).device)
    calls = [partial(run_training, config, data, callback=SwitchingCallback(config.seed, log)) for config in configs]
    with ThreadPoolExecutor(len(calls)) as pool:
        actual = list(pool.map(interleaver.call, calls))
    assert log != sorted(log, key=log.index)
    for first, second in zip(expected, actual, strict=True):
        assert_same_run(first, second)


def test_stop_raises_in_a_running_thread_and_in_later_calls():
    interleaver = Interleaver(torch.device("cpu"))

    def block():
        with allow_other_runs():
            interleaver.stop(InterruptedError())

    for function in (block, list):
        with pytest.raises(InterruptedError):
            interleaver.call(function)
