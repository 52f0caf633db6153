"""Running cilx, and an MLflow server, as processes of their own."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import requests
from mlflow import MlflowClient

# Checkpoints after every epoch, and sends itself a signal in the middle of a given training epoch.
SIGNAL_SELF_SCRIPT = """
import os, sys, time
from cilx.cli.app import app
from cilx.display.progress import ProgressDisplay
from cilx.engine.checkpoint import CheckpointTimer
number, epochs = int(sys.argv.pop(1)), [float(sys.argv.pop(1))]
def on_step_end(self, share):
    epochs[0] -= share
    if epochs[0] < 0:
        os.kill(os.getpid(), number)
        time.sleep(60)
ProgressDisplay.on_step_end, CheckpointTimer.is_due = on_step_end, lambda self: True
app()
"""


def start_process(directory, command, *python, **environment):
    directory.mkdir(exist_ok=True)
    environment = os.environ | {"CILX_CACHE": str(directory / "cache"), "OMP_NUM_THREADS": "1"} | environment
    arguments = [sys.executable, *(python or ("-m", "cilx")), *command.split()]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    # A shell that runs the tests in the background would hand down an ignored SIGINT.
    signal_options = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.default_int_handler)}
    return subprocess.Popen(arguments, cwd=directory, env=environment, text=True, **pipes, **signal_options)


def wait_for_process(process, code=0):
    output, errors = process.communicate(timeout=240)
    assert process.returncode == code, errors
    assert "Traceback" not in errors
    return json.loads(output) if output else errors


def get_metric_histories(client, run_id):
    keys = client.get_run(run_id).data.metrics.keys() - {"task_seconds", "training_seconds"}
    return {key: [(point.step, point.value) for point in client.get_metric_history(run_id, key)] for key in keys}


def open_local_client(directory):
    return MlflowClient(f"sqlite:///{directory / 'mlflow.db'}")


@contextmanager
def run_mlflow_server(directory):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    process = subprocess.Popen(
        [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port), "--workers", "1"],
        cwd=directory,
        env=os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
        start_new_session=True,
    )
    try:
        for _ in range(240):
            with suppress(requests.ConnectionError):
                requests.get(f"http://127.0.0.1:{port}/health", timeout=30)
                break
            time.sleep(0.5)
        yield f"http://127.0.0.1:{port}"
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
