"""Stopping OpenMP's spin-waiting while another process competes for the CPU.

A waiting thread spins on the core that its descheduled peer needs. A low `GOMP_SPINCOUNT` prevents that, but slows a
run that is alone, and cannot change after start-up. libgomp does spin less while it manages more threads than there
are CPUs, so idle thread teams switch that mode on. The number of working threads, and so the rounding, is unchanged.
"""

import threading
import time
from functools import cache
from pathlib import Path

import torch

_SCHEDULER_STATISTICS = Path("/proc/self/schedstat")
_SAMPLE_SECONDS = 0.5
_MAX_WAIT_FRACTION = 0.15
_IDLE_TEAM_COUNT = 2
"""With hyper-threading, a team has only half as many threads as there are CPUs."""


@cache
def start_contention_monitor() -> None:
    """On Linux. The monitor ends with the main thread."""
    if _SCHEDULER_STATISTICS.exists():
        threading.Thread(target=_monitor_contention, name="contention-monitor").start()


def _monitor_contention() -> None:
    while threading.main_thread().is_alive():
        if _is_contended():
            _hold_idle_teams(_IDLE_TEAM_COUNT)


def _hold_idle_teams(team_count: int) -> None:
    """Return when the contention has ended. A team lives as long as the thread that created it."""

    def hold_team() -> None:
        # Large enough to be filled in parallel.
        torch.ones(2**20)
        _hold_idle_teams(team_count - 1)

    if team_count:
        thread = threading.Thread(target=hold_team, name="idle-team")
        thread.start()
        thread.join()
    else:
        while _is_contended():
            pass


def _is_contended() -> bool:
    """Block for one sample, and compare the main thread's time in the run queue with the limit."""
    start_time, start_wait = time.monotonic(), _read_wait_seconds()
    threading.main_thread().join(_SAMPLE_SECONDS)
    wait_fraction = (_read_wait_seconds() - start_wait) / (time.monotonic() - start_time)
    return threading.main_thread().is_alive() and wait_fraction > _MAX_WAIT_FRACTION


def _read_wait_seconds() -> float:
    return int(_SCHEDULER_STATISTICS.read_bytes().split()[1]) / 1e9
