"""Digests of settings and of source code, for the keys of runs and cached models."""

import ast
import hashlib
import json
import re
import sys
import sysconfig
import uuid
from collections.abc import Iterable, Iterator
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import Any, NamedTuple

from cilx import DEFINING_MODULES
from cilx.cache.interactive_code import MAIN, SourceUnavailableError, hash_interactive_class
from cilx.errors import UserError

_STDLIB_DIRECTORIES = [Path(sysconfig.get_path(name)) for name in ("stdlib", "platstdlib")]
_BUILT_IN_PACKAGES = ("cilx", "cilx_registry")
_NUMERIC_LIBRARIES = ("torch", "torchvision", "timm")
NO_SOURCE = "no-source-"
"""Starts the digest of a class whose source is unavailable."""
_NON_NUMERIC_MODULES = re.compile(
    r"cilx($|\.(allocator|api|blocking|cache|catalog|cli|cluster|config|display|errors|inference|report|results|runner"
    r"|testing|tracking|engine\.(callback|checkpoint|metric_logger|preflight|state_check|task_layout)"
    r"|data\.(dataset|decode|listing|packer|protocol|readers))(\.|$))"
)
"""These change a result only through the settings, the class order or the data digest, if at all."""


class _Module(NamedTuple):
    file: Path
    source: bytes
    imports: tuple[str, ...]


_module_cache: dict[str, _Module] = {}
"""Each is read once, because a process keeps running the code that it loaded, whatever is edited later."""


def compute_digest(value: Any) -> str:
    """Hash JSON-serialisable data. Any other value raises TypeError."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


def compute_code_digest(*classes: type) -> str:
    return compute_digest(hash_code(*classes))


def hash_code(*classes: type) -> dict[str, str]:
    """By name, a digest of each module that can change the results of `classes`, and the libraries' versions."""
    interactive = {f"{MAIN}.{cls.__qualname__}": _hash_interactive(cls) for cls in classes if cls.__module__ == MAIN}
    names = find_source_modules(*classes, used=[name for _, modules in interactive.values() for name in modules])
    numeric_names = sorted(name for name in names if not _NON_NUMERIC_MODULES.match(name))
    return {
        **{name: hash_syntax(_module_cache[name].source) for name in numeric_names},
        **{name: code for name, (code, _) in interactive.items()},
        **{name: _get_version(name) for name in _NUMERIC_LIBRARIES},
    }


def _hash_interactive(cls: type) -> tuple[str, set[str]]:
    try:
        code, modules = hash_interactive_class(cls)
    except SourceUnavailableError:
        # A new value each time, so that nothing is reused.
        return f"{NO_SOURCE}{uuid.uuid4().hex[:12]}", set()
    return code[:12], modules


def hash_plugin_modules(*classes: type) -> dict[str, str]:
    """The part of `hash_code` that is neither cilx's nor a library's."""
    excluded = (*_BUILT_IN_PACKAGES, *_NUMERIC_LIBRARIES)
    return {name: code for name, code in hash_code(*classes).items() if name.partition(".")[0] not in excluded}


def get_plugin_sources(*classes: type) -> dict[str, bytes]:
    """The source of each plug-in module as it was imported, by its path from the top-level package."""
    modules = {name: _module_cache[name] for name in hash_plugin_modules(*classes) if name in _module_cache}
    return {
        name.replace(".", "/") + ("/__init__.py" if module.file.name == "__init__.py" else ".py"): module.source
        for name, module in modules.items()
    }


_get_version = cache(version)


@cache
def hash_syntax(source: bytes) -> str:
    """A digest that ignores layout, comments, docstrings, error messages and field descriptions."""
    return compute_digest(_serialize_syntax(ast.parse(source)))[:12]


def _serialize_syntax(node: Any) -> Any:
    """Unlike `ast.dump`, it omits empty fields on every Python version, so a new optional field changes nothing."""
    match node:
        case list():
            return [_serialize_syntax(item) for item in node if not _is_documentation(item)]
        case ast.Constant():
            return ascii(node.value)
        case ast.Raise(exc=ast.Call(func=exception_type)):
            return ["Raise", _serialize_syntax(exception_type)]
        case ast.AST():
            fields = {name: _serialize_syntax(value) for name, value in ast.iter_fields(node)}
            return [type(node).__name__, {name: value for name, value in fields.items() if value}]
    return node


def _is_documentation(node: Any) -> bool:
    match node:
        case ast.Expr(value=ast.Constant()) | ast.keyword(arg="description", value=ast.Constant()):
            return True
    return False


def find_source_modules(*classes: type, used: Iterable[str] = ()) -> set[str]:
    """The modules that define `classes`, those in `used`, and all that they import, other than libraries."""
    pending = [*used, *(ancestor.__module__ for cls in classes for ancestor in cls.__mro__)]
    packages = {"cilx"} | {cls.__module__.partition(".")[0] for cls in classes}
    found: set[str] = set()
    while pending:
        name = pending.pop()
        if name in found or name == MAIN or not (file := _find_source_file(name)):
            continue
        if name.partition(".")[0] in packages or not _is_library(Path(file)):
            if name not in _module_cache:
                _module_cache[name] = _read_module(name, Path(file))
            found.add(name)
            pending += _module_cache[name].imports
    return found


def require_unedited() -> None:
    """Raise `UserError` if an imported module's file has changed, since either version could be running."""
    for module in _module_cache.values():
        if module.file.exists() and module.file.read_bytes() != module.source:
            raise UserError(f"{module.file} has changed since it was imported. Restart Python, or the kernel.")


def _find_source_file(name: str) -> str | None:
    """The path of module `name`'s source, including a module that is not imported yet."""
    file = getattr(sys.modules.get(name), "__file__", None)
    parent = name.rpartition(".")[0]
    if name not in sys.modules and (not parent or hasattr(sys.modules.get(parent), "__path__")):
        file = getattr(find_spec(name), "origin", None)
    return file if file and file.endswith(".py") else None


def _is_library(file: Path) -> bool:
    installed = not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
    return installed or any(file.is_relative_to(directory) for directory in _STDLIB_DIRECTORIES)


def _read_module(name: str, file: Path) -> _Module:
    source = file.read_bytes()
    package = name if file.name == "__init__.py" else name.rpartition(".")[0]
    return _Module(file, source, tuple(_list_imports(ast.parse(source), package)))


def _list_imports(tree: ast.AST, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            if module == "cilx" and all(alias.name != "*" for alias in node.names):
                # Only what is named, not every module of the plug-in API.
                yield from (DEFINING_MODULES.get(alias.name, f"cilx.{alias.name}") for alias in node.names)
            else:
                yield module
                yield from (f"{module}.{alias.name}" for alias in node.names)
