"""A sweep gives the same numbers when it is killed, and when Ray runs it. Everything listens on loopback only."""

import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest
from mlflow import MlflowClient
from processes import SIGNAL_SELF_SCRIPT, open_local_client, run_mlflow_server, start_process, wait_for_process
from support import ROOT

from cilx.cluster.connection import LOOPBACK_ONLY

pytestmark = pytest.mark.slow

SWEEP = """
dataset: digits
recipe: slim
protocols: {base: 4, steps: 3}
base_epochs: 2
epochs: 1
plugins: crash_once.py
methods: [feat-star, crash_once, replay, {name: feat-star, set: {method.rotation: false}}]
"""
# Kills its process once, in task 2, if a file tells it to.
PLUGIN = """
import os, pathlib, signal
from cilx import catalog
from cilx_registry.methods.bounds.finetune import Finetune

@catalog.method("crash_once")
class CrashOnceMethod(Finetune):
    def plan(self, task):
        order = pathlib.Path(__file__).with_name("kill")
        if task.index == 2 and order.exists():
            order.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        yield from super().plan(task)
"""
# Two nodes with a cache each, as two machines would have.
CLUSTER = """
import os, sys
from cilx.cluster.connection import disable_usage_process
from ray.cluster_utils import Cluster
cluster = Cluster()
with disable_usage_process():
    for name in "ab":
        os.environ["CILX_CACHE"] = os.path.abspath(f"cache-{name}")
        cluster.add_node(num_cpus=1, include_dashboard=False)
print(cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""
COMMAND = "sweep table.yaml --device cpu --precision fp32 --json"


def write_sweep_files(directory):
    (directory / "table.yaml").write_text(SWEEP)
    (directory / "crash_once.py").write_text(PLUGIN)
    return directory


def extract_results(rows):
    return [(row["label"], row["accuracy_matrix"], row["intransigence"], row["settings"]) for row in rows]


@pytest.fixture(scope="module")
def serial(tmp_path_factory):
    return extract_results(
        wait_for_process(start_process(write_sweep_files(tmp_path_factory.mktemp("serial")), COMMAND))
    )


@pytest.fixture
def ray_settings():
    if not find_spec("ray"):
        pytest.skip("Ray is not installed")
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory() as directory:
        token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
        yield {"RAY_TMPDIR": directory, "RAY_USAGE_STATS_ENABLED": "0", **token}


def test_a_killed_sweep_ends_with_the_same_table_also_on_local_ray(tmp_path, serial, ray_settings):
    wait_for_process(
        start_process(write_sweep_files(tmp_path), COMMAND, "-c", SIGNAL_SELF_SCRIPT, str(int(signal.SIGKILL)), "5.5"),
        -9,
    )
    assert [run.info.status for run in open_local_client(tmp_path).search_runs(["1"])] == ["RUNNING", "FINISHED"]
    assert (
        extract_results(
            wait_for_process(start_process(tmp_path, f"{COMMAND} --ray local", OMP_NUM_THREADS="2", **ray_settings))
        )
        == serial
    )
    assert len(open_local_client(tmp_path).search_runs(["1"])) == 3
    assert {run.data.tags["threads"] for run in open_local_client(tmp_path).search_runs(["1"])} == {"1"}
    logs = Path(ray_settings["RAY_TMPDIR"], "ray", "session_latest", "logs")
    assert "127.0.0.1" in (logs / "gcs_server.out").read_text()
    assert not (logs / "dashboard.log").exists(), "the process that probes cloud metadata was started"


def test_parallel_jobs_give_the_serial_numbers_and_a_killed_process_fails_only_its_run(tmp_path, serial):
    (write_sweep_files(tmp_path) / "kill").touch()
    rows = wait_for_process(start_process(tmp_path, f"{COMMAND} --jobs 2"), 1)
    assert [row["status"] for row in rows] == ["finished", "failed", "finished", "finished"]
    assert extract_results(wait_for_process(start_process(tmp_path, f"{COMMAND} --jobs 2"))) == serial
    assert len(open_local_client(tmp_path).search_runs(["1"])) == 3


def test_reproduce_writes_a_result_file_and_skips_known_runs_and_absent_data(tmp_path):
    experiments = ROOT / "experiments"
    (tmp_path / "small.yaml").write_text(SWEEP.split("plugins")[0] + "methods: feat-star\nreference: false")
    (tmp_path / "cars.yaml").write_text("{dataset: cars, protocols: {base: 16, steps: 9}, methods: feat-star}")
    arguments = f"small.yaml cars.yaml {experiments / 'reproduce' / '2-cifar100-clad.yaml'} --commit abc1234"
    outputs = [start_process(tmp_path, arguments, experiments / "reproduce.py").communicate()[0] for _ in range(2)]
    assert "neither --data nor the cache has cifar100" in outputs[0]
    assert "neither --data nor the cache has cars" in outputs[0]
    assert ["1 runs are missing" in outputs[0], "0 runs are missing" in outputs[1]] == [True, True]
    (row,) = (json.loads(file.read_text()) for file in tmp_path.glob("reproduced/*.json"))
    assert row.keys() == set((experiments / "results.csv").read_text().partition("\n")[0].split(","))
    assert (row["method"], row["recipe"], row["commit"]) == ("feat-star", "slim", "abc1234")
    assert row["settings"] == "recipe.base.epochs=2 recipe.later.epochs=1 recipe.later.min_steps=0"


def test_two_nodes_and_a_server_give_the_serial_numbers_though_a_worker_is_killed(tmp_path, serial, ray_settings):
    (write_sweep_files(tmp_path) / "kill").touch()
    ray_settings |= LOOPBACK_ONLY
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = os.environ | ray_settings | {"OMP_NUM_THREADS": "1"}
    with (
        subprocess.Popen([sys.executable, "-c", CLUSTER], cwd=tmp_path, env=environment, **pipes) as cluster,
        run_mlflow_server(tmp_path) as server,
    ):
        command = f"{COMMAND} --ray {cluster.stdout.readline()}"
        rows = wait_for_process(start_process(tmp_path, command, MLFLOW_TRACKING_URI=server, **ray_settings))
        assert [run.info.status for run in MlflowClient(server).search_runs(["1"])] == ["FINISHED"] * 3
    assert extract_results(rows) == serial
    assert not (tmp_path / "kill").exists()
    assert all(row["reused_base"] for row in rows), "a node trained the base model again"
    assert all(any(tmp_path.glob(f"cache-{node}/models/*.safetensors")) for node in "ab")
