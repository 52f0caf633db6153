"""What an experiment file may hold. Its JSON schema comes from these classes."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, GetJsonSchemaHandler, model_validator

from cilx.errors import UserError
from cilx.results.names import split_method_name
from cilx.results.tags import normalize_label
from cilx.specs import ComponentSpec


class _SingleAllowed:
    def __get_pydantic_json_schema__(self, core: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        several = handler(core)
        return {"anyOf": [several["items"], several]}


Item = TypeVar("Item")
OneOrMore = Annotated[
    list[Item],
    Field(min_length=1),
    BeforeValidator(lambda value: value if isinstance(value, list) else [value]),
    _SingleAllowed(),
]
_SET = "Fields by their path, as in method.beta: 2. `cilx list NAME` prints them"
_SELECT = "Candidate values by a field's path. The best on validation images is then run on the test split"
_UNSELECTABLE_PREFIXES = ("dataset.", "protocol.")


def _check_label(text: str) -> str:
    try:
        return normalize_label(text)
    except UserError as error:
        raise ValueError(str(error).removesuffix(".")) from error


def _check_selectable(candidates: dict[str, list[Any]]) -> dict[str, list[Any]]:
    for path in candidates:
        if path.startswith(_UNSELECTABLE_PREFIXES):
            raise ValueError(f"{path} changes the problem, so it cannot be selected. Move it to `grid`")
    return candidates


Candidates = Annotated[dict[str, OneOrMore[Any]], AfterValidator(_check_selectable)]


class MethodEntry(ComponentSpec):
    name: str = Field(description="A name from `cilx list method`, or one with add-ons such as lucir+clad")
    addons: OneOrMore[str] = Field([], alias="with", description="Add-ons")
    label: Annotated[str, AfterValidator(_check_label)] | None = Field(None, description="Its name in tables")
    recipe: str | None = Field(None, description="In place of the file's recipe")
    set: dict[str, Any] = Field({}, description=_SET)
    select: Candidates = Field({}, description=_SELECT)


class ProtocolEntry(ComponentSpec):
    dataset: str | None = Field(None, description="In place of the file's data set")
    base: int | None = Field(None, description="Classes in the base task")
    steps: int | None = Field(None, description="Tasks after the base task")


def _expand_method_name(value: Any) -> Any:
    """`lucir+clad` is short for `{name: lucir, with: [clad]}`."""
    entry = {"name": value} if isinstance(value, str) else value
    if not isinstance(entry, dict) or not isinstance(entry.get("name"), str) or "with" in entry:
        return entry
    name, *addons = split_method_name(entry["name"])
    return entry | {"name": name} | ({"with": addons} if addons else {})


NamedMethod = Annotated[MethodEntry, BeforeValidator(_expand_method_name, json_schema_input_type=MethodEntry | str)]


class Experiment(ComponentSpec):
    """A cilx experiment: every combination of its methods, protocols, seeds and grid is a run."""

    name: str | None = Field(None, description="The MLflow experiment; by default the file's name")
    dataset: str | None = Field(None, description="A name from `cilx list dataset`, or your directory or archive")
    data: Path | None = Field(None, description="The path of the data, relative to this file")
    plugins: OneOrMore[Path] = Field([], description="Python files with your own components, relative to this file")
    recipe: str | None = Field(None, description="By default each method's own paper's")
    backbone: str | None = Field(None, description="A registered backbone or any timm model")
    methods: OneOrMore[NamedMethod] = Field(description="Names such as lucir+clad, or mappings")
    protocols: OneOrMore[ProtocolEntry] = Field([ProtocolEntry()], description="How the classes are split into tasks")
    seeds: OneOrMore[Annotated[int, Field(ge=0)]] = Field([0], description="Training seeds")
    base_epochs: int | None = Field(None, description="Epochs of the base task")
    epochs: int | None = Field(None, description="Epochs of each later task")
    exemplars: int | None = Field(None, description="Images kept per class, by the methods that keep any")
    set: dict[str, Any] = Field({}, description=_SET)
    grid: dict[str, OneOrMore[Any]] = Field({}, description="The values to try, by a field's path")
    select: Candidates = Field({}, description=f"{_SELECT}, for each method")
    validation: bool = Field(False, alias="validate", description="Score on a held-out tenth of the training images")
    reference: bool = Field(True, description="Train the joint model that intransigence needs")
    keep_checkpoints: Literal["all", "last"] = Field("all", description="Which tasks' checkpoints MLflow gets")

    @model_validator(mode="after")
    def _require_dataset(self) -> Self:
        if not self.dataset and not all(protocol.dataset for protocol in self.protocols):
            raise ValueError("give `dataset`, for the file or in every protocol")
        return self
