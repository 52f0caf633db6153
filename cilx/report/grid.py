"""A laid-out table as plain text, which each output format typesets."""

from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

TICK = "\N{CHECK MARK}"


class Entry(NamedTuple):
    text: str
    rank: int | None = None
    """0 for the best of its column, and 1 for the second best."""
    gain: str = ""
    """Printed as a subscript."""


class Heading(NamedTuple):
    text: str
    groups: tuple[str, ...] = ()
    """The headings above it, the outermost first."""
    higher_is_better: bool | None = None


class Span(NamedTuple):
    text: str
    width: int


@dataclass(frozen=True)
class Grid:
    title: str
    headings: list[Heading]
    rows: list[list[Entry]]
    text_column_count: int = 1
    """The leading columns that identify a row. The others hold numbers."""
    legend: str = ""
    notes: list[str] = field(default_factory=list)

    @property
    def has_ranks(self) -> bool:
        return any(entry.rank is not None for row in self.rows for entry in row)

    def build_group_rows(self) -> list[list[Span]]:
        """The header rows above that of `headings`. A column with fewer groups has them next to its heading."""
        depth = max(len(heading.groups) for heading in self.headings)
        paths = [("",) * (depth - len(heading.groups)) + heading.groups for heading in self.headings]
        return [
            [Span(path[-1], len(list(members))) for path, members in groupby(path[: level + 1] for path in paths)]
            for level in range(depth)
        ]

    def list_longest_gains(self) -> list[str]:
        """For each column. Every entry leaves that much room, so that the column's digits line up."""
        return [max((entry.gain for entry in column), key=len) for column in zip(*self.rows, strict=True)]

    def format_legend(self, best: str, second_best: str) -> str:
        """The arguments say how the format marks the two ranks."""
        return self.legend + (f" Best {best}, second best {second_best}." if self.has_ranks else "")
