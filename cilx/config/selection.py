"""The candidates and winners of an experiment file's `select`."""

from itertools import product
from typing import Any, NamedTuple

from cilx.results.stored_run import CLASS_ORDER_PATHS
from cilx.results.tags import Selection
from cilx.specs import Settings


class SelectionKey(NamedTuple):
    """What one winner is selected for. Protocols, seeds and class orders are averaged over."""

    method_index: int
    dataset: str
    grid_values: str


class Candidate(NamedTuple):
    key: SelectionKey
    settings: Settings


class Winner(NamedTuple):
    settings: Settings
    selection: Selection
    candidates_json: str


def expand_grid(values_by_path: dict[str, list[Any]]) -> list[Settings]:
    return [dict(zip(values_by_path, values, strict=True)) for values in product(*values_by_path.values())]


def make_selection_key(method_index: int, dataset: str, grid: Settings) -> SelectionKey:
    values = {path: value for path, value in grid.items() if path not in CLASS_ORDER_PATHS}
    return SelectionKey(method_index, dataset, repr(values))
