"""The project's own measurements beside published figures. experiments/ledger.py writes reproductions.json."""

import json
from dataclasses import asdict, dataclass
from importlib.resources import files
from typing import Any

from cilx.results.names import split_method_name

_MAX_SHORTFALL = 1


@dataclass(frozen=True)
class Reproduction:
    method: str
    settings: str
    data: str
    base: int
    steps: int
    source: str
    metric: str
    """The heading of the metric that is compared."""
    seed_count: int
    measured: float
    published: float

    @property
    def is_reproduced(self) -> bool:
        """Whether the measured value is above the published one, or at most one point below it."""
        return self.measured >= self.published - _MAX_SHORTFALL

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"reproduced": self.is_reproduced}


def list_reproductions(name: str) -> list[Reproduction]:
    """Those of the method `name` without add-ons, or of the add-on `name` on any host."""
    rows = json.loads(files("cilx.report").joinpath("reproductions.json").read_bytes())
    return [
        Reproduction(**row) for row in rows if name == row["method"] or name in split_method_name(row["method"])[1:]
    ]
