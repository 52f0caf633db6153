"""Starting or joining a Ray cluster, with nothing reported to anyone."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

from cilx.errors import UserError

LOCAL = "local"
RETRY_COUNT = 3
"""After a worker or its node dies. The run resumes from its last checkpoint."""
LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
"""Despite its name, this keeps Ray on 127.0.0.1 on Linux too. Ray reads it when it is first imported."""


def check_cluster(address: str, tracking_uri: str) -> None:
    if not find_spec("ray"):
        if sys.version_info >= (3, 15):
            raise UserError("--ray needs Ray, which has no build for Python 3.15. Use Python 3.14, or --jobs N.")
        raise UserError("--ray needs Ray. In cilx's directory, run: pip install '.[ray]'")
    if address.startswith("ray://"):
        raise UserError("Ray Client addresses are not supported. Run this on a node of the cluster, with HOST:PORT.")
    if address != LOCAL and not tracking_uri.startswith(("http://", "https://", "databricks")):
        raise UserError(
            "Workers on other machines cannot share a SQLite file or a local mlruns directory. Start `mlflow server` "
            "and set MLFLOW_TRACKING_URI to its address, or use --ray local."
        )


def disable_usage_process() -> AbstractContextManager[Any]:
    """A head starts this process even with usage reporting and the dashboard off, and it probes cloud metadata."""
    return patch("ray._private.node.Node.start_api_server")


def _count_allowed_cpus() -> int | None:
    """The size of this process's CPU affinity, which Ray ignores. None if it is unrestricted."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    return None if count == os.cpu_count() else count


@contextmanager
def connect_to_cluster(address: str) -> Iterator[None]:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Its handler would turn a scheduler's SIGTERM into a stack dump and an abort.
    os.environ["RAY_DISABLE_FAILURE_SIGNAL_HANDLER"] = "1"
    # By default a task that Ray kills for lack of memory is retried without limit.
    os.environ["RAY_task_oom_retries"] = str(RETRY_COUNT)  # noqa: SIM112 (Ray's spelling)
    os.environ.update(LOOPBACK_ONLY if address == LOCAL else {})
    import ray

    options: dict[str, Any] = {"include_dashboard": False} if address == LOCAL else {}
    if address == LOCAL and (allowed_count := _count_allowed_cpus()):
        options["num_cpus"] = allowed_count
    try:
        with disable_usage_process():
            ray.init(address, logging_level=logging.ERROR, **options)
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise UserError(f"Cannot use the Ray cluster at {address}. Ray says: {error}") from error
    try:
        yield
    finally:
        ray.shutdown()
