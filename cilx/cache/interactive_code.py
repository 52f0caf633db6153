"""A digest of a class that is defined in a notebook or in the running script, from its source."""

import ast
import inspect
import linecache
from functools import cache, cached_property, partial
from pickle import PicklingError
from types import FunctionType, ModuleType
from typing import Any

from pydantic import BaseModel

from cilx.errors import UserError

MAIN = "__main__"


class SourceUnavailableError(Exception):
    """The code was run by `exec`, by `python -c` or at a plain prompt."""


def hash_interactive_class(cls: type) -> tuple[str, set[str]]:
    """A digest of `cls` and of every global that its code reads, and the names of the modules that it uses."""
    import joblib

    describer = _Describer()
    try:
        return str(joblib.hash(describer.describe(cls))), describer.modules
    except (PicklingError, TypeError, AttributeError) as error:
        raise UserError(
            f"{cls.__name__} reads a global value that cannot be hashed, so its results could become stale. "
            f"Make that value a field of its Spec, or move the class to a file. Cause: {error.args[0][-200:]}"
        ) from error


def pin_source(cls: type) -> None:
    """Read the script or cell that defines `cls` now, so that a later edit is not taken for the loaded code."""
    for member in vars(cls).values():
        if isinstance(member, FunctionType):
            _parse_source(member.__code__.co_filename)


@cache
def _parse_source(filename: str) -> ast.Module:
    return ast.parse("" if filename in ("<string>", "<stdin>") else "".join(linecache.getlines(filename)))


def _find_definitions(function: FunctionType) -> list[ast.AST]:
    """More than one only for lambdas that share a line."""
    code = function.__code__
    nodes: list[ast.AST] = [
        node
        for node in ast.walk(_parse_source(code.co_filename))
        if isinstance(node, ast.FunctionDef | ast.Lambda)
        and getattr(node, "name", "<lambda>") == code.co_name
        and min(part.lineno for part in (node, *getattr(node, "decorator_list", ()))) == code.co_firstlineno
    ]
    if not nodes:
        raise SourceUnavailableError
    return nodes


class _Describer:
    """Replaces the code of `__main__` in a value by its source, so that the value can be hashed as plain data."""

    def __init__(self) -> None:
        self.modules: set[str] = set()
        self._visited: list[Any] = []

    def describe(self, value: Any) -> Any:
        is_own = getattr(value, "__module__", None) == MAIN
        match value:
            case ModuleType():
                self.modules.add(value.__name__)
                return value.__name__
            case type() | FunctionType() if value in self._visited:
                return value.__qualname__
            case type() if is_own:
                self._visited.append(value)
                return self.describe([value.__qualname__, value.__bases__, _list_members(value)])
            # A library's decorator gives its wrapper the module's name, but not the module's globals.
            case FunctionType() if value.__globals__.get("__name__") == MAIN:
                self._visited.append(value)
                return self._describe_function(value)
            case _ if is_own and hasattr(value, "__wrapped__"):
                return self.describe(inspect.unwrap(value))
            case type() | FunctionType():
                self.modules.add(value.__module__)
                return value.__module__, value.__qualname__
            case property():
                return self.describe([value.fget, value.fset])
            case cached_property() | partial():
                return self.describe([value.func, getattr(value, "args", ()), getattr(value, "keywords", {})])
            case list() | tuple():
                return type(value).__name__, [self.describe(item) for item in value]
            case dict():
                return [self.describe(item) for item in value.items()]
        # A tensor's pickle holds its address.
        if type(value).__module__.startswith("torch") and hasattr(value, "tolist"):
            return str(value.dtype), value.tolist()
        if is_own or hasattr(value, "state_dict"):
            return self.describe([type(value), getattr(value, "__dict__", repr(value))])
        return value

    def _describe_function(self, function: FunctionType) -> Any:
        definitions = _find_definitions(function)
        nodes = [node for definition in definitions for node in ast.walk(definition)]
        names = {node.id for node in nodes if isinstance(node, ast.Name)} - set(function.__code__.co_varnames)
        self.modules.update(alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names)
        self.modules.update(node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module)
        used = {name: function.__globals__[name] for name in sorted(names & function.__globals__.keys())}
        enclosed = [cell.cell_contents for cell in function.__closure__ or ()]
        sources = [ast.unparse(definition) for definition in definitions]
        return self.describe([sources, function.__defaults__, function.__kwdefaults__, used, enclosed])


def _list_members(cls: type) -> dict[str, Any]:
    """A spec's fields are omitted, because their values are among the run's settings."""
    return {
        name: member
        for name, member in vars(cls).items()
        if not name.startswith("__annotate")
        and (
            isinstance(member, property)
            or (inspect.isroutine(member) and getattr(member, "__module__", None) == MAIN)
            or not (name.startswith(("__", "_abc_")) or issubclass(cls, BaseModel))
        )
    }
