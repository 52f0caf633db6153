"""An experiment file's YAML as text values, with the line of each key."""

from pathlib import Path
from typing import Any

import yaml

from cilx.errors import UserError

KeyPath = tuple[str | int, ...]
_MAX_NODE_COUNT = 100_000


class YamlDocument:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._node_count = 0
        self.lines: dict[KeyPath, int] = {(): 1}
        try:
            # The base loader leaves values as text for each field's type to read, so 1e-3 is a number.
            self.content = self._convert_node(yaml.compose(path.read_bytes(), yaml.BaseLoader), ())
        except (OSError, RecursionError, yaml.YAMLError) as error:
            raise UserError(f"Cannot read {path}: {error}") from error

    def _convert_node(self, node: yaml.Node | None, key_path: KeyPath) -> Any:
        # Aliases expand here, so that a few lines can stand for billions of nodes.
        self._node_count += 1
        if self._node_count > _MAX_NODE_COUNT:
            raise UserError(f"{self._path} expands to more than {_MAX_NODE_COUNT:,} values. Check its YAML aliases.")
        if isinstance(node, yaml.SequenceNode):
            self.lines |= {(*key_path, index): item.start_mark.line + 1 for index, item in enumerate(node.value)}
            return [self._convert_node(item, (*key_path, index)) for index, item in enumerate(node.value)]
        if not isinstance(node, yaml.MappingNode):
            is_null = isinstance(node, yaml.ScalarNode) and not node.style and node.value.lower() in ("~", "null")
            # Under `set`, `grid` and `select` it stays text, which a field reads as it does in `--set`.
            return None if is_null and {"set", "grid", "select"}.isdisjoint(key_path) else node and node.value
        mapping = {}
        merged: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(name := key.value, str):
                raise UserError(f"{self._path}, line {key.start_mark.line + 1}: a key must be text.")
            if name == "<<" and not key.style:
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(source, yaml.MappingNode):
                        raise UserError(f"{self._path}, line {key.start_mark.line + 1}: '<<' takes mappings.")
                    merged = self._convert_node(source, key_path) | merged
                continue
            self.lines[(*key_path, name)] = key.start_mark.line + 1
            if name in mapping:
                raise UserError(
                    f"{self.format_location((*key_path, name))}: the key '{name}' is given twice. Remove one."
                )
            mapping[name] = self._convert_node(value, (*key_path, name))
        return merged | mapping

    def format_location(self, key_path: KeyPath) -> str:
        known = next(key_path[:end] for end in range(len(key_path), -1, -1) if key_path[:end] in self.lines)
        return f"{self._path}, line {self.lines[known]}"
