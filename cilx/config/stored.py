"""Loading the settings of a checkpoint: migrated, and then validated strictly."""

from pathlib import Path
from typing import TYPE_CHECKING

from cilx import catalog
from cilx.config.overrides import build_spec, find_unknown_paths
from cilx.config.resolve import build_component_config
from cilx.config.run_config import HardwareConfig, ModelConfig
from cilx.errors import UserError, format_truncated_list
from cilx.specs import DataInfo, MemorySpec, RecipeSpec, Settings

if TYPE_CHECKING:
    from cilx.data.dataset import Dataset

_REMOVED_SETTINGS = {"bic": ("method.bias_lr",)}
"""By method, the paths that a released version stored and that no prediction depends on."""
ADDED_SETTINGS: dict[str, Settings] = {
    "strata": {"method.shared_covariance": "base", "method.grid": 1, "method.expansion": 0}
}
"""By method, the values that were in effect before these fields existed, where they are not the defaults."""


def load_model_config(settings: Settings, info: DataInfo, hardware: HardwareConfig) -> ModelConfig:
    # The checkpoint holds the weights, so none are downloaded.
    settings = ADDED_SETTINGS.get(settings["method.name"], {}) | settings | {"backbone.pretrained": False}
    return ModelConfig(
        method=build_component_config(catalog.method, settings["method.name"], settings),
        addons=tuple(build_component_config(catalog.addon, name, settings) for name in settings["addons"]),
        backbone=build_component_config(catalog.backbone, settings["backbone.name"], settings),
        recipe_name=settings["recipe.name"],
        recipe=build_spec(RecipeSpec, "recipe", settings),
        memory=build_spec(MemorySpec, "memory", settings),
        data_info=info,
        seed=settings["seed"],
        hardware=hardware,
    )


def reject_unknown_settings(settings: Settings, config: ModelConfig) -> None:
    """A stored field that no longer exists may have been renamed, and its successor would take a default."""
    specs = {"method": type(config.method.spec), "backbone": type(config.backbone.spec)}
    specs |= {"recipe": RecipeSpec, "memory": MemorySpec} | {addon.name: type(addon.spec) for addon in config.addons}
    ignored = {*_REMOVED_SETTINGS.get(config.method.name, ()), "method.name", "backbone.name", "recipe.name"}
    unknown_paths, _ = find_unknown_paths(settings, specs)
    if paths := [path for path in unknown_paths if path.partition(".")[0] in specs and path not in ignored]:
        raise UserError(
            f"The checkpoint has the settings {format_truncated_list(paths)}, which this code does not define. "
            "Use the version that wrote it, or pass --allow-code-changes."
        )


def load_dataset(settings: Settings, data_path: Path | None) -> tuple["Dataset", Path | None]:
    """A checkpoint's data set, and the path to open it with. A run does not store the path of a user's directory."""
    component, _ = catalog.dataset.find(settings["dataset.name"])
    if not any(field.exclude for field in component.Spec.model_fields.values()):
        return component(build_spec(component.Spec, "dataset", settings)), data_path
    if data_path is None:
        raise UserError("The run was on your own images. Pass --data with their directory or archive.")
    return component(
        build_spec(component.Spec, "dataset", settings, component.match_name(str(data_path.absolute())))
    ), None
