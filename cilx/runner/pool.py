"""Several runs at a time on this machine's device: in worker processes, or interleaved in threads."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from cilx.engine.interleave import Interleaver
from cilx.errors import Terminated, raise_terminated
from cilx.runner.processes import initialize_process
from cilx.runner.sweep import RunOutcome
from cilx.runner.worker import ScheduledRun, Worker


class _Task(NamedTuple):
    function: Callable[[], Any]
    dependencies: frozenset[str] = frozenset()


def run_in_processes(
    runs: Sequence[tuple[Worker, ScheduledRun]],
    process_count: int,
    on_outcome: Callable[[ScheduledRun, RunOutcome], None],
    interleaver: Interleaver | None = None,
) -> list[RunOutcome]:
    """Start `runs` in their order, each once its shared models are cached. Return their outcomes in that order."""
    tasks: dict[str, _Task] = {}
    for worker, run in runs:
        for name, kind in run.shared_models.items():
            tasks.setdefault(name, _Task(partial(_train_shared_model, worker, run, kind)))
        tasks.setdefault(_get_task_key(run), _Task(partial(worker.execute, run), frozenset(run.shared_models)))
    outcomes: dict[int, RunOutcome] = {}
    for key, result in _run_tasks(tasks, process_count, interleaver):
        for index, (_, run) in enumerate(runs):
            if _get_task_key(run) == key:
                outcomes[index] = replace(result, label=run.label)
                on_outcome(run, outcomes[index])
    return [outcomes[index] for index in range(len(runs))]


def _get_task_key(run: ScheduledRun) -> str:
    return f"{run.experiment}/{run.identity}"


def _train_shared_model(worker: Worker, run: ScheduledRun, kind: str) -> None:
    # Each run that needs the model raises the same error, and records it.
    with suppress(Exception):
        worker.train_shared_model(run, kind)


def _run_tasks(
    tasks: dict[str, _Task], process_count: int, interleaver: Interleaver | None
) -> Iterator[tuple[str, Any]]:
    """Yield each task's key and result. A pool per process confines a crash to the task that caused it."""
    thread_count = max(1, torch.get_num_threads() // process_count)
    waiting, ended = dict(tasks), set[str]()
    idle: list[Executor] = []
    running: dict[Future[Any], tuple[str, Executor]] = {}
    call = interleaver.call if interleaver else _call_until_terminated
    with ExitStack() as stack:

        def create_pool() -> Executor:
            if interleaver:
                return stack.enter_context(ThreadPoolExecutor(1))
            context = multiprocessing.get_context("spawn")
            return stack.enter_context(ProcessPoolExecutor(1, context, initialize_process, (thread_count,)))

        try:
            while waiting or running:
                ready = [key for key, task in waiting.items() if task.dependencies <= ended]
                for key in ready[: process_count - len(running)]:
                    pool = idle.pop() if idle else create_pool()
                    running[pool.submit(call, waiting.pop(key).function)] = key, pool
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    key, pool = running.pop(future)
                    ended.add(key)
                    try:
                        result = future.result()
                        idle.append(pool)
                    except BrokenProcessPool:
                        result = RunOutcome("", error="Its process was killed. If memory ran out, decrease --jobs.")
                    yield key, result
        except BaseException as error:
            if interleaver:
                interleaver.stop(error)
            for process in multiprocessing.active_children():
                process.terminate()
            raise


def _call_until_terminated(function: Callable[[], Any]) -> Any:
    """On SIGTERM, unwind `function` so that its run is marked as stopped, and exit."""
    signal.signal(signal.SIGTERM, raise_terminated)
    try:
        return function()
    except Terminated:
        os._exit(128 + signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
