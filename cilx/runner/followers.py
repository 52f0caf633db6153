"""The extra processes of `--devices N`. They repeat the leader's training, and write nothing."""

import math
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import torch.distributed as dist

from cilx.allocator import retain_freed_memory
from cilx.catalog import load_files
from cilx.config.run_config import RunConfig
from cilx.engine.callback import ProgressCallback
from cilx.engine.distributed import ProcessGroup
from cilx.engine.factory import build_task_stream
from cilx.engine.runtime import Runtime
from cilx.engine.trainer import RunWriter, Trainer, score_reference
from cilx.errors import DivergedError, UserError
from cilx.runner.plan import plan_run
from cilx.runner.processes import initialize_process


@contextmanager
def start_followers(config: RunConfig, plugins: Sequence[Path] = ()) -> Iterator[None]:
    """Within this context, `execute_run` trains `config` on all of its devices."""
    count = config.hardware.devices
    if count == 1:
        yield
        return
    # The processes share one machine, and torch.distributed has no authentication.
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ[variable] = "lo0" if sys.platform == "darwin" else "lo"
    context, thread_count = multiprocessing.get_context("spawn"), torch.get_num_threads()
    processes, receivers = [], []
    with tempfile.TemporaryDirectory() as directory:
        address = Path(directory, "store").as_uri()
        try:
            torch.set_num_threads(max(1, thread_count // count))
            for rank in range(1, count):
                receiver, sender = context.Pipe(duplex=False)
                arguments = (config.model_dump_json(), plugins, rank, address, torch.get_num_threads(), sender)
                processes.append(context.Process(target=_follow, args=arguments, daemon=True))
                processes[-1].start()
                sender.close()
                receivers.append(receiver)
            _wait_until_ready(receivers)
            _join_group(config, 0, address)
            yield
        finally:
            for process in processes:
                process.kill()
                process.join()
            if dist.is_initialized():
                dist.destroy_process_group()
            torch.set_num_threads(thread_count)


def _wait_until_ready(receivers: list[Connection]) -> None:
    for rank, receiver in enumerate(receivers, start=1):
        try:
            receiver.recv()
        except EOFError:
            raise UserError(f"The process for device {rank} exited before training. Decrease --devices.") from None


def _join_group(config: RunConfig, rank: int, address: str) -> None:
    backend = "nccl" if Runtime.select(config.hardware).device.type == "cuda" else "gloo"
    dist.init_process_group(backend, init_method=address, rank=rank, world_size=config.hardware.devices)


def _follow(
    config_json: str, plugins: Sequence[Path], rank: int, address: str, thread_count: int, sender: Connection
) -> None:
    initialize_process(thread_count)
    retain_freed_memory()
    load_files(plugins)
    config = RunConfig.model_validate_json(config_json)
    device = Runtime.select(config.hardware).device
    changes = {"checkpoint_seconds": math.inf, "deadline": None}
    hardware = config.hardware.model_copy(
        update=changes
        | ({"device": f"cuda:{(device.index + rank) % torch.cuda.device_count()}"} if device.type == "cuda" else {})
    )
    plan = plan_run(config.model_copy(update={"hardware": hardware}))
    assert plan.packed
    sender.send(None)
    _join_group(config, rank, address)
    group, stream = ProcessGroup(hardware.devices), build_task_stream(plan.config, plan.packed)
    while True:
        job, checkpoint = group.call_on_leader(lambda: ("", None))
        try:
            if job == "reference":
                score_reference(plan.config, stream, plan.packed.digest, ProgressCallback())
                continue
            trainer = Trainer(plan.config, stream, plan.packed.digest, RunWriter(), ProgressCallback())
            if checkpoint:
                trainer.restore(checkpoint)
            trainer.run()
        except (UserError, DivergedError):
            # The leader raises the same error, and reports it.
            continue
