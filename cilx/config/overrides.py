"""Parsing settings that are given by dotted path, as `--set` and experiment files give them."""

from collections.abc import Iterable, Iterator
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from cilx.errors import UserError
from cilx.specs import ComponentSpec, Settings

_FLAG_PATHS = {
    "base": "protocol.base",
    "steps": "protocol.steps",
    "backbone": "backbone.name",
    "base_epochs": "recipe.base.epochs",
    "epochs": "recipe.later.epochs",
    "exemplars": "memory.per_class",
}


def expand_flags(**values: Any) -> Settings:
    """The settings that flags such as `--epochs` stand for. A value of None sets nothing."""
    return {_FLAG_PATHS[name]: value for name, value in values.items() if value is not None}


def merge_overrides(flags: Settings, overrides: Iterable[tuple[str, Any]]) -> Settings:
    settings = dict(flags)
    for path, value in overrides:
        if str(settings.setdefault(path, value)) != str(value):
            raise UserError(f"{path} is given twice, as {settings[path]} and as {value}. Remove one.")
    return settings


def list_spec_fields(spec: type[BaseModel], prefix: str) -> Iterator[tuple[str, FieldInfo]]:
    """Yield the dotted path and definition of every leaf field of `spec`."""
    for name, field in spec.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from list_spec_fields(field.annotation, f"{prefix}.{name}")
        else:
            yield f"{prefix}.{name}", field


def find_unknown_paths(settings: Settings, specs: dict[str, Any]) -> tuple[list[str], set[str]]:
    """The paths of `settings` that no spec has, and all that they do have. `specs` is keyed by path prefix."""
    known = {path for prefix, spec in specs.items() for path, _ in list_spec_fields(spec, prefix)}
    return sorted(settings.keys() - known), known


def build_spec[SpecType: ComponentSpec](
    spec: type[SpecType], prefix: str, settings: Settings, implied: Settings | None = None
) -> SpecType:
    """Validate the `settings` under `prefix`. They override `implied`, which is keyed by field name."""
    fields = dict(list_spec_fields(spec, prefix))
    tree: dict[str, Any] = dict(implied or {})
    for path in settings.keys() & fields:
        *parents, name = path.split(".")[1:]
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[name] = _parse_value(settings[path], fields[path].annotation)
    try:
        return spec.model_validate(tree)
    except ValidationError as error:
        raise UserError("\n".join(_format_problem(prefix, dict(problem)) for problem in error.errors())) from error


def _parse_value(value: Any, annotation: Any) -> Any:
    """Resolve text that Pydantic would not: a `Literal`'s option of any type, or a spelling of null."""
    if not isinstance(value, str):
        return value
    members = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
    for option in (option for member in members if get_origin(member) is Literal for option in get_args(member)):
        if value == option or (not isinstance(option, str) and value.lower() == str(option).lower()):
            return option
    is_nullable = NoneType in members or Any in members
    return None if is_nullable and value.lower() in ("null", "none", "~") else value


def _format_problem(prefix: str, problem: dict[str, Any]) -> str:
    path = ".".join([prefix, *(key for key in problem["loc"] if isinstance(key, str))])
    value = "" if isinstance(problem["input"], dict) else f"={problem['input']}"
    return f"{path}{value}: {problem['msg'].removeprefix('Value error, ')}."
