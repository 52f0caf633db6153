import os
import sys
from contextlib import nullcontext
from unittest.mock import Mock, patch

from cilx.cluster import connection


def test_local_ray_gets_the_cpu_affinity_and_a_limit_on_out_of_memory_retries(monkeypatch):
    ray = Mock()
    monkeypatch.setitem(sys.modules, "ray", ray)
    monkeypatch.setattr(connection, "disable_usage_process", nullcontext)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 5, 9}, raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    with patch.dict(os.environ), connection.connect_to_cluster("local"):
        assert os.environ["RAY_task_oom_retries"] == "3"  # noqa: SIM112 (Ray's spelling)
    assert ray.init.call_args.kwargs["num_cpus"] == 3
