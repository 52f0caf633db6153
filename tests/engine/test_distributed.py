import multiprocessing
import os

import pytest
import torch
import torch.distributed as dist
from support import assert_same_run, invoke_cli, load_digit_subset, make_tiny_config, make_trainer, run_training

from cilx.engine.factory import build_backbone
from cilx.engine.runtime import seed_generators
from cilx.testing import MemoryWriter

# Losses that couple a batch, read maps, draw random numbers in the step, or reach the weights without the backbone.
LEARNERS = ["lucir+clad+cwd", "sdc", "podnet", "pass", "ewc"]
# An epoch is one batch, of 33 images in the base task, which split unequally. With more steps, rounding errors grow.
SETTINGS = {"protocol.base": 3, "protocol.steps": 1, "recipe.base.epochs": 1, "recipe.later.epochs": 2}
SETTINGS |= {"recipe.base.batch_size": 64, "recipe.later.batch_size": 64, "recipe.later.optimizer": "sgd"}
SETTINGS |= {"recipe.base.lr": 1e-5, "recipe.later.lr": 1e-5}


def train_learners(rank, address):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=address, rank=rank, world_size=2)
    try:
        data, writer = load_digit_subset(6, 11, 4), MemoryWriter()
        configs = [make_tiny_config(learner, SETTINGS, devices=2) for learner in LEARNERS]
        if rank:
            hardware = configs[0].hardware.model_copy(update={"checkpoint_seconds": float("inf")})
            configs = [config.model_copy(update={"hardware": hardware}) for config in configs]
        runs = [run_training(config, data, writer if config is configs[0] else None) for config in configs]
        checkpoints = [next((checkpoint for checkpoint in writer.checkpoints if checkpoint.optimizer), None)]
        dist.broadcast_object_list(checkpoints)
        resumed = make_trainer(configs[0], data)
        resumed.restore(checkpoints[0])
        resumed.run()
        return runs, resumed
    finally:
        dist.destroy_process_group()


def get_weight_change(trainer, initial):
    parameters = zip(trainer.model.backbone.parameters(), initial.parameters(), strict=True)
    return torch.cat([(after - before).flatten() for after, before in parameters])


def test_two_processes_train_as_one_does_and_resume_exactly(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if os.uname().sysname == "Darwin" else "lo")
    address = (tmp_path / "store").as_uri()
    follower = multiprocessing.get_context("spawn").Process(target=train_learners, args=(1, address), daemon=True)
    follower.start()
    runs, resumed = train_learners(0, address)
    follower.join()
    assert follower.exitcode == 0
    assert_same_run(runs[0], resumed)
    for learner, actual in zip(LEARNERS, runs, strict=True):
        config = make_tiny_config(learner, SETTINGS)
        expected = run_training(config, load_digit_subset(6, 11, 4))
        for name, values in expected.record.losses.items():
            assert actual.record.losses[name] == pytest.approx(values, rel=1e-2, abs=1e-4), (learner, name)
        seed_generators(config.seed, "scratch")
        initial = build_backbone(config)
        change = get_weight_change(expected, initial)
        assert (get_weight_change(actual, initial) - change).norm() < 0.01 * change.norm(), learner
        torch.testing.assert_close(
            dict(actual.model.backbone.named_buffers()),
            dict(expected.model.backbone.named_buffers()),
            rtol=1e-2,
            atol=1e-2,
        )


def test_the_command_trains_the_run_and_its_reference_on_two_processes(directory):
    command = "run feat-star digits --recipe slim --base 4 --steps 1 --base-epochs 1 --device cpu --json"
    command += " --precision fp32 --set recipe.base.batch_size=512 --set recipe.base.lr=0.001"
    expected, actual = invoke_cli(command), invoke_cli(f"{command} --devices 2 --reuse-runs")
    assert (actual["settings"]["devices"], actual["reused_base"]) == ("2", False)
    for key in ("accuracy", "intransigence"):
        assert actual[key] == pytest.approx(expected[key], abs=1)
    assert not multiprocessing.active_children()


def test_devices_with_compile_is_refused(directory):
    assert "--compile does not work with --devices" in invoke_cli("run replay digits --devices 2 --compile", code=2)
