"""Moved directories, corrupt files and failing stores lose no run and print no credentials."""

import errno
import os
import shutil
import socket
import stat
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
from mlflow import MlflowClient
from support import QUICK, invoke_cli

from cilx import api
from cilx.cache.paths import get_cache_directory
from cilx.engine.checkpoint import Checkpoint
from cilx.errors import UserError, redact_credentials
from cilx.tracking.call_queue import CallQueue
from cilx.tracking.recorder import Recorder
from cilx.tracking.sqlite import prepare_database
from cilx.tracking.store import Store

pytestmark = pytest.mark.usefixtures("directory")
RUN = f"run icarl {QUICK} --no-reference --json"


def truncate(files):
    files = list(files)
    assert files
    for file in files:
        os.truncate(file, file.stat().st_size // 2)


def stop_after_task(index, monkeypatch):
    def log_then_stop(recorder, record, log=Recorder.log):
        log(recorder, record)
        if len(record.correct) > index:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Recorder, "log", log_then_stop)
        invoke_cli(f"{RUN} --experiment stopped", code=130)


@pytest.mark.parametrize("move", [shutil.move, shutil.copytree])
def test_runs_open_after_their_directory_is_moved(move, directory, monkeypatch):
    run = invoke_cli(RUN)
    monkeypatch.chdir(move(directory, directory.with_name("moved")))
    assert invoke_cli("show --json", run["run_id"]) == run
    assert "icarl" in invoke_cli("compare --format html")
    new_id = invoke_cli(f"{RUN} --seed 1")["run_id"]
    for run_id in (run["run_id"], new_id):
        # What `mlflow ui` reads.
        assert Path(MlflowClient().get_run(run_id).info.artifact_uri).is_relative_to(Path.cwd())
    assert len(list(directory.glob("mlruns/1/*"))) == (move is shutil.copytree)


@pytest.mark.parametrize("pattern", ["models/*.safetensors", "data/*/train.npy", "data/*/*-index.npy", "data/*/*.json"])
def test_a_truncated_cache_entry_is_rebuilt(pattern, empty_cache):
    empty_cache()
    expected = invoke_cli(RUN)["accuracy_matrix"]
    truncate(get_cache_directory().glob(pattern))
    assert invoke_cli(f"{RUN} --again")["accuracy_matrix"] == expected


def test_resume_falls_back_to_the_last_intact_checkpoint(directory, monkeypatch, empty_cache):
    empty_cache()
    expected = api.load(invoke_cli(RUN)["run_id"]).record
    stop_after_task(2, monkeypatch)
    truncate(
        [
            *get_cache_directory().glob("runs/*/latest.safetensors"),
            *directory.glob("mlruns/2/*/*/*/task-002.safetensors"),
        ]
    )
    assert "with 2 tasks done" in invoke_cli(f"{RUN.removesuffix('--json')} --experiment stopped")
    (run,) = api.runs("stopped")
    varying = {"seconds", "training_seconds", "reused_base"}
    assert run.record.model_dump(exclude=varying) == expected.model_dump(exclude=varying)
    truncate(directory.glob("mlruns/2/*/*/*/task-003.safetensors"))
    assert "is corrupt" in invoke_cli(f"export {run.run_id} model", code=2)


def test_only_the_last_checkpoint_repeats_the_record_and_files_follow_the_umask(directory):
    previous_umask = os.umask(0o027)
    try:
        invoke_cli(RUN)
    finally:
        os.umask(previous_umask)
    files = sorted(directory.glob("mlruns/1/*/artifacts/checkpoints/*"))
    assert ["correct" in Checkpoint.load(file).metadata["record"] for file in files] == [False, False, False, True]
    assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o640}


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS, errno.EACCES])
def test_a_full_or_read_only_disk_gives_one_line_with_the_path(code, monkeypatch):
    def fail(path, content):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(Path, "write_bytes", fail)
    output = invoke_cli(RUN.removesuffix("--json"), code=2)
    assert output.splitlines()[-1].startswith(f"Error: {os.strerror(code)}: {get_cache_directory()}")
    assert "Traceback" not in output


@pytest.mark.parametrize("password", ["hunter22", "p%40ss-word", "ab1@cd2"])
def test_the_password_of_a_server_that_is_down_is_never_printed(password, directory, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with socket.socket() as unserved:
        unserved.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://user:{password}@127.0.0.1:{unserved.getsockname()[1]}")
        output = invoke_cli("compare", code=2)
        with pytest.raises(UserError) as error:
            api.runs()
    assert "127.0.0.1" in output
    assert error.value.__suppress_context__
    assert not any(part in output + str(error.value) for part in password.split("@"))


def test_an_unexpected_error_prints_no_password(directory, monkeypatch):
    def fail(*arguments):
        raise RuntimeError("cannot reach postgresql://user:" + "SECRET".lower() + "@host/db")

    monkeypatch.setattr(Recorder, "start", fail)
    (directory / "one.yaml").write_text("dataset: digits\nrecipe: slim\nmethods: feat-star")
    outputs = [
        invoke_cli(RUN.removesuffix("--json"), code=1),
        invoke_cli("sweep one.yaml", code=1),
        str(invoke_cli("sweep one.yaml --json", code=1)),
    ]
    assert all("user:***@host" in output and "secret" not in output for output in outputs)
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "abc123")
    assert redact_credentials("Bearer abc123, at http://host:5000/a") == "Bearer ***, at http://host:5000/a"


def test_queued_calls_are_dropped_after_a_failure_and_an_unreachable_server_is_not_awaited():
    def fail():
        raise ConnectionError

    calls, release, queue = [], threading.Event(), CallQueue(lambda: None)
    for function in (release.wait, fail, lambda: calls.append("dropped")):
        queue.submit(function)
    release.set()
    with pytest.raises(ConnectionError):
        queue.flush()
    assert calls == []
    queue = CallQueue(fail)
    queue.submit(time.sleep, 600)
    with pytest.raises(ConnectionError):
        queue.flush()


@pytest.mark.parametrize(
    ("location", "message"),
    [(None, "was deleted"), ("mlflow-artifacts:/1", "Set MLFLOW_TRACKING_URI"), ("s3://bucket/1", "boto3")],
)
def test_an_unusable_experiment_is_refused_before_training(location, message, directory, empty_database, monkeypatch):
    shutil.copy(empty_database, directory)
    monkeypatch.setitem(sys.modules, "boto3", None)
    experiment_id = MlflowClient().create_experiment("cilx", location)
    if not location:
        MlflowClient().delete_experiment(experiment_id)
    output = invoke_cli(RUN.removesuffix("--json"), code=2)
    assert message in output
    assert "Task  0" not in output


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_new_database_is_closed_before_it_is_moved(tmp_path):
    prepare_database(f"sqlite:///{tmp_path}/new/mlflow.db", create=True)
    open_files = [path.resolve() for path in Path("/proc/self/fd").iterdir()]
    assert (tmp_path / "new" / "mlflow.db").is_file()
    assert not [path for path in open_files if path.is_relative_to(tmp_path / "new")]


def test_runs_that_start_at_once_can_all_log_their_data_set():
    store = Store(create=True)
    for round_index in range(5):
        run_ids = [store.create_run("parallel", f"run-{index}", {}) for index in range(4)]
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(partial(store.log_dataset, name="digits", digest=str(round_index), path=None), run_ids))
        assert all(store.client.get_run(run_id).inputs.dataset_inputs for run_id in run_ids)


def test_a_failed_artifact_write_names_the_artifact_directory(directory, monkeypatch):
    def fail(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(MlflowClient, "log_text", fail)
    assert f"device: {directory / 'mlruns'}" in invoke_cli(RUN.removesuffix("--json"), code=2).splitlines()[-1]
