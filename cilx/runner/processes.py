"""Setting up a child process so that it ends with its parent."""

import multiprocessing
import os
import signal
import threading

import torch


def initialize_process(thread_count: int) -> None:
    torch.set_num_threads(thread_count)
    # Ctrl-C reaches the whole process group. The parent handles it, and sends SIGTERM.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_terminate_with_parent, daemon=True).start()


def _terminate_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)
