import inspect
import re
import runpy

import pytest
import timm
from support import ROOT, filter_state_dict, invoke_cli, state_dicts_equal, write_plugin

import cilx
from cilx import catalog
from cilx.config.describe import describe_components
from cilx.inference.predictor import Predictor
from cilx.results.names import split_method_name


@pytest.mark.parametrize("name", [*catalog.method.list_components(), *catalog.addon.list_components()])
def test_every_method_has_a_page_with_its_current_fields(name):
    page = (ROOT / "docs" / "methods" / f"{name}.md").read_text(encoding="utf-8")
    fields = [field for field in describe_components(name)[0][0]["fields"] if not field["path"].startswith("memory.")]
    documented = re.findall(r"^\| `(\w+\.\w+)` \| `(.*?)` \|", page, re.MULTILINE)
    assert documented == [(field["path"], field["default"]) for field in fields]


def test_documentation_links_resolve():
    for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page}: {target}"


def test_the_results_page_is_the_ledgers_and_accounts_for_every_method():
    ledger = runpy.run_path(ROOT / "experiments" / "ledger.py")
    assert ledger["PAGE"].read_text(encoding="utf-8") == ledger["format_page"]()
    assert ledger["REPRODUCTIONS"].read_text(encoding="utf-8") == ledger["format_reproductions"]()
    named = {
        name for cell in re.findall(r"`([a-z0-9+-]+)`", ledger["format_page"]()) for name in split_method_name(cell)
    }
    assert named >= {*catalog.method.list_components(), *catalog.addon.list_components()}


def test_the_plugin_reference_has_every_exported_name_with_its_current_parameters():
    page = (ROOT / "docs" / "plugin-api.md").read_text(encoding="utf-8")
    assert [name for name in cilx.__all__ if not re.search(rf"(`@?|### ){name}\b", page)] == []
    checked_count = 0
    for heading, section in re.findall(r"(?ms)^##+ ([^\n]*)\n(.*?)(?=^##|\Z)", page):
        owner = getattr(cilx, heading, cilx)
        for name, arguments in re.findall(r"(?m)^\| `(\w+)\((.*?)\)` \|", section):
            parameters = [key for key in inspect.signature(getattr(owner, name)).parameters if key != "self"]
            assert ", ".join(parameters) == arguments, f"{heading}.{name}"
            checked_count += 1
        for name in re.findall(r"(?m)^\| `(\w+)` \|", section) if owner is not cilx else ():
            assert hasattr(owner, name) or name in owner.__dataclass_fields__, f"{heading}.{name}"
    assert checked_count > 40


@pytest.mark.slow
def test_the_adapter_tutorial_learns_and_leaves_its_pretrained_backbone_unchanged(directory, monkeypatch):
    page = (ROOT / "docs" / "own-adapter.md").read_text(encoding="utf-8")
    code, command = (page.split(f"```{language}\n")[1].split("```")[0] for language in ("python", "sh"))
    assert re.findall(r"(?m)^(?:from|import) (cilx\S*)", code) == ["cilx"]
    write_plugin(directory, monkeypatch, "", "my_adapter")
    (directory / "my_adapter.py").write_text(code)
    run = invoke_cli(f"{command.removeprefix('cilx')} --json")
    assert min(run["accuracy_matrix"][-1]) > 30  # Chance is 10.
    (path,) = directory.glob("mlruns/*/*/artifacts/checkpoints/task-003.safetensors")
    pretrained = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).state_dict()
    assert state_dicts_equal(filter_state_dict(Predictor(path, "cpu").model.state_dict(), "backbone.net."), pretrained)
    assert "FAILED" not in invoke_cli(re.search(r"`cilx (check adapter .*?)`", page)[1])
