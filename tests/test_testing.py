"""Each contract check fails on a method that violates it."""

import pytest
from support import invoke_cli, write_plugin

TEMPLATE = """
import random

@catalog.method("broken")
class Broken(Finetune):
{}
"""
VIOLATIONS = {
    "graph capture": "def loss(self, batch):\n    batch.labels.max().item()\n    return super().loss(batch)",
    "exact resume": "def loss(self, batch):\n    return {'ce': random.random() * batch.logits.square().mean()}",
    "frozen networks": "frozen = True",
    "batch independence": "def classify(self, features):\n    return super().classify(features - features.mean(0))",
    "image access": """def make_training_stage(self, task, **options):
    stolen = task.data.select_indices(torch.arange(72), torch.zeros(72, dtype=torch.long))
    return super().make_training_stage(task, data=task.data + stolen[: 72 * task.index], **options)""",
}


@pytest.mark.parametrize("check", VIOLATIONS)
def test_check_names_the_violated_rule(check, directory, monkeypatch):
    body = "\n".join(f"    {line}" for line in VIOLATIONS[check].splitlines())
    write_plugin(directory, monkeypatch, TEMPLATE.format(body))
    assert invoke_cli("check broken --plugin my_plugin.py --json", code=1)[check]


def test_check_passes_a_correct_method_with_an_addon(directory):
    assert invoke_cli("check lucir --with clad").count("passed") == 7
    assert not list(directory.iterdir())
