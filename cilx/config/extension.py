"""The `RunConfig` of a run that adds one task to a finished run."""

from pathlib import Path

from cilx import catalog
from cilx.config.overrides import build_spec, find_unknown_paths
from cilx.config.resolve import build_component_config
from cilx.config.run_config import ComponentConfig, ModelConfig, RunConfig, TrackingConfig
from cilx.data.dataset import Dataset
from cilx.errors import UserError, make_unknown_name_error
from cilx.specs import RecipeSpec, Settings

_CHANGEABLE_PREFIXES = ("recipe.later.", "recipe.augment.", "dataset.")
_INHERITED_DATASET_PATHS = ("dataset.holdout", "dataset.test_share", "dataset.split_seed")


class ExtensionConfig(RunConfig):
    backbone_settings: Settings
    """The parent's. `backbone` itself loads no pretrained weights that the checkpoint holds."""

    def to_settings(self) -> Settings:
        return super().to_settings() | self.backbone_settings


def build_extension_dataset(parent: ModelConfig, settings: Settings, path: Path, overrides: Settings) -> Dataset:
    """The images at `path`, prepared and split as those of the parent with `settings` were."""
    component, implied = catalog.dataset.find(str(path.expanduser().absolute()))
    unknown_paths, known_paths = find_unknown_paths(overrides, {"recipe": RecipeSpec, "dataset": component.Spec})
    for setting in overrides:
        if not setting.startswith(_CHANGEABLE_PREFIXES) or setting in ("dataset.image_size", "dataset.path"):
            raise UserError(
                f"{setting} is fixed by the parent run. extend can set recipe.later.*, recipe.augment.* and how "
                "DATA is read and split."
            )
        if setting in unknown_paths:
            raise make_unknown_name_error("setting", setting, known_paths)
    inherited = {setting: settings[setting] for setting in _INHERITED_DATASET_PATHS if setting in settings}
    implied |= {"image_size": parent.data_info.image_size}
    dataset = component(build_spec(component.Spec, "dataset", inherited | overrides, implied))
    dataset.is_partial = True
    return dataset


def build_extension_config(
    parent: ModelConfig,
    settings: Settings,
    dataset: Dataset,
    tasks: list[list[str]],
    overrides: Settings,
    tracking: TrackingConfig,
) -> ExtensionConfig:
    """`tasks` are the parent's and the new one."""
    epochs_are_given = {"recipe.later.min_steps": 0} if "recipe.later.epochs" in overrides else {}
    protocol = {"protocol.sizes": list(map(len, tasks)), "protocol.order": [name for task in tasks for name in task]}
    return ExtensionConfig(
        **dict(parent) | {"recipe": build_spec(RecipeSpec, "recipe", settings | epochs_are_given | overrides)},
        backbone_settings={path: value for path, value in settings.items() if path.startswith("backbone.")},
        dataset=ComponentConfig.from_spec(catalog.dataset, dataset.name, dataset.spec),
        protocol=build_component_config(catalog.protocol, "sizes", protocol),
        # The reference trains on the images of all classes.
        tracking=tracking.model_copy(update={"reference": False}),
    )
