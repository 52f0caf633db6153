"""The registry: a table of components per kind, filled by decorators."""

import re
import sys
from collections.abc import Callable, Iterable
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from cilx.cache.interactive_code import MAIN, pin_source
from cilx.cache.keys import find_source_modules
from cilx.errors import UserError, make_unknown_name_error
from cilx.specs import Component, Settings


@cache
def load_plugins() -> None:
    """Import every installed package that offers components, the built-in ones included."""
    for plugin in entry_points(group="cilx.plugins"):
        plugin.load()


def load_files(files: Iterable[Path]) -> None:
    """Import the user's own Python files, which register their components as the built-in ones do."""
    load_plugins()
    for file in (file.expanduser().resolve() for file in files):
        if not file.is_file() or file.suffix != ".py" or "." in file.stem:
            raise UserError(f"The plug-in {file} is not a Python file with a plain name, such as my_method.py.")
        # Last on the path, so that it can import its neighbours without hiding any library.
        if str(file.parent) not in sys.path:
            sys.path.append(str(file.parent))
        if Path(getattr(import_module(file.stem), "__file__", None) or "").resolve() != file:
            raise UserError(f"The plug-in {file} has the name of another module. Rename it.")


class Registry:
    """The components of one kind. Calling it gives the decorator: `@catalog.method("rad")`."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._components: dict[str, type[Any]] = {}

    def __call__[Registered: type[Component]](self, name: str) -> Callable[[Registered], Registered]:
        def register(component: Registered) -> Registered:
            # "+" joins add-ons, so only a method's name may contain it, and only at its end.
            if not re.fullmatch(r"[a-z0-9][a-z0-9_-]*" + (r"\+*" if self.name == "method" else ""), name):
                raise UserError(f"The {self.name} name '{name}' may hold only a-z, 0-9, '_' and '-'.")
            if component.__module__ == MAIN:
                # Else a built-in name would be free here, and fail later with the wrong culprit.
                load_plugins()
            # A notebook's cell may be run again.
            if (owner := self._components.get(name)) and not owner.__module__ == component.__module__ == MAIN:
                raise UserError(f"The {self.name} name '{name}' is taken by {owner.__module__}. Choose another.")
            # Read now: else an edit made before the first run would be credited with the old code's results.
            find_source_modules(component)
            if component.__module__ == MAIN:
                pin_source(component)
            component.name = name
            self._components[name] = component
            return component

        return register

    def list_components(self) -> dict[str, type[Any]]:
        load_plugins()
        return dict(sorted(self._components.items()))

    def find(self, name: str) -> tuple[type[Any], Settings]:
        """Return the component that `name` selects, and the spec fields that `name` implies."""
        load_plugins()
        components = self._components
        if name in components:
            return components[name], {}
        for component in components.values():
            if (implied := component.match_name(name)) is not None:
                return component, implied
        raise make_unknown_name_error(self.name, name, components)


method = Registry("method")
addon = Registry("addon")
backbone = Registry("backbone")
dataset = Registry("dataset")
protocol = Registry("protocol")
recipe = Registry("recipe")
REGISTRIES = {registry.name: registry for registry in (method, addon, backbone, dataset, protocol, recipe)}
