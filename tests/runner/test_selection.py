"""Labels and `select` in experiment files, and a sweep's closing table."""

import json
from pathlib import Path
from statistics import fmean

import pytest
from mlflow import MlflowClient
from support import ROOT, invoke_cli

from cilx.config.experiment_file import ExperimentFile
from cilx.results.stored_run import StoredRun
from cilx.runner.selection import execute_sweep
from cilx.runner.sweep import RunOutcome

pytestmark = pytest.mark.usefixtures("directory")
SWEEP = f"""\
dataset: digits
recipe: slim
plugins: {ROOT / "tests" / "fixtures" / "narrow_backbone.py"}
backbone: resnet18-narrow
base_epochs: 1
reference: false
"""
ON_CPU = "--device cpu --precision fp32"
AVERAGE = "avg_incremental_accuracy"


def sweep_with_scores(text, get_result):
    """Sweep without training. `get_result` maps a config to a validation score, or to a failed outcome's fields."""
    Path("table.yaml").write_text(SWEEP + text)
    test_configs = []

    def execute(file):
        outcomes = []
        for seed in file.seeds:
            for entry in file.list_entries():
                config = entry.config.model_copy(update={"seed": seed})
                result = get_result(config) if config.dataset.spec.holdout else test_configs.append(config) or 0
                run = StoredRun("", "", "FINISHED", "", "", "", (), {}, {AVERAGE: result})
                outcomes.append(RunOutcome("", **result) if isinstance(result, dict) else RunOutcome("", (run, None)))
        return outcomes

    return execute_sweep(ExperimentFile(Path("table.yaml")), execute), test_configs


def test_the_winner_has_the_best_mean_over_seeds_protocols_and_class_orders():
    text = "methods: rad\nseeds: [0, 1]\nprotocols: [{base: 4, steps: 2}, {base: 4, steps: 3}]\n"
    text += "grid: {protocol.order_seed: [1, 2]}\nselect: {method.beta: [1, 2, 3]}"

    def get_score(config):
        is_first = (config.seed, config.protocol.spec.steps, config.protocol.spec.order_seed) == (0, 2, 1)
        return {1: 70 if is_first else 40, 2: 50, 3: 50}[config.method.spec.beta]

    outcomes, configs = sweep_with_scores(text, get_score)
    assert [config.method.spec.beta for config in configs] == [2] * 8
    assert outcomes[-1].selection.model_dump() == {
        "settings": {"method.beta": "2"},
        "validation_accuracy": 50,
        "candidate_count": 3,
    }


def test_each_method_and_each_value_of_the_grid_has_its_own_winner():
    text = "grid: {recipe.later.epochs: [1, 2]}\nmethods:\n- feat-star\n- {name: rad, select: {method.beta: [1, 2]}}\n"
    text += "- {name: lucir+clad, select: {clad.eta: [2, 1]}}"

    def get_score(config):
        settings = config.to_settings()
        return int(settings.get("method.beta", settings.get("clad.eta")) == config.recipe.later.epochs)

    chosen = [config.to_settings() for config in sweep_with_scores(text, get_score)[1]]
    assert [(item["recipe.later.epochs"], item.get("clad.eta", item.get("method.beta"))) for item in chosen] == [
        (1, None),
        (2, None),
        *[(1, 1), (2, 2)] * 2,
    ]


@pytest.mark.parametrize(
    ("failure", "expected_betas", "expected_status"),
    [
        ({"error": "not finite", "diverged": True}, [2, 2], None),
        ({"error": "out of memory"}, [], "failed"),
        ({"stopped": True}, [], "unfinished"),
    ],
)
def test_a_diverged_candidate_loses_and_a_missing_one_blocks_the_choice(failure, expected_betas, expected_status):
    def get_result(config):
        return 10 if config.method.spec.beta == 2 else failure if config.seed else 99

    outcomes, configs = sweep_with_scores("methods: rad\nseeds: [0, 1]\nselect: {method.beta: [1, 2]}", get_result)
    assert ([config.method.spec.beta for config in configs], len(outcomes)) == (expected_betas, 6)
    assert (None if outcomes[-1].finished else outcomes[-1].to_row()["status"]) == expected_status


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("select: {method.bta: [1, 2]}", "line 8 (rad method.bta=1 (validation)): Unknown setting"),
        ("select: {protocol.order_seed: [1, 2]}", "line 8: select: protocol.order_seed changes the problem"),
        ("select: {method.beta: [1, 2]}\nvalidate: true", "line 8: `select` ends on the test split"),
        ("select: {method.beta: [1, 2]}\nset: {dataset.holdout: 0.2}", "line 8: `select` ends on the test split"),
        ("select: {method.beta: [1, 2]}\ngrid: {method.beta: 3}", "line 8: method.beta is also under `grid`"),
        ("select: {method.beta: []}", "line 8: select.method.beta"),
    ],
)
def test_an_invalid_selection_is_refused_with_its_line_number(text, message, directory):
    (directory / "bad.yaml").write_text(f"{SWEEP}methods: rad\n{text}")
    assert message in invoke_cli("sweep bad.yaml", code=2)
    assert not (directory / "mlflow.db").exists()


def test_a_sweep_selects_on_validation_images_tests_the_winner_and_records_it(directory, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    text = f"{SWEEP}protocols: {{base: 8, steps: 1}}\ngrid: {{protocol.order_seed: [1, 2]}}\n"
    text += "methods: {name: feat-star, label: Feat*, select: {method.distance: [cosine, euclidean]}}"
    (directory / "my table.yaml").write_text(text)
    statuses = [row["status"] for row in invoke_cli(f"sweep {ON_CPU} --dry-run --json", "my table.yaml")]
    assert statuses == ["new"] * 4 + ["unknown"] * 2
    rows = invoke_cli(f"sweep {ON_CPU} --json", "my table.yaml")
    assert [row["settings"]["dataset.holdout"] for row in rows] == ["0.1"] * 4 + ["0.0"] * 2
    scores = {
        distance: fmean(row[AVERAGE] for row in rows[:4] if row["settings"]["method.distance"] == distance)
        for distance in ("cosine", "euclidean")
    }
    winner = max(scores, key=scores.get)
    assert [row["settings"]["method.distance"] for row in rows[4:]] == [winner] * 2
    path = MlflowClient().download_artifacts(rows[4]["run_id"], "selection/candidates.json")
    assert [candidate["validation_accuracy"] for candidate in json.loads(Path(path).read_text())] == [*scores.values()]

    # A new label renames the finished runs. Their class orders are repetitions of one row.
    (directory / "my table.yaml").write_text(text.replace("Feat*", "NCM"))
    closing_table = invoke_cli(f"sweep {ON_CPU}", "my table.yaml").rpartition("\ndigits\n")[2]
    assert [line.split()[1] for line in closing_table.splitlines() if line.startswith("NCM ")] == ["2"]
    assert f"NCM: method.distance={winner} was selected on validation images, among 2 candidates." in closing_table
    (record,) = invoke_cli("compare --format json --sweep", "my table.yaml")
    assert (record["label"], record["selection"]) == ("NCM", rows[4]["selection"])
    assert set(record["run_ids"]) == {row["run_id"] for row in rows[4:]}
    assert (record["backbone_passes"], record["parameter_count"]) == (1, rows[4]["parameter_count"])
