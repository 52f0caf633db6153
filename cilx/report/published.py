"""Published figures, and which runs repeat their experiments."""

import csv
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

from cilx.results.metrics import METRICS
from cilx.results.stored_run import StoredRun


@dataclass(frozen=True)
class PublishedFigure:
    source: str
    data: str
    """A data label. Partial copies, validation runs and pretrained backbones have others, and so never match."""
    base: int
    steps: int
    method: str
    recipe: str
    """"own" for a figure that the paper quotes from a run with the method's own settings."""
    changes: dict[str, str]
    metrics: dict[str, float]


@cache
def load_published_figures() -> list[PublishedFigure]:
    rows = csv.DictReader(files("cilx.report").joinpath("published.csv").read_text("utf-8").splitlines())
    return [
        PublishedFigure(
            **{key: row[key] for key in ("source", "data", "method", "recipe")},
            base=int(row["base"]),
            steps=int(row["steps"]),
            changes=dict(change.split("=") for change in row["changes"].split()),
            metrics={metric.key: float(row[metric.key]) for metric in METRICS if row.get(metric.key)},
        )
        for row in rows
    ]


def find_published_figure(run: StoredRun) -> PublishedFigure | None:
    """The figure for the same images, tasks, class order, method and settings."""
    base, *later = run.task_sizes
    job = (run.data_label, base, len(later), run.method) if len(set(later)) == 1 else None
    for figure in load_published_figures():
        if (figure.data, figure.base, figure.steps, figure.method) == job and figure.recipe in run.non_default_settings:
            changes = {path: str(value).lower() for path, value in run.non_default_settings[figure.recipe].items()}
            if changes == figure.changes:
                return figure
    return None
