"""ResNet-18 training: cilx's replay stage against a plain loop and Avalanche's, on the same batches and images."""

import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from multiprocessing import get_context
from statistics import median

import torch
import typer
from baselines import Epoch, make_avalanche_loop, make_plain_loop
from candidates import (
    call_patched,
    enable_autotuning,
    enable_compiler_option,
    overlap_weight_gradients,
    pad_stem_channels,
)
from common import activate_hardware, make_random_dataset
from torch.utils.flop_counter import FlopCounterMode

from cilx.config.resolve import build_run_config
from cilx.config.run_config import HardwareConfig
from cilx.data.packing import PackedDataset
from cilx.engine.callback import ProgressCallback
from cilx.engine.factory import build_backbone, build_method, build_task_stream
from cilx.engine.fitter import Fitter
from cilx.engine.interleave import Interleaver
from cilx.engine.runtime import Runtime
from cilx.engine.stages import Fit

CLASSES = 64
_LIMIT = "limit of the matrix product"
_epoch: Epoch


def make_cilx_loop(data: PackedDataset, batch_size: int, hardware: HardwareConfig, backbone: str = "resnet18") -> Epoch:
    settings = {"backbone.name": backbone, "recipe.later.batch_size": batch_size, "recipe.later.lr": 0.01}
    config = build_run_config("replay", "cifar100", recipe="clad", overrides=settings, hardware=hardware)
    runtime = activate_hardware(hardware)
    model = build_method(config)
    model.head.grow(CLASSES)
    images = build_task_stream(config, data).train
    stage = Fit("later", images, config.recipe.later, model.loss, [model])
    epochs = Fitter(model, stage, config.recipe.augment, runtime).run_epochs(0, (), ProgressCallback())

    def epoch() -> float:
        start_time = time.perf_counter()
        next(epochs)
        return len(images) / (time.perf_counter() - start_time)

    return epoch


def make_sweep_loop(data: PackedDataset, batch_size: int, hardware: HardwareConfig, run_count: int) -> Epoch:
    """The total rate of `run_count` runs that are interleaved in this process."""
    interleaver = Interleaver(Runtime.select(hardware).device)
    threads = [ThreadPoolExecutor(1) for _ in range(run_count)]
    make = partial(make_cilx_loop, data, batch_size, hardware)
    loops = [thread.submit(interleaver.call, make).result() for thread in threads]

    def epoch() -> float:
        start_time = time.perf_counter()
        for future in [thread.submit(interleaver.call, loop) for thread, loop in zip(threads, loops, strict=True)]:
            future.result()
        return run_count * len(data.train.order) / (time.perf_counter() - start_time)

    return epoch


def make_matrix_product_loop(data: PackedDataset, batch_size: int, hardware: HardwareConfig) -> Epoch:
    """The images a second if all of a step's arithmetic ran as fast as one large matrix product."""
    runtime = Runtime.select(hardware)
    backbone = build_backbone(build_run_config("replay", "cifar100", hardware=hardware))
    with FlopCounterMode(display=False) as counter:
        backbone(torch.rand(4, 3, 32, 32, device=runtime.device)).features.sum().backward()
    side, repeats = (8192, 50) if runtime.device.type == "cuda" else (2048, 40)
    matrix = torch.randn(side, side, dtype=runtime.autocast, device=runtime.device)

    def epoch() -> float:
        start_time = time.perf_counter()
        for _ in range(repeats):
            product = matrix @ matrix
        product[0, 0].item()
        return repeats * 2 * side**3 / (time.perf_counter() - start_time) / (counter.get_total_flops() / 4)

    return epoch


def list_candidate_loops(device: str) -> dict[str, partial[Epoch]]:
    eager, compiled = HardwareConfig(device=device), HardwareConfig(device=device, compile=True)
    patches: dict[str, tuple[Callable[[], None], HardwareConfig]] = {
        "cuDNN autotuning": (enable_autotuning, eager),
        "8-channel stem": (pad_stem_channels, eager),
        "overlapped weight gradients": (overlap_weight_gradients, eager),
        "compiled, deterministic": (partial(enable_compiler_option, "deterministic"), compiled),
        "compiled, combo kernels": (partial(enable_compiler_option, "combo_kernels"), compiled),
    }
    return {
        f"cilx, {name}": partial(call_patched, apply_patch, partial(make_cilx_loop, hardware=hardware))
        for name, (apply_patch, hardware) in patches.items()
    } | {
        f"cilx, {count} runs interleaved": partial(make_sweep_loop, hardware=eager, run_count=count) for count in (2, 4)
    }


def _initialize_loop(make: Callable[[PackedDataset, int], Epoch], per_class: int, batch_size: int) -> None:
    global _epoch
    _epoch = make(make_random_dataset(CLASSES, per_class), batch_size)
    _epoch()


def _run_epoch() -> float:
    return _epoch()


def main(
    device: str = "auto", batch_size: int = 128, rounds: int = 5, compile: bool = False, candidates: bool = False
) -> None:
    hardware = HardwareConfig(device=device)
    runtime = Runtime.select(hardware)
    on_gpu = runtime.device.type == "cuda"
    loops = {"plain fp32 DataLoader loop": partial(make_plain_loop, device=runtime.device)}
    if find_spec("avalanche"):
        loops["Avalanche Replay"] = partial(make_avalanche_loop, device=runtime.device)
    variants = {"cilx, fp32": HardwareConfig(device=device, precision="fp32"), f"cilx, {runtime.precision}": hardware}
    variants |= {"cilx --no-capture": HardwareConfig(device=device, capture=False)} if on_gpu else {}
    variants |= {"cilx --compile": HardwareConfig(device=device, compile=True)} if compile else {}
    loops |= {name: partial(make_cilx_loop, hardware=variant) for name, variant in variants.items()}
    loops |= list_candidate_loops(device) if candidates else {}
    loops[_LIMIT] = partial(make_matrix_product_loop, hardware=hardware)

    with ExitStack() as stack:
        # A process each, because cilx's settings of the allocator and of cuDNN hold for a whole process.
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"))) for name in loops}
        for started in [
            pools[name].submit(_initialize_loop, loops[name], 400 if on_gpu else 6, batch_size) for name in loops
        ]:
            started.result()
        # Interleaved, so that a change in the machine's load meets every loop alike.
        timed = [{name: pool.submit(_run_epoch).result() for name, pool in pools.items()} for _ in range(rounds)]
    rates = {name: median(round_rates[name] for round_rates in timed) for name in loops}
    baselines = [name for name in loops if not name.startswith("cilx") and name != _LIMIT]
    print(f"{runtime.device_name}, torch {torch.__version__}, batch {batch_size}, median of {rounds} epochs")
    for name, rate in rates.items():
        ratios = "".join(f"{rate / rates[baseline]:7.2f}x {baseline.split()[0]}" for baseline in baselines)
        print(f"{name:30}{rate:9,.0f} images/s{ratios}{rate / rates[_LIMIT]:6.0%} of the limit")


if __name__ == "__main__":
    typer.run(main)
