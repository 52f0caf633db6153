"""Process-wide settings for the commands that run a network."""

from cilx.allocator import retain_freed_memory
from cilx.openmp import start_contention_monitor


def configure_process() -> None:
    retain_freed_memory()
    start_contention_monitor()
