"""Which changes of code make a new run, and `--reuse-runs`."""

import json
import shutil
import subprocess
import sys

import pytest
from support import QUICK, ROOT, invoke_cli, write_plugin

from cilx.cache.keys import hash_syntax

pytestmark = pytest.mark.usefixtures("directory")
RUN = f"run scaled {QUICK} --no-reference --plugin my_plugin.py"
PLUGIN = """
def interrupt():
    raise KeyboardInterrupt

@catalog.method("scaled")
class Scaled(Finetune):
    def plan(self, task):
        if task.index == 2 and STOP:
            yield Compute("interrupt", interrupt)
        yield from super().plan(task)
"""
SOURCE = """
def f(x: int = 0):
    "Text."
    if x:
        raise E("Text")
    return g(f"{x!r}", description="a") * 2.0
"""
PRINT_KEYS = """
import json, pathlib, cilx
from cilx.config.resolve import build_run_config
from cilx.data.packing import _get_cache_entry
from cilx.runner.plan import plan_run
from cilx.runner.sweep import get_base_model
assert pathlib.Path.cwd() in pathlib.Path(cilx.__file__).parents
plan = plan_run(build_run_config("rad", "digits", recipe="slim"))
dataset = plan.config.build_dataset()
print(json.dumps([plan.identity, get_base_model(plan).path.name, _get_cache_entry(dataset, dataset.locate(None))[1]]))
"""


@pytest.mark.parametrize(
    ("old", "new", "is_equal"),
    [
        ("Text", "Other text", True),
        ("    if x:", "    # A comment.\n\n    if (x):", True),
        ('"a"', '"b"', True),
        ("= 0", "= None", False),
        ("= 0", "= False", False),
        ("2.0", "2", False),
        ("raise E", "raise F", False),
        ("!r", "!s", False),
    ],
)
def test_the_syntax_digest_ignores_only_what_cannot_change_a_number(old, new, is_equal):
    assert (hash_syntax(SOURCE.replace(old, new).encode()) == hash_syntax(SOURCE.encode())) == is_equal


def test_the_syntax_digest_is_the_same_on_every_python_version():
    assert hash_syntax(b"import a\nfrom b import c\nclass D: pass\n" + SOURCE.encode()) == "e2851782ea66"


def test_comments_in_every_file_keep_runs_models_and_data_and_a_changed_loss_does_not(directory):
    for source, name in (("cilx", "cilx"), ("registry", "cilx_registry")):
        shutil.copytree(ROOT / source, directory / name, ignore=shutil.ignore_patterns("*.pyc"))

    def get_keys():
        return json.loads(subprocess.run([sys.executable, "-B", "-c", PRINT_KEYS], capture_output=True).stdout)

    original = get_keys()
    for file in directory.rglob("*.py"):
        file.write_text(f"# A comment.\n{file.read_text()}" + "UNUSED = 1\n" * (file.name == "errors.py"))
    assert get_keys() == original
    objectives = directory / "cilx" / "nn" / "objectives.py"
    objectives.write_text(objectives.read_text().replace("/ self.temperature", "* self.temperature"))
    assert [new == old for new, old in zip(get_keys(), original, strict=True)] == [False, False, True]


def test_other_code_is_named_and_reuse_runs_resumes_and_keeps_its_runs(directory, monkeypatch):
    write_plugin(directory, monkeypatch, PLUGIN + "STOP = True")
    invoke_cli(RUN, code=130)
    write_plugin(directory, monkeypatch, PLUGIN + "STOP = False")
    assert "with 2 tasks done" in invoke_cli(f"{RUN} --reuse-runs")
    resumed = invoke_cli(f"{RUN} --reuse-runs --json")
    assert invoke_cli(f"{RUN} --reuse-runs --set recipe.later.lr=0.002 --experiment cilx --json") != resumed
    message = " ".join(invoke_cli(RUN).split())
    assert "differs in the code or version of my_plugin. Starting a new run; pass --reuse-runs to keep" in message
    fresh = invoke_cli(f"{RUN} --json")
    assert fresh["run_id"] != resumed["run_id"]
    assert fresh["accuracy_matrix"] == resumed["accuracy_matrix"]
    assert "my_plugin" in invoke_cli("compare --format json")[0]["notes"][0]
