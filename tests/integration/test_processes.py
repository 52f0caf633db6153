"""What only real processes show: signals, races, a remote server, imports and an installed wheel."""

import shutil
import signal
import subprocess
import sys

import pytest
from mlflow import MlflowClient
from processes import (
    SIGNAL_SELF_SCRIPT,
    get_metric_histories,
    open_local_client,
    run_mlflow_server,
    start_process,
    wait_for_process,
)
from support import ROOT

pytestmark = pytest.mark.slow

RUN = "run rad digits --recipe slim --base 4 --steps 3 --base-epochs 2 --epochs 2 --device cpu --precision fp32 --json"


@pytest.fixture(scope="module")
def uninterrupted_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("unbroken")
    result = wait_for_process(start_process(directory, RUN))
    return result, get_metric_histories(open_local_client(directory), result["run_id"])


def test_the_same_command_resumes_after_every_kind_of_stop(tmp_path, uninterrupted_run):
    # In the base task, in task 1, in task 2 and in the reference.
    stops = [
        (signal.SIGINT, 1.5, 130),
        (signal.SIGTERM, 2.5, 143),
        (signal.SIGKILL, 2.5, -9),
        (signal.SIGKILL, 4.5, -9),
    ]
    statuses = []
    for number, epochs, code in stops:
        wait_for_process(start_process(tmp_path, RUN, "-c", SIGNAL_SELF_SCRIPT, str(int(number)), str(epochs)), code)
        statuses += [run.info.status for run in open_local_client(tmp_path).search_runs(["1"])]
    assert statuses == ["KILLED", "KILLED", "RUNNING", "FINISHED"]
    result = wait_for_process(start_process(tmp_path, RUN))
    (run,) = open_local_client(tmp_path).search_runs(["1"])
    assert run.info.run_id == result["run_id"]
    assert result["accuracy_matrix"] == uninterrupted_run[0]["accuracy_matrix"]
    assert get_metric_histories(open_local_client(tmp_path), result["run_id"]) == uninterrupted_run[1]
    assert len(list(tmp_path.glob("mlruns/1/*/artifacts/checkpoints/*"))) == 4


def test_commands_started_at_once_in_a_new_directory_all_succeed(tmp_path):
    commands = [RUN.replace("rad", method) for method in ("finetune", "feat-star", "feat-star")]
    results = [wait_for_process(process) for process in [start_process(tmp_path, command) for command in commands]]
    assert len({result["run_id"] for result in results}) == 2
    assert sorted(result["reused_base"] for result in results[:2]) == [False, True]


@pytest.fixture
def server(tmp_path_factory):
    with run_mlflow_server(tmp_path_factory.mktemp("server")) as address:
        yield address


def test_a_run_on_a_remote_server_resumes_from_another_machine(tmp_path, server, uninterrupted_run):
    first, second = tmp_path / "first", tmp_path / "second"
    wait_for_process(
        start_process(
            first, RUN, "-c", SIGNAL_SELF_SCRIPT, str(int(signal.SIGTERM)), "5.5", MLFLOW_TRACKING_URI=server
        ),
        143,
    )
    resumed = start_process(second, RUN, MLFLOW_TRACKING_URI=server)
    result = wait_for_process(resumed)
    assert get_metric_histories(MlflowClient(server), result["run_id"]) == uninterrupted_run[1]
    assert result["reused_base"] is False
    assert len(list(second.glob("cache/models/*.safetensors"))) == 1, "only the reference was trained there"
    assert (
        wait_for_process(start_process(first, f"show {result['run_id']} --json", MLFLOW_TRACKING_URI=server)) == result
    )
    assert [path.name for path in first.iterdir()] == ["cache"]


def test_the_tutorials_method_runs_from_a_file_and_an_edit_gives_a_new_run(tmp_path):
    page = (ROOT / "docs" / "own-method.md").read_text(encoding="utf-8")
    code = page.split("```python\n")[1].split("```")[0]
    assert len(code.splitlines()) < 30
    command, runs = RUN.replace("rad", "lwf-features") + " --exemplars 20 --no-reference --plugin my_method.py", []
    released = (ROOT / "tests" / "fixtures" / "tutorial_0_2.py").read_text()
    for text in (released, code.replace("self.spec.weight *", "100 *")):
        (tmp_path / "my_method.py").write_text(text)
        runs.append(wait_for_process(start_process(tmp_path, command)))
    assert runs[0]["run_id"] != runs[1]["run_id"]
    assert [run["reused_base"] for run in runs] == [False, True]


def test_help_and_results_import_nothing_heavy(tmp_path):
    run = wait_for_process(start_process(tmp_path, RUN.replace("rad", "feat-star") + " --no-reference"))
    for command, forbidden in (
        ("--help", {"torch", "mlflow", "numpy", "pydantic"}),
        ("compare", {"torch"}),
        (f"show {run['run_id']}", {"torch"}),
    ):
        process = start_process(tmp_path, command, "-X", "importtime", "-m", "cilx")
        imported = {line.rpartition("|")[2].strip() for line in process.communicate()[1].splitlines()}
        assert (process.returncode, "typer" in imported, imported & forbidden) == (0, True, set())


def test_the_wheel_holds_every_module_and_runs_outside_the_checkout(tmp_path):
    root, source, site = ROOT, tmp_path / "source", tmp_path / "site"
    for name in ("cilx", "registry"):
        shutil.copytree(root / name, source / name)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(root / name, source)
    install = ["pip", "install", "--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--target", site, source]
    subprocess.run([sys.executable, "-m", *install], check=True)
    for ours, installed in (("cilx", "cilx"), ("registry", "cilx_registry")):
        listings = ({file.relative_to(top) for file in top.rglob("*.py")} for top in (root / ours, site / installed))
        assert next(listings) == next(listings)
    assert len(wait_for_process(start_process(tmp_path / "elsewhere", "list method --json", PYTHONPATH=str(site)))) > 20
