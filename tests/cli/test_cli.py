"""The commands as a user types them, against a real MLflow store."""

import gc
import json
import socket
import threading
from pathlib import Path

import numpy as np
import pytest
from mlflow import MlflowClient
from support import QUICK, invoke_cli, write_images

from cilx.cache.paths import get_cache_directory
from cilx.engine.checkpoint import Checkpoint
from cilx.tracking.store import Store

pytestmark = pytest.mark.usefixtures("directory")


def test_run_show_compare_and_mlflow_agree(directory):
    run = invoke_cli(f"run rad {QUICK} --json")
    assert run["tasks"] == [["4", "2", "7", "6"], ["0", "3"], ["5", "8"], ["9", "1"]]
    assert [len(row) for row in run["accuracy_matrix"]] == [1, 2, 3, 4]
    assert run["avg_incremental_accuracy"] == pytest.approx(sum(run["accuracy"]) / 4)
    for reference in (run["run_id"], run["run_id"][:6], run["run_name"]):
        assert invoke_cli("show --json", reference) == run
    assert f"{run['forgetting']:.2f}" in invoke_cli("show", run["run_id"])
    (row,) = invoke_cli("compare --format json")
    keys = ["avg_incremental_accuracy", "final_accuracy", "forgetting", "intransigence", "joint_gap"]
    assert [row[key] for key in keys] == [run[key] for key in keys]
    assert None not in [row[key] for key in keys]

    assert (directory / "mlflow.db").exists()
    client = MlflowClient()
    stored = client.get_run(run["run_id"])
    assert (stored.info.status, stored.data.params["backbone.stem"]) == ("FINISHED", "small")
    assert {"device", "version.torch"} <= stored.data.tags.keys()
    assert [point.value for point in client.get_metric_history(run["run_id"], "accuracy")] == run["accuracy"]
    assert len(client.get_metric_history(run["run_id"], "loss/later/distillation")) == 3
    files = {file.path for file in client.list_artifacts(run["run_id"])}
    assert {"accuracy_matrix.csv", "accuracy_matrix.png", "per_class_counts.csv", "settings.json"} <= files
    checkpoints = sorted(directory.glob("mlruns/*/*/artifacts/checkpoints/*"))
    assert [len(Checkpoint.load(file).model["prototypes.means"]) for file in checkpoints] == [4, 6, 8, 10]


def test_loading_a_record_leaks_no_thread():
    run_id = invoke_cli(f"run feat-star {QUICK} --no-reference --json")["run_id"]
    store = Store()
    before = set(threading.enumerate())
    store.load_record(store.get_run(run_id))
    gc.collect()
    for thread in set(threading.enumerate()) - before:
        thread.join(timeout=30)
    assert set(threading.enumerate()) <= before


def test_a_finished_run_is_reprinted_and_can_get_its_reference_later(directory):
    command = f"run feat-star {QUICK} --keep-checkpoints last --json"
    first = invoke_cli(f"{command} --no-reference")
    assert first["intransigence"] is first["joint_gap"] is None
    assert [file.name for file in directory.glob("mlruns/*/*/artifacts/checkpoints/*")] == ["task-003.safetensors"]
    second, again = invoke_cli(command), invoke_cli(f"{command} --again")
    assert first["run_id"] == second["run_id"] != again["run_id"]
    assert second["joint_gap"] == again["joint_gap"] is not None
    assert (again["accuracy_matrix"], again["reused_base"]) == (first["accuracy_matrix"], True)
    assert invoke_cli("compare --format json")[0]["n"] == 1


def test_the_reference_is_trained_once_for_every_method_and_split(empty_cache):
    empty_cache()
    assert "Reusing the reference" not in invoke_cli(f"run feat-star {QUICK}")
    assert "Reusing the reference" in invoke_cli(
        f"run finetune {QUICK.replace('--base 4 --steps 3', '--base 5 --steps 1')}"
    )


def test_compare_separates_differing_settings_and_counts_failed_runs():
    for extra in ("--seed 0", "--seed 1", "--seed 1 --set method.distance=euclidean", "--validate"):
        invoke_cli(f"run feat-star {QUICK} --no-reference {extra}")
    assert "not finite" in invoke_cli(f"run finetune {QUICK} --set recipe.later.lr=1e30", code=1)
    assert [row["n"] for row in invoke_cli("compare --format json --dataset digits")] == [2, 1, 1]
    table = invoke_cli("compare")
    for expected in ("method.distance=euclidean", "validation on 10%", "Left out: 1 failed run."):
        assert expected in table


def test_experiment_names_are_escaped():
    name = """[red]50%_off' OR "x" = `y`"""
    run = invoke_cli(f"run feat-star {QUICK} --no-reference --json --experiment", name)
    invoke_cli(f"run feat-star {QUICK} --no-reference --seed 1")
    assert invoke_cli("compare --format json --experiment", name)[0]["run_ids"] == [run["run_id"]]
    assert name in invoke_cli("compare --experiment", name + "!", code=2)


def test_analyze_reports_the_base_classes_and_stores_its_figures(directory):
    run = invoke_cli(f"run replay {QUICK} --exemplars 2 --with clad --no-reference --json")
    analysis = invoke_cli("analyze --json --out figures", run["run_id"])
    assert analysis["method"] == "replay+clad"
    assert sorted(base["name"] for base in analysis["classes"]) == sorted(run["tasks"][0])
    assert {base["most_similar"] for base in analysis["classes"]}.isdisjoint(run["tasks"][0])
    assert (
        len(list(directory.glob("mlruns/*/*/artifacts/analysis/*.png")))
        == len(list(directory.glob("figures/*.png")))
        == 3
    )
    assert "Most forgotten" in invoke_cli("analyze", run["run_id"])


def test_a_dry_run_downloads_and_stores_nothing_and_warns_of_a_long_run(directory, monkeypatch):
    monkeypatch.setattr("cilx.data.dataset.Download.fetch", lambda self: pytest.fail("a download began"))
    monkeypatch.setattr("cilx.runner.estimate.measure_rate", lambda config: 50.0)
    plan = invoke_cli("run rad tinyimagenet --base 50 --steps 25 --dry-run")
    for expected in ("stem=small", "200 epochs", "base 50, 25 steps of 6", "days on this device", "--recipe slim"):
        assert expected in plan
    assert invoke_cli("compare --format json") == []
    assert not list(directory.iterdir())


def test_a_partial_copy_runs_and_is_labelled(real_data):
    command = "run fetril cifar100 --recipe slim --base 10 --steps 2 --base-epochs 2 --no-reference --json --data"
    run = invoke_cli(command, str(real_data / "cifar100-20-classes.zip"))
    assert run["data"].startswith("cifar100 (partial copy: 20 classes")
    assert run["final_accuracy"] > 15  # Chance is 5.


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run rad digits --set beta", "PATH=VALUE"),
        ("run rad digits --epochs 2 --set recipe.later.epochs=3", "given twice"),
        ("run rad cifar100 --data nowhere", "nowhere does not exist"),
        ("run rad digits --precision bf15", "Did you mean 'bf16'"),
        ("run rad ./my-imgs", "my-imgs does not exist"),
        ("run rad imagenet100", "Pass --data"),
        ("run rad digits --validate --set dataset.holdout=0", "would score on the test split"),
        ("run rad digits --backbone inception_v3", "use --set backbone.input_size"),
        ("run rad digits --backbone google/vit-base-patch16-224", "is not a timm model"),
        ("show abc", "no runs here"),
        ("list rda", "Did you mean 'rad'"),
        ("sweep missing.yaml", "Cannot read missing.yaml"),
    ],
)
def test_user_errors_exit_with_2_and_a_message(command, message):
    assert message in invoke_cli(command, code=2)


def test_own_images_run_with_a_recorded_split_and_names_that_stay_text(directory):
    names = ["=1+1", "[b]50%_off & $x$", "café au lait", "007"]
    for shade, name in enumerate(names):
        write_images(
            directory / "my images" / name, [np.full((20 + n, 30, 3), 60 * shade + n, np.uint8) for n in range(5)]
        )
    run = invoke_cli(
        "run feat-star --recipe slim --base 2 --steps 2 --base-epochs 1 --no-reference --json", "my images"
    )
    assert sorted(name for task in run["tasks"] for name in task) == sorted(names)
    assert (run["dataset"], run["settings"]["dataset.image_size"]) == ("my images", "32")
    (split,) = directory.glob("mlruns/*/*/artifacts/test_files.json")
    assert [Path(file).parent.name for file in json.loads(split.read_text())] == sorted(names)
    assert "'=1+1," in split.with_name("per_class_counts.csv").read_text(encoding="utf-8")
    assert "Most forgotten" in invoke_cli("analyze", run["run_id"])
    files = [f"my images/{file}" for file in json.loads(split.read_text())]
    hits = [
        Path(row["image"]).parent.name == row["label"] for row in invoke_cli("predict --json", run["run_id"], *files)
    ]
    assert 25 * sum(hits) == run["final_accuracy"]
    assert "Cannot read mlflow.db" in invoke_cli("predict", run["run_id"], "mlflow.db", code=2)


def test_pruning_keeps_downloads_unfinished_runs_and_foreign_files(empty_cache):
    empty_cache()
    invoke_cli(f"run finetune {QUICK} --set recipe.later.lr=1e30", code=1)
    own = [get_cache_directory("data", "my-photos") / "a.png", get_cache_directory("models") / "mine.safetensors"]
    own.append(get_cache_directory("downloads") / "tiny-imagenet-200.zip")
    for file in own:
        file.write_text("mine")
    assert "packed images" in invoke_cli("cache")
    removed = {item["kind"]: item["removed"] for item in invoke_cli("cache --prune --json")}
    assert removed == {"download": False, "packed images": True, "model": True, "unfinished run": False}
    assert [item["kind"] for item in invoke_cli("cache --json")] == ["download", "unfinished run"]
    assert all(file.exists() for file in own)


def test_a_server_that_is_down_is_named(monkeypatch):
    with socket.socket() as unserved:
        unserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unserved.getsockname()[1]}"
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://{address}")
        assert f"Cannot use the MLflow store at {address}" in invoke_cli("compare", code=2)


def test_list_prints_kinds_and_fields():
    assert [entry["name"] for entry in invoke_cli("list add-ons --json")] == ["clad", "cwd"]
    assert [entry["kind"] for entry in invoke_cli("list rad --json")] == ["method", "recipe"]
    assert "method.beta" in invoke_cli("list rad")
    assert "tinyimagenet" in invoke_cli("list")


@pytest.mark.parametrize("separator", [",", ", ", " ", "\n", ",\r\n"])
def test_a_class_order_takes_any_usual_separator(separator):
    plan = invoke_cli(f"run feat-star {QUICK} --dry-run --json --set", f"protocol.order={separator.join('9876543210')}")
    assert plan["tasks"][0] == ["9", "8", "7", "6"]


def test_compare_refuses_a_filter_that_excludes_a_named_run():
    first, second = (invoke_cli(f"run feat-star {QUICK} --no-reference --json --experiment {name}") for name in "ab")
    output = invoke_cli(f"compare {first['run_id']} {second['run_id']} --experiment b", code=2)
    assert f"--experiment or --sweep excludes the named runs {first['run_name']}" in output
    assert (first["settings"]["device"], MlflowClient().get_run(first["run_id"]).data.tags["threads"].isdecimal()) == (
        "cpu",
        True,
    )
