"""Resolving component names, defaults, a recipe and overrides to a `RunConfig`."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cilx import catalog
from cilx.config.overrides import build_spec, find_unknown_paths
from cilx.config.run_config import ComponentConfig, HardwareConfig, RunConfig, TrackingConfig
from cilx.errors import UserError, make_unknown_name_error
from cilx.specs import DataInfo, MemorySpec, RecipeSpec, Settings

if TYPE_CHECKING:
    from cilx.data.dataset import Dataset
    from cilx.engine.method import Addon, Method

_DEFAULT_PROTOCOL = "steps"
_PRETRAINED_RECIPE = "pretrained"
_VALIDATION_FRACTION = 0.1
_DEFAULT_EXEMPLAR_COUNT = 20
_OPTIMIZER_PATHS = [f"recipe.later.{name}" for name in ("optimizer", "lr", "momentum", "weight_decay")]
_MIN_STEPS_PATH = "recipe.later.min_steps"
_TASK_SIZE_PATHS = ("protocol.name", "protocol.base", "protocol.steps", "protocol.sizes")


def build_run_config(
    method: str,
    dataset: "str | Dataset",
    *,
    addons: Sequence[str] = (),
    recipe: str | None = None,
    overrides: Settings | None = None,
    seed: int = 0,
    validate: bool = False,
    data_path: Path | None = None,
    hardware: HardwareConfig | None = None,
    tracking: TrackingConfig | None = None,
) -> RunConfig:
    """Raises `UserError` for an unknown name or an invalid value. It decodes no image and selects no device."""
    overrides = overrides or {}
    method_class, _ = catalog.method.find(method)
    addon_classes = [catalog.addon.find(name)[0] for name in sorted(set(addons))]
    dataset = _build_dataset(dataset, overrides, validate) if isinstance(dataset, str) else dataset
    settings, recipe_name = _resolve_recipe(method_class, addon_classes, recipe, overrides, dataset.info)
    backbone_class, backbone_spec = _build_backbone_spec(settings, dataset.info)
    del settings["backbone.name"]
    protocol_class, _ = catalog.protocol.find(str(settings.pop("protocol.name", _DEFAULT_PROTOCOL)))
    components = {"method": method_class, "backbone": backbone_class, "dataset": dataset, "protocol": protocol_class}
    _check_paths(settings, components | {addon.name: addon for addon in addon_classes})

    method_config = build_component_config(catalog.method, method_class.name, settings)
    if backbone_class.is_pretrained(backbone_spec) and not method_class.trains_on_pretrained_weights(
        method_config.spec
    ):
        # These methods use pretrained weights unchanged, unless base epochs are requested.
        settings["recipe.base.epochs"] = overrides.get("recipe.base.epochs", 0)
    memory = build_spec(MemorySpec, "memory", settings)
    _check_memory(method_class, memory)
    return RunConfig(
        method=method_config,
        addons=tuple(build_component_config(catalog.addon, addon.name, settings) for addon in addon_classes),
        backbone=ComponentConfig.from_spec(catalog.backbone, backbone_class.name, backbone_spec),
        dataset=ComponentConfig.from_spec(catalog.dataset, dataset.name, dataset.spec),
        protocol=build_component_config(catalog.protocol, protocol_class.name, settings),
        recipe_name=recipe_name,
        recipe=build_spec(RecipeSpec, "recipe", settings),
        memory=memory,
        data_info=backbone_class.adapt_data(backbone_spec, dataset.info),
        data_path=data_path,
        seed=seed,
        hardware=hardware or HardwareConfig(),
        tracking=tracking or TrackingConfig(),
    )


def build_component_config(registry: catalog.Registry, name: str, settings: Settings) -> ComponentConfig:
    prefix = name if registry is catalog.addon else registry.name
    return ComponentConfig.from_spec(registry, name, build_spec(registry.find(name)[0].Spec, prefix, settings))


def get_non_default_settings(config: RunConfig) -> dict[str, Settings]:
    """The settings that differ from the defaults: under "own" without a recipe, and under the recipe's name."""
    settings, differences = config.to_settings(), {}
    options: dict[str, Any] = {
        "addons": [addon.name for addon in config.addons],
        "overrides": {path: settings[path] for path in _TASK_SIZE_PATHS if path in settings},
        "seed": config.seed,
        "hardware": config.hardware,
    }
    dataset = config.dataset.component(config.dataset.spec)
    for recipe in (None, config.recipe_name):
        # A plug-in may have fields without defaults.
        with suppress(UserError):
            defaults = build_run_config(config.method.name, dataset, recipe=recipe, **options).to_settings()
            differences[recipe or "own"] = {
                key: value for key, value in settings.items() if defaults.get(key, ...) != value
            }
    return differences


def _build_dataset(name: str, overrides: Settings, validate: bool) -> "Dataset":
    dataset_class, implied = catalog.dataset.find(name)
    implied |= {"holdout": _VALIDATION_FRACTION} if validate else {}
    spec = build_spec(dataset_class.Spec, "dataset", overrides, implied)
    if validate and not spec.holdout:
        raise UserError("--validate with dataset.holdout=0 would score on the test split. Remove one of the two.")
    return dataset_class(spec)


def _resolve_recipe(
    method: type["Method"], addons: list[type["Addon"]], recipe: str | None, overrides: Settings, info: DataInfo
) -> tuple[Settings, str]:
    """The merged settings and the recipe's name. Overrides that make the backbone pretrained select that recipe."""
    settings = _merge_settings(method, addons, recipe, overrides, info)
    backbone, spec = _build_backbone_spec(settings, info)
    if not recipe and method.default_recipe != _PRETRAINED_RECIPE and backbone.is_pretrained(spec):
        own_settings = _merge_settings(method, addons, None, {}, info)
        own_backbone, implied = catalog.backbone.find(str(own_settings["backbone.name"]))
        if not own_backbone.is_pretrained(build_spec(own_backbone.Spec, "backbone", own_settings, implied)):
            recipe, overrides = _PRETRAINED_RECIPE, {"backbone.name": settings["backbone.name"]} | overrides
            settings = _merge_settings(method, addons, recipe, overrides, info)
    name = recipe or method.default_recipe
    defaults = catalog.recipe.find(name)[0].get_backbone_defaults(backbone, spec, info)
    given = overrides | method.recipe_settings.get(name, {})
    unset = {path: value for path, value in defaults.items() if path not in given and not settings.get(path)}
    return settings | unset, name


def _build_backbone_spec(settings: Settings, info: DataInfo) -> tuple[type[Any], Any]:
    backbone, implied = catalog.backbone.find(str(settings["backbone.name"]))
    return backbone, backbone.complete(build_spec(backbone.Spec, "backbone", settings, implied), info)


def _merge_settings(
    method: type["Method"], addons: list[type["Addon"]], recipe: str | None, overrides: Settings, info: DataInfo
) -> Settings:
    """In increasing precedence: the method's defaults, `recipe`, the method's optimizer, `overrides`."""
    defaults = method.defaults(info)
    settings = catalog.recipe.find(method.default_recipe)[0].settings(info)
    if method.exemplars == "required" and "memory.total" not in defaults:
        settings["memory.per_class"] = _DEFAULT_EXEMPLAR_COUNT
    settings |= defaults
    for addon in addons:
        settings |= addon.defaults(info, method)
    if recipe:
        optimizer = {path: settings[path] for path in _OPTIMIZER_PATHS if path in defaults}
        optimizer |= {_MIN_STEPS_PATH: defaults[_MIN_STEPS_PATH]} if defaults.get(_MIN_STEPS_PATH) else {}
        settings |= catalog.recipe.find(recipe)[0].settings(info) | optimizer | method.recipe_settings.get(recipe, {})
    if "recipe.later.epochs" in overrides:
        settings[_MIN_STEPS_PATH] = 0
    if "memory.total" in overrides:
        settings.pop("memory.per_class", None)
    if "memory.per_class" in overrides:
        settings.pop("memory.total", None)
    inapplicable = _list_other_backbone_paths(str((settings | overrides)["backbone.name"]))
    return {path: value for path, value in settings.items() if path not in inapplicable} | overrides


def _list_other_backbone_paths(name: str) -> set[str]:
    """The paths that other backbones have and backbone `name` lacks. A default for one of them does not apply."""
    fields = {field for other in catalog.backbone.list_components().values() for field in other.Spec.model_fields}
    return {f"backbone.{field}" for field in fields - catalog.backbone.find(name)[0].Spec.model_fields.keys()}


def _check_paths(settings: Settings, components: dict[str, Any]) -> None:
    specs = {prefix: component.Spec for prefix, component in components.items()}
    unknown_paths, known_paths = find_unknown_paths(settings, specs | {"recipe": RecipeSpec, "memory": MemorySpec})
    for path in unknown_paths:
        prefix = path.partition(".")[0]
        if prefix not in specs and prefix in catalog.addon.list_components():
            raise UserError(f"The setting '{path}' needs --with {prefix}.")
        raise make_unknown_name_error("setting", path, known_paths | {"backbone.name", "protocol.name"})


def _check_memory(method: type["Method"], memory: MemorySpec) -> None:
    if memory.enabled and method.exemplars == "never":
        raise UserError(f"Method {method.name} keeps no exemplars. Remove --exemplars and the memory settings.")
    if not memory.enabled and method.exemplars == "required":
        raise UserError(f"Method {method.name} needs exemplars. Pass --exemplars 1 or more.")
