import json
import subprocess
import sys

import pytest

# Reports contention in the second and third samples, and prints the process's thread count at each.
SCRIPT = """
import os, threading, time, torch
from cilx import openmp
torch.set_num_threads(3)
counts, finished, is_contended = [], threading.Event(), openmp._is_contended
def sample():
    if len(counts) == 5:
        finished.set()
        return is_contended()
    time.sleep(0.3)
    counts.append(len(os.listdir("/proc/self/task")))
    return len(counts) in (2, 3)
openmp._is_contended = sample
openmp.start_contention_monitor()
finished.wait()
print([count - counts[0] for count in counts] + [torch.get_num_threads()])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_idle_teams_exist_only_during_contention_and_the_monitor_ends_with_the_process():
    output = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, check=True, timeout=120).stdout
    *added_counts, working_thread_count = json.loads(output)
    # Two teams of three threads.
    assert added_counts == [0, 0, 6, 6, 0]
    assert working_thread_count == 3
