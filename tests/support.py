"""Running the engine, and the commands, in the test's own process."""

import json
import sys
from pathlib import Path

import numpy as np
from PIL import Image
from typer.testing import CliRunner

from cilx import catalog
from cilx.cache import keys as code_keys
from cilx.cli.app import app
from cilx.config.resolve import build_run_config
from cilx.config.run_config import HardwareConfig
from cilx.data.packing import PackedDataset, Split, open_packed
from cilx.engine.callback import ProgressCallback
from cilx.engine.factory import build_task_stream
from cilx.engine.runtime import Runtime
from cilx.engine.trainer import RunWriter, Trainer
from cilx.results.names import split_method_name
from cilx.testing import TINY_SETTINGS, MemoryWriter, find_differing_keys, select_subset

ROOT = Path(__file__).parents[1]
LEARNERS = [
    *catalog.method.list_components(),
    *(f"lucir+{addon}" for addon in catalog.addon.list_components()),
    "lucir/memory.per_class=0",
    "lucir/method.balanced_epochs=2",
    "lwf/memory.per_class=0",
    "icarl/method.loss=sigmoid",
    "replay+clad/clad.similarity=oracle",
    "joint/method.every_step=true",
    "ranpac/method.tuning=none",
    "strata/method.shared_covariance=base/method.stages=3/method.views=4/method.expansion=0/method.ridge=0.01",
]
"""Every registered method and add-on, and the settings that change which stages run."""

# Extra stages are cut short. They still run for two epochs, so that there is an inside to resume from.
_QUICK = {
    "abd": {"method.generator_epochs": 2, "method.generator_steps": 3},
    "acil": {"method.expansion": 256},
    "adagauss": {
        "method.feature_dim": 8,
        "method.hidden_dim": 16,
        "method.adapter_epochs": 2,
        "method.adapter_min_steps": 0,
        "method.sample_count": 100,
    },
    "adc": {"method.image_count": 8, "method.step_count": 1},
    "der": {"method.balanced_epochs": 2},
    "efc++": {"method.balanced_epochs": 2, "method.balanced_min_steps": 10, "method.balanced_lr": 0.01},
    "ldc": {"method.projector_epochs": 2, "method.projector_min_steps": 0},
    "muc": {"method.side_share": 1},
    "podnet": {"method.balanced_epochs": 2},
}
PLUGIN_IMPORTS = """
import sys, torch
import torch.nn.functional as F
from typing import Literal
from cilx import Addon, Compute, Method, catalog
from cilx_registry.methods.bounds.finetune import Finetune
"""
QUICK = "digits --recipe slim --base 4 --steps 3 --base-epochs 2 --epochs 1 --device cpu --precision fp32"


def make_config(learner, settings=None, seed=0, dataset="digits", recipe="slim", **hardware):
    """`learner` reads `method+addon/path=value`."""
    names, *overrides = learner.split("/")
    method, *addons = split_method_name(names)
    settings = _QUICK.get(method, {}) | (settings or {}) | dict(override.split("=") for override in overrides)
    hardware = HardwareConfig(**{"device": "cpu", "precision": "fp32"} | hardware)
    return build_run_config(
        method, dataset, addons=addons, recipe=recipe, overrides=settings, seed=seed, hardware=hardware
    )


def make_tiny_config(learner, settings=None, **options):
    has_memory = catalog.method.find(split_method_name(learner.split("/")[0])[0])[0].exemplars != "never"
    settings = TINY_SETTINGS | ({"memory.per_class": 3} if has_memory else {}) | (settings or {})
    return make_config(learner, settings, checkpoint_seconds=0, **options)


def load_digit_subset(classes=10, train=1000, test=1000):
    """The first `classes` digits, with at most `train` and `test` images of each."""
    return select_subset(open_packed(make_config("finetune").build_dataset(), None), classes, train, test)


def load_tiny_digits():
    return load_digit_subset(classes=6, train=12, test=6)


def make_noise_dataset(size, classes=6, count=4):
    pixels = np.random.default_rng(0).integers(0, 256, (classes * count, size, size, 3), dtype=np.uint8)
    split = Split(pixels, np.arange(len(pixels)), np.arange(classes).repeat(count))
    return PackedDataset([str(name) for name in range(classes)], split, split, f"noise-{size}-{classes}-{count}")


def make_trainer(config, packed, writer=None, callback=None):
    Runtime.select(config.hardware).activate()
    stream = build_task_stream(config, packed)
    return Trainer(config, stream, packed.digest, writer or RunWriter(), callback or ProgressCallback())


def run_training(config, packed=None, writer=None, callback=None):
    trainer = make_trainer(config, packed or load_tiny_digits(), writer, callback)
    trainer.run()
    return trainer


def train_and_collect_states(learner, settings=None):
    """The trained model, and its state after each task of a tiny run."""
    writer = MemoryWriter()
    return run_training(make_tiny_config(learner, settings), writer=writer).model, writer.finished


def filter_state_dict(state, prefix):
    found = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
    assert found, f"no state under {prefix}"
    return found


def state_dicts_equal(first, second):
    return not find_differing_keys(first, second)


def assert_same_run(first, second):
    assert first.record.losses == second.record.losses
    assert first.record.correct == second.record.correct
    assert state_dicts_equal(first.model.state_dict(), second.model.state_dict())


def write_images(directory, images, suffix=".png"):
    directory.mkdir(parents=True, exist_ok=True)
    for number, image in enumerate(images):
        Image.fromarray(image).save(directory / f"{number}{suffix}", format="PNG")


def invoke_cli(command, *more, code=0):
    result = CliRunner().invoke(app, [*command.split(), *more], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return json.loads(result.stdout) if "json" in command and result.stdout else result.output


def write_plugin(directory, monkeypatch, code, name="my_plugin"):
    """Write a module that `--plugin NAME.py` loads afresh, and whose components are unregistered after the test."""
    for kind in catalog.REGISTRIES.values():
        components = {key: value for key, value in kind.list_components().items() if value.__module__ != name}
        monkeypatch.setattr(kind, "_components", components)
    monkeypatch.setattr(
        code_keys, "_module_cache", {key: m for key, m in code_keys._module_cache.items() if key != name}
    )
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    sys.modules.pop(name, None)
    monkeypatch.syspath_prepend(directory)
    (directory / f"{name}.py").write_text(PLUGIN_IMPORTS + code)
