"""`RunConfig`: every setting of a run, validated. It is frozen, and round-trips through JSON."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import field_serializer, model_validator

from cilx import catalog
from cilx.config.hardware import HardwareConfig
from cilx.specs import ComponentSpec, DataInfo, MemorySpec, RecipeSpec, Settings, flatten_settings

if TYPE_CHECKING:
    from cilx.data.dataset import Dataset
    from cilx.data.protocol import Protocol


class ComponentConfig(ComponentSpec):
    """A registered component's name, and an instance of its `Spec`."""

    kind: str
    name: str
    spec: Any

    @classmethod
    def from_spec(cls, registry: catalog.Registry, name: str, spec: ComponentSpec) -> Self:
        return cls(kind=registry.name, name=name, spec=spec)

    @model_validator(mode="before")
    @classmethod
    def _validate_spec(cls, values: dict[str, Any]) -> dict[str, Any]:
        component, _ = catalog.REGISTRIES[values["kind"]].find(values["name"])
        return values | {"spec": component.Spec.model_validate(values["spec"])}

    @field_serializer("spec")
    def _serialize_spec(self, spec: ComponentSpec) -> dict[str, Any]:
        # A field such as a local path is excluded from a run's identity, but is needed to repeat the run.
        excluded = {name: getattr(spec, name) for name, field in type(spec).model_fields.items() if field.exclude}
        return spec.model_dump(mode="json") | excluded

    @property
    def component(self) -> type[Any]:
        return catalog.REGISTRIES[self.kind].find(self.name)[0]

    def to_settings(self) -> Settings:
        return {"name": self.name, **self.spec.model_dump(mode="json")}


class TrackingConfig(ComponentSpec):
    """How a run is stored. No field changes its numbers."""

    experiment: str = "cilx"
    reference: bool = True
    keep_checkpoints: Literal["all", "last"] = "all"
    again: bool = False
    reuse_runs: bool = False
    """Whether a stored run that differs only in code or library versions counts as this one."""
    grid_values: dict[str, str] = {}  # noqa: RUF012 (Pydantic copies it)
    """The settings in which the runs of a sweep's grid differ, for the run's name."""


class ModelConfig(ComponentSpec):
    """The part of a `RunConfig` that rebuilds a model from a checkpoint, without its data set."""

    method: ComponentConfig
    addons: tuple[ComponentConfig, ...]
    backbone: ComponentConfig
    recipe_name: str
    recipe: RecipeSpec
    memory: MemorySpec
    data_info: DataInfo
    seed: int
    hardware: HardwareConfig

    @property
    def learners(self) -> list[ComponentConfig]:
        return [self.method, *self.addons]

    @property
    def method_name(self) -> str:
        return "+".join(learner.name for learner in self.learners)

    @property
    def model_classes(self) -> list[type]:
        """The components whose code determines a prediction."""
        return [part.component for part in (self.backbone, *self.learners)]


class RunConfig(ModelConfig):
    dataset: ComponentConfig
    protocol: ComponentConfig
    data_path: Path | None = None
    tracking: TrackingConfig = TrackingConfig()

    @property
    def needs_reference(self) -> bool:
        # Without base epochs the reference would be an untrained head, and every gap to it meaningless.
        return self.tracking.reference and self.recipe.base.epochs > 0

    def build_dataset(self) -> "Dataset":
        dataset = self.dataset.component(self.dataset.spec)
        dataset.info = self.data_info
        return dataset

    def build_protocol(self) -> "Protocol":
        return self.protocol.component(self.protocol.spec)

    def to_settings(self) -> Settings:
        """Every setting that can change a result, by its `--set` path."""
        parts = {
            "method": self.method.to_settings(),
            **{addon.name: addon.spec.model_dump(mode="json") for addon in self.addons},
            **{part.kind: part.to_settings() for part in (self.backbone, self.dataset, self.protocol)},
            "recipe": {"name": self.recipe_name, **self.recipe.model_dump(mode="json")},
            "memory": self.memory.model_dump(mode="json"),
        }
        return flatten_settings(parts) | {
            "addons": [addon.name for addon in self.addons],
            "seed": self.seed,
            **self.hardware.to_settings(),
        }
