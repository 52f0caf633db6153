"""The Python API, and what can be done with a trained model."""

import json
import linecache
import re
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from support import QUICK, invoke_cli, load_digit_subset, write_images

from cilx import api, catalog
from cilx.cache import keys as code_keys
from cilx.errors import UserError

pytestmark = pytest.mark.usefixtures("directory")
OPTIONS = {"recipe": "slim", "base": 4, "steps": 3, "base_epochs": 2, "epochs": 1, "device": "cpu", "precision": "fp32"}
CELL = """
import torch
from functools import cache
from cilx import catalog
from cilx.engine.method import Method
from cilx.nn.losses import local_cross_entropy

WEIGHTS, UNUSED = torch.tensor([1.0]), 1

@cache
def first():
    return 0

def weighted(loss, depth=0):
    return weighted(loss, 0) if depth in {"a", "b"} else WEIGHTS[first()] * loss

@catalog.method("from-a-cell")
class FromCell(Method):
    class Spec(Method.Spec):
        unused: int = 1

    distils = False

    def grow(self, task):
        super().grow(task)

    def loss(self, batch):
        return {"ce": weighted(local_cross_entropy(batch.logits, batch.labels, 0))}
"""
# cilx is hidden, as on a machine that has only the model's requirements.
LOADER = """
import json, sys, pathlib, importlib.metadata
sys.meta_path[:] = [finder for finder in sys.meta_path if "cilx" not in repr(finder)]
importlib.metadata.entry_points = lambda **selection: importlib.metadata.EntryPoints()
import mlflow.pyfunc, pandas
images = [path.read_bytes() for path in sorted(pathlib.Path("images").iterdir(), key=lambda path: int(path.stem))]
model = mlflow.pyfunc.load_model("model")
labels = model.predict(pandas.DataFrame({"image": images}))
print(json.dumps(labels))
import base64
from mlflow.pyfunc.scoring_server import invocations
texts = [base64.b64encode(image).decode() for image in images[::40]]
rows = [{"image": text} for text in texts]
for body in ({"dataframe_records": rows}, {"instances": rows}, {"inputs": rows}, {"inputs": {"image": texts}}):
    response = invocations(json.dumps(body), "application/json", model, model.metadata.get_input_schema())
    assert json.loads(response.response)["predictions"] == labels[::40], body
assert pathlib.Path("model").absolute() in pathlib.Path(sys.modules["cilx"].__file__).absolute().parents
"""


def run_on_digits(method, **options):
    return api.run(method, "digits", **OPTIONS, **{"reference": False, "quiet": True} | options)


def compute_accuracy(predicted):
    return 100 * np.mean(
        [name == str(label) for name, label in zip(predicted, load_digit_subset().test.labels, strict=True)]
    )


@pytest.fixture
def notebook(monkeypatch):
    """Call it to run a cell."""
    monkeypatch.setattr(catalog.method, "_components", catalog.method.list_components())
    scope = {"__name__": "__main__"}

    def run_cell(code, has_source=True):
        # As IPython makes a cell's source available.
        name = f"<cell-{hash(code)}>"
        monkeypatch.setitem(linecache.cache, name, (len(code), None, code.splitlines(keepends=True), name))
        exec(compile(code, name if has_source else "<string>", "exec"), scope)
        return scope["FromCell"]

    return run_cell


def test_the_api_and_the_commands_share_their_runs(directory):
    trained = run_on_digits("rad", settings={"method": {"beta": 2}})
    printed = invoke_cli(f"run rad {QUICK} --no-reference --set method.beta=2 --json")
    assert (trained.run_id, trained.accuracy_matrix) == (printed["run_id"], printed["accuracy_matrix"])
    assert api.load(trained.name).metrics["forgetting"] == printed["forgetting"]
    assert api.compare(api.runs()).rows == invoke_cli("compare --format json")
    assert api.compare([trained])._repr_html_() + "\n" == invoke_cli("compare --format html")
    assert "Saved 2 figures" in invoke_cli("compare --plots figures")


def test_the_documented_python_runs(directory):
    page = (Path(__file__).parents[1] / "docs" / "python.md").read_text(encoding="utf-8")
    scope = {}
    exec(page.split("```python\n")[1].split("```")[0], scope)
    assert [row["n"] for row in scope["report"].rows] == [2]


def test_features_come_with_labels_and_the_runs_own_predictions(directory):
    trained = run_on_digits("feat-star")
    invoke_cli(f"features {trained.name} test.npz")
    saved = np.load("test.npz")
    assert saved["features"].shape == (364, 128)
    assert 100 * np.mean(saved["labels"] == saved["predictions"]) == pytest.approx(trained.accuracy[-1])
    assert saved["class_names"][saved["labels"]].tolist() == list(map(str, load_digit_subset().test.labels))
    first = trained.features(task=0)
    right = (first["labels"] == first["predictions"])[first["tasks"] == 0]
    assert 100 * right.mean() == pytest.approx(trained.accuracy[0])
    assert len(trained.features("train")["labels"]) == 1433
    assert "those of tasks 0, 1, 2, 3" in invoke_cli(f"features {trained.name} x.npz --task 4", code=2)


def test_features_of_own_images_need_the_same_images(directory):
    pixels = np.random.default_rng(0).integers(0, 256, (4, 6, 9, 9, 3), np.uint8)
    for name, images in zip(("=1+1", "b", "c", "d"), pixels, strict=True):
        write_images(directory / "mine" / name, images)
    trained = api.run("feat-star", directory / "mine", **OPTIONS | {"base": 2, "steps": 1}, reference=False)
    assert "=1+1" in trained.features(data="mine")["class_names"]
    with pytest.raises(UserError, match="Pass --data with their directory"):
        trained.features()
    write_images(directory / "mine" / "b", pixels[0])
    with pytest.raises(UserError, match="not the images"):
        trained.features(data="mine")


def test_an_exported_plug_in_gives_the_final_accuracy_in_a_process_without_cilx(directory, monkeypatch):
    monkeypatch.setattr(catalog.method, "_components", catalog.method.list_components())
    monkeypatch.syspath_prepend(directory)
    (directory / "exported_method.py").write_text(CELL)
    trained = api.load(
        invoke_cli(f"run from-a-cell {QUICK} --no-reference --plugin exported_method.py --json")["run_id"]
    )
    test = load_digit_subset().test
    write_images(directory / "images", test.pixels[test.order])
    invoke_cli(f"export {trained.name} model")
    assert "not an empty directory" in invoke_cli(f"export {trained.name} images", code=2)
    (directory / "exported_method.py").unlink()
    loaded = subprocess.run([sys.executable, "-c", LOADER], stdout=subprocess.PIPE, check=True)
    assert json.loads(loaded.stdout) == trained.predict(test.pixels[test.order])
    assert compute_accuracy(json.loads(loaded.stdout)) == pytest.approx(trained.metrics["final_accuracy"])
    with pytest.raises(UserError, match=re.escape("[H, W, 3] uint8, not [8, 8, 3] float64")):
        trained.predict(test.pixels[:1] / 255)


@pytest.mark.parametrize(
    ("old", "new", "same"),
    [
        ("import torch\n", "import torch\n\n# Moved down.\n", True),
        ("[1.0]), 1", "[1.0]), 2", True),
        ("[1.0]", "[2.0]", False),
        ("] * loss", "] + loss", False),
        ("return 0", "return -1", False),
        ("labels, 0)", "labels, 1)", False),
        ("distils = False", "distils = True", False),
    ],
)
def test_a_notebook_class_digest_covers_every_global_that_it_reads(old, new, same, notebook):
    before = code_keys.compute_code_digest(notebook(CELL))
    assert old in CELL
    assert (code_keys.compute_code_digest(notebook(CELL.replace(old, new))) == before) == same


def test_an_edited_cell_gives_a_new_run_and_an_unchanged_one_its_old_run(notebook):
    ids = []
    for code in (CELL, CELL, CELL.replace("[1.0]", "[2.0]")):
        notebook(code)
        ids.append(run_on_digits("from-a-cell").run_id)
    assert ids[0] == ids[1] != ids[2]
    with pytest.raises(UserError, match="Move it to a module"):
        api.load(ids[2]).export("model")
    with pytest.raises(UserError, match="'rad' is taken"):
        notebook(CELL.replace("from-a-cell", "rad"))
    notebook(CELL).loss.__globals__["WEIGHTS"] = threading.Lock()
    with pytest.raises(UserError, match="cannot be hashed"):
        run_on_digits("from-a-cell")


def test_a_class_without_source_is_never_reused(notebook):
    notebook(CELL, has_source=False)
    first, second = (run_on_digits("from-a-cell") for _ in range(2))
    assert first.run_id != second.run_id
    assert first.features()["features"].shape == (364, 128)


def test_a_file_edited_after_its_import_is_refused(directory, monkeypatch):
    monkeypatch.setattr(catalog.method, "_components", catalog.method.list_components())
    monkeypatch.setattr(code_keys, "_module_cache", {})
    monkeypatch.syspath_prepend(directory)
    (directory / "edited_method.py").write_text(CELL)
    __import__("edited_method")
    (directory / "edited_method.py").write_text(CELL.replace("[1.0]", "[2.0]"))
    with pytest.raises(UserError, match="has changed since it was imported"):
        run_on_digits("from-a-cell")
