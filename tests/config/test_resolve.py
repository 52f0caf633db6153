import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError
from support import make_config, write_images

from cilx import catalog
from cilx.config.overrides import list_spec_fields
from cilx.config.run_config import HardwareConfig, RunConfig
from cilx.config.stored import reject_unknown_settings
from cilx.engine.factory import build_backbone, build_method
from cilx.engine.method import Method
from cilx.engine.runtime import Runtime
from cilx.engine.task_layout import TaskLayout
from cilx.errors import UserError
from cilx.runner.plan import plan_run

COMPONENTS = [component for kind in catalog.REGISTRIES.values() for component in kind.list_components().values()]


def make_protocol(**fields):
    return make_config("finetune", {f"protocol.{name}": value for name, value in fields.items()}).build_protocol()


@pytest.mark.parametrize("component", COMPONENTS, ids=lambda component: component.name)
def test_every_component_is_described_bounded_and_strict(component):
    assert component.__doc__
    assert component.Spec.model_config["frozen"]
    assert component.Spec.model_config["extra"] == "forbid"
    for path, field in list_spec_fields(component.Spec, "spec"):
        assert field.description, path
        assert field.metadata or field.annotation not in (int, float, int | None, float | None), path


def test_a_duplicate_name_is_an_error():
    with pytest.raises(UserError, match="'rad' is taken"):
        catalog.method("rad")(type("Other", (Method,), {}))


@pytest.mark.parametrize(
    ("learner", "message"),
    [
        ("radd", "Did you mean 'rad'"),
        ("FeatStar", "Did you mean 'feat-star'"),
        ("lucir+cald", "Did you mean 'clad'"),
        ("rad/method.bta=2", "Did you mean 'method.beta'"),
        ("rad/recipe.base.rl=2", "Did you mean 'recipe.base.lr'"),
        ("rad/backbone.name=resnet18-slm", "Did you mean 'resnet18-slim'"),
        ("rad/method.beta=-1", "method.beta=-1: Input should be greater than or equal to 0"),
        ("rad/method.beta=nan", "finite"),
        ("rad/memory.per_class=5", "rad keeps no exemplars"),
        ("icarl/memory.per_class=0", "icarl needs exemplars"),
        ("icarl/memory.per_class=5/memory.total=50", "not both"),
        ("lucir/clad.eta=1", "needs --with clad"),
        ("rad+clad", "clad needs exemplars"),
        ("joint+cwd", "this joint run has none"),
        ("replay/memory.total=5", "memory.total=5 is less than one image for each of the 10 classes"),
        ("bic/memory.per_class=1", "at least 2 exemplars per class, but has 1"),
        ("deesil/protocol.base=5/protocol.steps=5", "at least 2 classes per task, but task 1 has 1"),
        ("sdc/protocol.base=5/protocol.steps=5", "at least 2 classes per task, but task 1 has 1"),
        ("podnet/backbone.name=test_vit", "Choose a ResNet"),
        ("abd/backbone.name=test_vit", "has none"),
        ("muc/method.unlabelled=digits", "old and future classes"),
        (
            "rad/protocol.base=3/protocol.steps=3",
            "--base 3 --steps 1, --base 3 --steps 7, --base 1 --steps 3, --base 4",
        ),
        ("rad/protocol.base=11", "more than the 10 classes"),
        ("rad/protocol.order=0,1,2", "lacks 3, 4"),
        ("rad/protocol.order=0,0", "repeats 0"),
    ],
)
def test_invalid_settings_are_reported_before_training(learner, message):
    with pytest.raises(UserError, match=re.escape(message)):
        plan_run(make_config(learner))


def test_classes_too_small_for_a_method_are_refused_with_the_numbers():
    with pytest.raises(UserError, match="at least 4 training images per class, but one has 3"):
        build_method(make_config("bic")).check(TaskLayout([2, 2], [9, 9, 3, 9]))


def test_a_bad_split_is_refused_before_any_download(monkeypatch):
    config = make_config("rad", {"protocol.base": 50, "protocol.steps": 7}, dataset="tinyimagenet")
    monkeypatch.setattr(type(config.build_dataset().download), "fetch", lambda self: pytest.fail("a download began"))
    with pytest.raises(UserError, match="--base 50 --steps 6, --base 50 --steps 10"):
        plan_run(config)


def test_an_absent_device_is_one_clear_line():
    with pytest.raises(UserError, match=r"Device 'cuda:99' is not available\. This machine has: .*cpu\.$"):
        Runtime.select(HardwareConfig(device="cuda:99"))


def test_precedence_is_method_then_recipe_then_flag():
    own, slim = (make_config("pass", recipe=recipe).recipe for recipe in (None, "slim"))
    assert (own.base.optimizer, own.later.epochs) == ("adam", 101)
    assert (slim.base.optimizer, slim.later.epochs, slim.later.optimizer) == ("sgd", 5, "adam")
    assert make_config("pass/recipe.later.epochs=3").recipe.later.epochs == 3
    assert [make_config(f"{host}+clad").addons[0].spec.eta for host in ("lucir", "podnet")] == [4, 2]


@pytest.mark.parametrize(
    ("classes", "start"), [(10, [4, 2, 7, 6, 0]), (100, [68, 56, 78, 8, 23]), (200, [168, 136, 51, 9, 183])]
)
def test_the_default_order_is_the_literatures(classes, start):
    assert make_protocol().split([f"{name:03}" for name in range(classes)])[0][:5] == start


def test_explicit_orders_and_sizes():
    names = list("abcdef")
    for order in ("5,4,3,2,1,0", "[5, 4, 3, 2, 1, 0]", '["f", "e", "d", "c", "b", "a"]'):
        assert make_protocol(order=order, base=2, steps=2).split(names) == [[5, 4], [3, 2], [1, 0]]
    assert make_protocol(base=0, steps=5).sizes(10) == [2] * 5
    assert make_protocol(name="sizes", sizes="3,3,2,2").sizes(10) == [3, 3, 2, 2]


@given(classes=st.integers(2, 40), base=st.integers(0, 40), steps=st.integers(0, 12))
def test_a_split_keeps_every_class_or_names_splits_that_do(classes, base, steps):
    names = [str(name) for name in range(classes)]
    try:
        attempts = [make_protocol(base=min(base, classes), steps=steps).split(names)]
    except UserError as error:
        attempts = [
            make_protocol(base=b, steps=s).split(names)
            for b, s in re.findall(r"--base (\d+) --steps (\d+)", str(error))
        ]
    assert attempts
    for tasks in attempts:
        assert all(tasks)
        assert sorted(position for task in tasks for position in task) == list(range(classes))


@pytest.mark.parametrize(
    ("dataset", "settings", "stem", "width", "last_map"),
    [
        ("cifar100", {"backbone.name": "resnet18"}, "small", 512, 4),
        ("tinyimagenet", {"backbone.name": "resnet18"}, "small", 512, 8),
        ("tinyimagenet", {"backbone.name": "resnet18", "backbone.stem": "pooled"}, "pooled", 512, 4),
        ("tinyimagenet", {"backbone.name": "resnet18", "backbone.stem": "standard"}, "standard", 512, 2),
        ("cifar100", {}, "small", 128, 4),
        ("tinyimagenet", {}, "pooled", 128, 4),
        ("cifar100", {"backbone.name": "timm/resnet26"}, "small", 2048, 4),
    ],
)
def test_stems_follow_the_image_size(dataset, settings, stem, width, last_map):
    config = make_config("finetune", settings, dataset=dataset)
    size = config.data_info.image_size
    features, maps = build_backbone(config)(torch.rand(2, 3, size, size))
    assert (config.to_settings()["backbone.stem"], features.shape, maps[-1].shape[2]) == (stem, (2, width), last_map)
    assert all(stage.min() < 0 for stage in maps), "maps are taken before the ReLU"
    assert features.min() >= 0


def test_the_staged_resnet_computes_what_timms_does():
    import timm

    backbone = build_backbone(make_config("finetune/backbone.name=resnet18/backbone.stem=standard")).eval()
    plain = timm.create_model("resnet18", num_classes=0).eval()
    plain.load_state_dict(backbone.net.state_dict())
    images = torch.rand(2, 3, 8, 8)
    torch.testing.assert_close(backbone(images).features, plain((images - backbone.mean) / backbone.std))


def test_pretrained_runs_are_labelled_and_frozen_methods_skip_base_training(monkeypatch):
    import timm

    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained, **options: create(name, **options))
    settings = {"backbone.name": "timm/resnet18.a1_in1k"}
    plan = plan_run(make_config("feat-star", settings))
    assert (plan.data_label, plan.config.needs_reference) == ("digits (pretrained backbone)", False)
    assert (plan.config.recipe.base.epochs, plan.config.backbone.spec.input_size) == (0, 224)
    assert make_config("finetune", settings).recipe.base.epochs == 20


@pytest.mark.parametrize("learner", ["rad", "podnet+clad+cwd", "muc/backbone.name=test_vit/protocol.order=1 0"])
def test_a_run_config_is_frozen_and_round_trips_through_json(learner, tmp_path):
    write_images(tmp_path / "a", np.zeros((1, 9, 9, 3), np.uint8))
    for dataset in ("cifar100", str(tmp_path)):
        config = make_config(learner, dataset=dataset)
        assert RunConfig.model_validate_json(config.model_dump_json()) == config
    with pytest.raises(ValidationError, match="frozen"):
        config.seed = 1


def test_an_unknown_stored_setting_is_an_error_and_a_removed_one_is_migrated():
    config = make_config("bic")
    reject_unknown_settings(config.to_settings() | {"method.bias_lr": 0.1}, config)
    with pytest.raises(UserError, match=r"has the settings method\.renamed"):
        reject_unknown_settings(config.to_settings() | {"method.renamed": 1}, config)
