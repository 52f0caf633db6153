"""The registry as plain data, for `cilx list`."""

import inspect
import json
from typing import Any

from pydantic import TypeAdapter
from pydantic.fields import FieldInfo

from cilx import catalog
from cilx.config.overrides import list_spec_fields
from cilx.errors import make_unknown_name_error
from cilx.specs import DataInfo, MemorySpec, Settings

# Defaults that follow the data are shown for this set.
_EXAMPLE = DataInfo("cifar100", 32)
_BOUNDS = {"minimum": ">=", "exclusiveMinimum": ">", "maximum": "<=", "exclusiveMaximum": "<"}


def describe_components(what: str | None) -> tuple[list[dict[str, Any]], bool]:
    """Return the components that match `what`, and whether it is a component's name rather than a kind."""
    entries = [
        _describe_component(kind, component)
        for kind in catalog.REGISTRIES.values()
        for component in kind.list_components().values()
    ]
    if what is None:
        return entries, False
    if named := [entry for entry in entries if entry["name"] == what]:
        return named, True
    kind = what.replace("-", "").removesuffix("s")
    if kind in {known.name for known in catalog.REGISTRIES.values()}:
        return [entry for entry in entries if entry["kind"] == kind], False
    raise make_unknown_name_error("kind or name", what, {entry[key] for entry in entries for key in ("kind", "name")})


def _describe_component(kind: catalog.Registry, component: Any) -> dict[str, Any]:
    fields = list(list_spec_fields(component.Spec, component.name if kind is catalog.addon else kind.name))
    defaults: Settings = {}
    if kind is catalog.recipe:
        defaults = component.settings(_EXAMPLE)
    elif kind is catalog.method:
        defaults = component.defaults(_EXAMPLE)
        fields += list_spec_fields(MemorySpec, "memory") if component.exemplars != "never" else ()
    return {
        "kind": kind.name,
        "name": component.name,
        "summary": inspect.cleandoc(component.__doc__ or "").partition("\n")[0],
        "fields": [
            {
                "path": path,
                "default": _format_default(field, defaults.get(path, field.default)),
                "allowed": _format_allowed_values(TypeAdapter(field.rebuild_annotation()).json_schema()),
                "description": field.description or "",
            }
            for path, field in fields
        ],
    }


def _format_default(field: FieldInfo, value: Any) -> str:
    if value is field.default and field.is_required():
        return "-"
    return f"{value:.4g}" if isinstance(value, float) else json.dumps(value, default=str).strip('"')


def _format_allowed_values(schema: dict[str, Any]) -> str:
    if "anyOf" in schema:
        return " or ".join(map(_format_allowed_values, schema["anyOf"]))
    if "enum" in schema:
        return "|".join(map(str, schema["enum"]))
    if "items" in schema:
        return f"list of {_format_allowed_values(schema['items'])}"
    bounds = [f"{sign} {schema[key]:g}" for key, sign in _BOUNDS.items() if key in schema]
    return ", ".join([schema.get("type", "any"), *bounds])
