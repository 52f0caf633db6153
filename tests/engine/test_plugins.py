"""A plug-in's mistakes end in an error that names them, never in a wrong number."""

import pytest
import torch
from mlflow import MlflowClient
from support import QUICK, invoke_cli, load_tiny_digits, make_config, make_tiny_config, make_trainer, write_plugin

from cilx import Addon, api, catalog
from cilx.errors import DivergedError, UserError

pytestmark = pytest.mark.usefixtures("directory")
RUN = f"{QUICK} --no-reference --plugin my_plugin.py"
MEANS = """
@catalog.method("means")
class Means(Method):
    def build(self):
        {build}

    def plan(self, task):
        if task.index == 0:
            yield self.make_training_stage(task)
        yield Compute("means", lambda: self.add(task.data.map(self.embed), task.data.labels))

    def add(self, features, labels):
        new = torch.stack([features[labels == label].mean(0) for label in labels.unique()])
        {add}

    def classify(self, features):
        return -torch.cdist(features, {means})
"""
APPEND = "self.means = torch.cat([self.means, new])"
BUFFER_MEANS = MEANS.format(build="self.register_buffer('means', torch.empty(0, 128))", add=APPEND, means="self.means")
ADDON = """
@catalog.addon("extra")
class Extra(Addon):
    def loss(self, batch):
        return {"NAME": batch.features.square().mean()}
"""
PROMPT = """
@catalog.method("prompt")
class Prompt(Method):
    def build(self):
        self.prompt = torch.nn.Parameter(torch.zeros(3, 1, 1))

    def plan(self, task):
        yield self.make_training_stage(task, trainable=[self.prompt, self.head])

    def embed(self, images):
        return super().embed(images + self.prompt)

    def loss(self, batch):
        return {"prompted": F.cross_entropy(self.head(self.embed(batch.images)), batch.labels)}
"""


@pytest.mark.parametrize(
    ("build", "add", "means"),
    [
        ("self.means = torch.empty(0, 128)", APPEND, "self.means"),
        ("self.register_buffer('means', torch.empty(0, 128), persistent=False)", APPEND, "self.means"),
        ("self.means = []", "self.means += list(new.numpy())", "torch.stack(list(map(torch.tensor, self.means)))"),
        ("self.means = []", "self.means += new.tolist()", "torch.tensor(self.means)"),
    ],
)
def test_state_outside_the_checkpoint_is_named_after_the_first_task(build, add, means, directory, monkeypatch):
    write_plugin(directory, monkeypatch, MEANS.format(build=build, add=add, means=means))
    output = invoke_cli(f"run means {RUN}", code=2)
    assert "would lose: means" in output
    assert "Task  1" not in output


def test_predict_refuses_an_edited_plugin_and_accepts_the_stored_copy(directory, monkeypatch):
    write_plugin(directory, monkeypatch, BUFFER_MEANS)
    run_id = invoke_cli(f"run means {RUN} --json")["run_id"]
    (stored,) = directory.glob("mlruns/*/*/artifacts/source/my_plugin.py")
    assert stored.read_text() == (directory / "my_plugin.py").read_text()
    command = f"features {run_id} features.npz --plugin my_plugin.py"
    write_plugin(directory, monkeypatch, BUFFER_MEANS.replace("-torch.cdist", "torch.cdist"))
    assert "code in my_plugin has changed" in invoke_cli(command, code=2)
    assert "code in my_plugin has changed" in invoke_cli(f"export {run_id} model --plugin my_plugin.py", code=2)
    assert "Wrote" in invoke_cli(f"{command} --allow-code-changes")
    write_plugin(directory, monkeypatch, BUFFER_MEANS + "# A comment.\n")
    assert "Wrote" in invoke_cli(command)


def test_task_0_trains_only_what_a_method_lists_on_a_pretrained_backbone(directory, monkeypatch):
    write_plugin(directory, monkeypatch, PROMPT)
    assert "backbone is not pretrained" in invoke_cli(f"run prompt {RUN}", code=2)
    trainer = make_trainer(make_tiny_config("prompt"), load_tiny_digits())
    monkeypatch.setattr(trainer.model.backbone, "is_pretrained", lambda spec: True)
    monkeypatch.setattr(trainer, "check_saved_state", lambda: None)
    weights = {name: tensor.clone() for name, tensor in trainer.model.backbone.state_dict().items()}
    assert list(trainer.run().losses) == ["base/prompted", "later/prompted"]
    assert all(torch.equal(tensor, weights[name]) for name, tensor in trainer.model.backbone.state_dict().items())
    assert trainer.model.prompt.any()


@pytest.mark.parametrize(
    ("host", "term", "message"),
    [("sdc", "norm", "no such stage"), ("fetril", "norm", "no such stage"), ("lucir", "margin", "named 'margin'")],
)
def test_an_addon_loss_that_would_be_lost_is_refused_before_training(host, term, message, directory, monkeypatch):
    write_plugin(directory, monkeypatch, ADDON.replace("NAME", term))
    assert message in invoke_cli(f"run {host} {RUN} --with extra", code=2)
    assert not (directory / "mlflow.db").exists()
    with pytest.raises(UserError, match=message):
        make_trainer(make_tiny_config(f"{host}+extra"), load_tiny_digits()).run()


def test_an_addon_loss_is_logged_under_any_name(directory, monkeypatch):
    write_plugin(directory, monkeypatch, ADDON.replace("NAME", "ce+kd"))
    run_id = invoke_cli(f"run finetune {RUN} --with extra --json")["run_id"]
    assert len(api.load(run_id).record.losses["later/ce+kd"]) == 3
    assert len(MlflowClient().get_metric_history(run_id, "loss/later/ce_2b_kd")) == 3


def test_sys_exit_fails_its_run_and_the_sweep_continues(directory, monkeypatch):
    code = "@catalog.method('exits')\nclass Exits(Finetune):\n    def loss(self, batch):\n        sys.exit('no GPU')\n"
    write_plugin(directory, monkeypatch, code)
    assert "no GPU" in invoke_cli(f"run exits {RUN}", code=1)
    text = "dataset: digits\nrecipe: slim\nbase_epochs: 1\nreference: no\nplugins: my_plugin.py\n"
    (directory / "two.yaml").write_text(text + "methods: [exits, feat-star]")
    failed, finished = invoke_cli("sweep two.yaml --json", code=1)
    assert ("no GPU" in failed["error"], finished["status"]) == (True, "finished")
    assert [run.info.status for run in MlflowClient().search_runs(["1"])] == ["FAILED"]


def test_values_are_parsed_by_their_fields_type_and_exemplars_default_to_20(directory, monkeypatch):
    code = """
@catalog.method("typed")
class Typed(Finetune):
    exemplars = "required"

    class Spec(Finetune.Spec):
        norm: Literal["none", "l2"] = "l2"
        optional_norm: Literal["none", "l2"] | None = "l2"
        order: Literal[1, 2] = 1
        label: str = ""
        limit: float | None = 1
"""
    write_plugin(directory, monkeypatch, code)
    catalog.load_files([directory / "my_plugin.py"])
    values = {"norm": "none", "optional_norm": "none", "order": "2", "label": "None", "limit": "none"}
    config = make_config("typed", {f"method.{name}": value for name, value in values.items()})
    assert config.method.spec.model_dump(include=set(values)) == values | {"order": 2, "limit": None}
    assert config.memory.per_class == 20


def test_constant_features_fail_the_run(monkeypatch):
    trainer = make_trainer(make_tiny_config("feat-star"), load_tiny_digits())
    monkeypatch.setattr(trainer.model, "embed", lambda images: torch.ones(len(images), 128))
    with pytest.raises(DivergedError, match="After task 0, every test image has the same features"):
        trainer.run()


def test_log_metric_records_epoch_means_and_compute_values(directory, monkeypatch):
    code = """
@catalog.method("logs")
class Logs(Finetune):
    def plan(self, task):
        yield from super().plan(task)
        yield Compute("count", lambda: self.log_metric("classes", task.seen_class_count))

    def loss(self, batch):
        self.log_metric("label", batch.labels.float().mean())
        self.log_metric("undefined", float("nan"))
        return super().loss(batch)
"""
    write_plugin(directory, monkeypatch, code)
    run = invoke_cli(f"run logs {RUN} --json")
    metrics = api.load(run["run_id"]).record.metrics
    assert (metrics["count/classes"], metrics["later/undefined"]) == ([4, 6, 8, 10], [None] * 3)
    assert metrics["later/label"] == pytest.approx([4.5, 6.5, 8.5], abs=0.05)
    assert len(MlflowClient().get_metric_history(run["run_id"], "method/later/label")) == 3
    assert run["accuracy_matrix"] == invoke_cli(f"run finetune {RUN} --json")["accuracy_matrix"]


def test_an_override_under_a_hooks_former_name_is_refused():
    with pytest.raises(UserError, match="base_term is named get_base_term"):
        type("Old", (Addon,), {"base_term": lambda self: None})
