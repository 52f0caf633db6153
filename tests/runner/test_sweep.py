"""Experiment files: the user's, and those that ship."""

import json
import subprocess
from types import SimpleNamespace

import jsonschema
import numpy as np
import pytest
import yaml
from support import QUICK, ROOT, invoke_cli, write_images

from cilx.config.experiment_file import ExperimentFile
from cilx.config.resolve import build_run_config, get_non_default_settings
from cilx.report.published import find_published_figure, load_published_figures
from cilx.results.stored_run import StoredRun
from cilx.tracking.store import Store

pytestmark = pytest.mark.usefixtures("directory")
EXPERIMENTS = ROOT / "experiments"
SWEEP = "dataset: digits\nrecipe: slim\nprotocols: {base: 4, steps: 3}\nbase_epochs: 2\nepochs: 1\nreference: no\n"
ON_CPU = "--device cpu --precision fp32"


def test_a_sweep_skips_finished_runs_and_continues_after_a_failure(directory):
    methods = "methods:\n- {name: finetune, set: {recipe.later.lr: 1e30}}\n- feat-star\n- lucir\nseeds: 0\n"
    text = SWEEP + "grid: {recipe.later.momentum: 9e-1}\n" + methods
    (directory / "table.yaml").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    first, second = (invoke_cli(f"sweep table.yaml {ON_CPU} --json", code=1) for _ in range(2))
    assert [row["status"] for row in first] == ["failed", "finished", "finished"]
    assert first == second
    rows = invoke_cli(f"sweep table.yaml {ON_CPU} --dry-run --json")
    assert [(row["status"], row["base_model"]) for row in rows] == [("unfinished", 1), ("finished", 1), ("finished", 2)]
    assert invoke_cli(f"run feat-star {QUICK} --no-reference --experiment table --json")["run_id"] == first[1]["run_id"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("methods: rad\nsedes: [1]", "line 8: Unknown key 'sedes'. Did you mean 'seeds'?"),
        ("methods: rad\nepochs: 3", "line 8: the key 'epochs' is given twice"),
        ("methods: rad\nseeds: [1, x]", "line 8: seeds: Input should be a valid integer"),
        ("methods:\n- rad\n- fetrill", "line 9 (fetrill): Unknown method 'fetrill'"),
        ("methods: rad\nset:\n  method.bta: 2", "line 9 (rad): Unknown setting 'method.bta'"),
        ("methods: [rad", "line 7"),
        ("methods: {name: rad, recipe: slm}", "line 7 (rad): Unknown recipe 'slm'"),
    ],
)
def test_an_invalid_experiment_file_is_refused_with_its_line_number(text, message, directory):
    (directory / "bad.yaml").write_text(SWEEP + text)
    assert message in invoke_cli("sweep bad.yaml", code=2)
    assert not (directory / "mlflow.db").exists()


def test_protocols_may_name_data_sets_and_the_dataset_flag_filters_them(directory):
    for name in "abcd":
        write_images(directory / "mine" / name, np.random.default_rng(0).integers(0, 256, (5, 9, 9, 3), np.uint8))
    protocols = "protocols: [{dataset: digits, base: 4, steps: 3}, {dataset: mine, base: 2, steps: 2}]"
    (directory / "two.yaml").write_text(f"name: null\ndata: ~\nmethods: rad\nrecipe: slim\nseeds: [0, 1]\n{protocols}")
    rows = invoke_cli("sweep two.yaml --dry-run --json")
    assert [(row["dataset"], row["seed"], row["base_model"]) for row in rows] == [
        ("digits", 0, 1),
        ("mine", 0, 2),
        ("digits", 1, 3),
        ("mine", 1, 4),
    ]
    assert [row["dataset"] for row in invoke_cli("sweep two.yaml --dataset mine --dry-run --json")] == ["mine"] * 2
    assert "Did you mean 'digits'" in invoke_cli("sweep two.yaml --dataset digit", code=2)
    (directory / "none.yaml").write_text("methods: rad")
    assert "give `dataset`" in invoke_cli("sweep none.yaml", code=2)


@pytest.mark.parametrize(
    ("flags", "message"), [("--ray 127.0.0.1:1", "cannot share a SQLite file"), ("--gpus-per-run 0.5", "need --ray")]
)
def test_invalid_ray_options_are_refused_before_ray_starts(flags, message, directory, monkeypatch):
    monkeypatch.setattr("cilx.cluster.connection.find_spec", lambda name: True)
    (directory / "one.yaml").write_text(SWEEP + "methods: rad")
    assert message in invoke_cli(f"sweep one.yaml {flags}", code=2)
    assert not (directory / "mlflow.db").exists()


@pytest.mark.parametrize(("version", "message"), [((3, 14), "pip install"), ((3, 15), "no build for Python 3.15")])
def test_the_error_for_missing_ray_names_the_cause(version, message, directory, monkeypatch):
    monkeypatch.setattr("cilx.cluster.connection.find_spec", lambda name: None)
    monkeypatch.setattr("cilx.cluster.connection.sys", SimpleNamespace(version_info=version))
    (directory / "one.yaml").write_text(SWEEP + "methods: rad")
    assert message in invoke_cli("sweep one.yaml --ray local", code=2)


def test_the_schema_is_current_and_rejects_invalid_files():
    schema = json.loads((EXPERIMENTS / "schema.json").read_text())
    assert schema == json.loads(invoke_cli("schema"))
    validator = jsonschema.Draft202012Validator(schema)
    for path in EXPERIMENTS.rglob("*.yaml"):
        validator.validate(yaml.safe_load(path.read_text()))
    for bad in ({"sedes": 1}, {"seeds": [-1]}, {"methods": [{"with": "clad"}]}, {"protocols": {"step": 3}}):
        assert not validator.is_valid({"dataset": "digits", "methods": "rad"} | bad)


def make_stored_run(config):
    """The run that `config` would be on the complete data."""
    dataset = config.build_dataset()
    name = dataset.info.name
    notes = [*dataset.notes, *["pretrained backbone"] * config.backbone.component.is_pretrained(config.backbone.spec)]
    label = f"{name} ({notes[0]})" if notes else name
    sizes = tuple(config.build_protocol().sizes(dataset.statistics.classes))
    changes = json.loads(json.dumps(get_non_default_settings(config)))
    return StoredRun("", "", "FINISHED", config.method_name, name, label, sizes, {}, {}, non_default_settings=changes)


def test_the_shipped_experiments_are_valid_and_cover_every_published_figure():
    matched = set()
    for path in EXPERIMENTS.rglob("*.yaml"):
        configs = [entry.config for entry in ExperimentFile(path).list_entries()]
        assert len({str(config.to_settings()) for config in configs}) == len(configs) > 0, path
        figures = [find_published_figure(make_stored_run(config)) for config in configs]
        assert not any(figures) or "slim" not in {config.recipe_name for config in configs}, path
        matched |= {id(figure) for figure in figures if figure}
    assert [figure for figure in load_published_figures() if id(figure) not in matched] == []


@pytest.mark.parametrize(
    ("method", "recipe", "settings", "expected"),
    [
        ("rad", None, {}, 65.3),
        ("rad", "rad", {"method.beta": "1.0", "recipe.later.epochs": 30}, 65.3),
        ("rad", None, {"recipe.later.epochs": 29}, None),
        ("rad", None, {"protocol.order_seed": 7}, None),
        ("rad", None, {"backbone.name": "resnet18-slim"}, None),
        ("lucir", None, {}, 60.43),
        ("lucir", None, {"memory.per_class": 0}, 41.1),
        ("lucir", "rad", {}, None),
        ("pass", None, {}, 61.8),
        ("pass", "rad", {}, None),
        ("ewc", "rad", {}, None),
    ],
)
def test_a_published_figure_needs_the_same_settings(method, recipe, settings, expected):
    overrides = {"protocol.base": 50, "protocol.steps": 10} | settings
    figure = find_published_figure(
        make_stored_run(build_run_config(method, "cifar100", recipe=recipe, overrides=overrides))
    )
    assert (figure and figure.metrics["avg_incremental_accuracy"]) == expected


def test_a_sweep_repeated_under_a_time_limit_ends_with_the_unlimited_numbers(directory, empty_cache):
    (directory / "two.yaml").write_text(
        SWEEP.replace("no", "yes").replace("steps: 3", "steps: 1") + "methods: [rad, icarl]"
    )
    (directory / "unlimited.yaml").write_text((directory / "two.yaml").read_text())
    expected = invoke_cli(f"sweep unlimited.yaml {ON_CPU} --json")
    empty_cache()
    statuses = []
    while ["finished"] * 2 not in statuses:
        rows = invoke_cli(f"sweep two.yaml {ON_CPU} --time-limit 1e-9 --json")
        statuses.append([row["status"] for row in rows])
        assert len(statuses) < 30
        if len(statuses) == 1:
            assert [run.status for run in Store().list_runs("two")] == ["KILLED"]
    assert statuses[0] == ["unfinished"] * 2
    assert ["finished", "unfinished"] in statuses
    for key in ("accuracy_matrix", "joint_gap"):
        assert [row[key] for row in rows] == [row[key] for row in expected]
    assert len(Store().list_runs("two")) == 2
    assert "positive number of minutes" in invoke_cli("sweep two.yaml --time-limit 0", code=2)


def test_merge_keys_work_and_shared_exemplars_apply_to_methods_that_keep_any(directory):
    methods = "methods:\n- feat-star\n- &first {name: icarl, set: {method.weight: 2}}\n- {<<: *first, name: lwf}\n"
    (directory / "merged.yaml").write_text(SWEEP + "exemplars: 10\n" + methods)
    configs = [entry.config for entry in ExperimentFile(directory / "merged.yaml").list_entries()]
    assert [(config.method_name, config.memory.per_class) for config in configs] == [
        ("feat-star", 0),
        ("icarl", 10),
        ("lwf", 10),
    ]
    assert configs[2].method.spec.weight == 2


def test_nested_yaml_aliases_are_refused_before_they_expand(directory):
    lines = ["a0: &a0 x", *(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 10)}]" for n in range(1, 10))]
    (directory / "aliases.yaml").write_text("\n".join(lines))
    assert "expands to more than 100,000 values" in invoke_cli("sweep aliases.yaml", code=2)


def test_run_names_show_the_grid_value_and_runs_store_their_provenance(directory):
    grid = "grid: {method.distance: [cosine, euclidean], recipe.base.lr: 0.1}\nmethods: feat-star"
    (directory / "grid.yaml").write_text(SWEEP + grid)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["commit", "--allow-empty", "--message=test"]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    rows = invoke_cli(f"sweep grid.yaml {ON_CPU} --json")
    assert [row["run_name"].split("-t3-")[1][:-7] for row in rows] == [
        "distance=cosine-seed0",
        "distance=euclidean-seed0",
    ]
    assert invoke_cli("show --json", rows[1]["run_name"])["run_id"] == rows[1]["run_id"]
    run = Store().client.get_run(rows[0]["run_id"])
    assert (
        run.data.tags["mlflow.source.git.commit"]
        == subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    )
    assert all(run.data.tags[key] for key in ("mlflow.user", "mlflow.source.name", "cilx.command"))
    (dataset_input,) = run.inputs.dataset_inputs
    assert (dataset_input.dataset.name, dataset_input.dataset.digest) == ("digits", rows[0]["settings"]["data_digest"])
