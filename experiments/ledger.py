"""The results ledger: results.csv has a row per run, and docs/results.md is made from it.

python experiments/ledger.py [DIRECTORY]...   adds the result files of `make reproduce`, then writes the page.
"""

import csv
import io
import json
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import fmean, stdev

from cilx import catalog
from cilx.config.resolve import build_run_config
from cilx.report.analysis import analyse_forgetting
from cilx.report.formats import format_markdown_table
from cilx.report.published import PublishedFigure, load_published_figures
from cilx.report.reproductions import Reproduction
from cilx.results.metrics import AVERAGE, METRICS, compute_accuracy_curve, compute_accuracy_matrix, compute_metrics
from cilx.results.names import split_method_name
from cilx.results.stored_run import StoredRun
from cilx.specs import Settings
from cilx.tracking.store import Store

Row = dict[str, str]
LEDGER = Path(__file__).with_name("results.csv")
PAGE = LEDGER.parents[1] / "docs" / "results.md"
REPRODUCTIONS = LEDGER.parents[1] / "cilx" / "report" / "reproductions.json"
_TABLE_KEY = ("data", "recipe", "base", "steps")
_ROW_KEY = ("method", "settings", "device", "flags")
_COLUMNS = {metric.heading: metric.key for metric in METRICS} | {"New": "new_task_accuracy", "r": "correlation"}
_UNSTATED_SETTINGS = ("backbone.stem",)
"""The papers name no stem, so a run with another one still compares with their figures."""
_NEARLY_COMPLETE_COPIES = {
    "cars (partial copy: 196 classes, 8,137 + 8,033 images; pretrained backbone)": "cars (pretrained backbone)"
}
"""A row on such a copy is compared with the complete set's figure, under the copy's label. This one lacks 15 images."""
_INTRODUCTION = """\
# Results

<!-- Made by experiments/ledger.py from experiments/results.csv. Do not edit. -->

Unless marked, a row is on the complete data set and in bf16. Each has class order 1993 and the seeds 0 to n - 1.
[Against the papers](reproduction.md) discusses them. One row is repeated by:

```sh
cilx run METHOD DATA --recipe RECIPE --base BASE --steps STEPS --seed SEED [--with ADDON] [--set SETTING]... [FLAG]
```

- Avg, Final, I, Gap and F are the [metrics](metrics.md). New is the mean accuracy on each later task just after it is
  learned. r is the correlation of a base class's forgetting with its similarity to later classes, from `cilx analyze`.
- Recipe `own` is the method's default: leave out `--recipe`. `slim` has a sixteenth of ResNet-18's parameters and a
  tenth of the base epochs. It ranks methods under a short budget, and does not compare with published figures.
- GPU rows have torch 2.11. "CPU" is an AMD EPYC with torch 2.14 at `<108bcb4`, and 2.16 at later commits.
- Commit is the source that ran. `<108bcb4` is an ancestor of that commit, which was not recorded.
"""


def describe_run(
    data_label: str, task_sizes: Sequence[int], method: str, non_default_settings: dict[str, Settings], seed: int | str
) -> Row:
    """The columns that identify a run on any device. The recipe is the one that leaves the fewest settings to list."""
    recipe = min(non_default_settings, key=lambda name: (len(non_default_settings[name]), name == "own"))
    changes = (f"{path}={json.dumps(value).strip('"')}" for path, value in sorted(non_default_settings[recipe].items()))
    return {
        "data": data_label,
        "recipe": recipe,
        "base": str(task_sizes[0]),
        "steps": str(len(task_sizes) - 1),
        "method": method,
        "settings": " ".join(changes),
        "seed": str(seed),
    }


def get_run_key(row: Row) -> tuple[str, ...]:
    return tuple(row[column] for column in (*_TABLE_KEY, "method", "settings", "seed"))


def build_row(store: Store, run: StoredRun, experiment: str, commit: str) -> Row:
    record = store.load_record(run)
    device = store.client.get_run(run.run_id).data.tags["device"]
    numbers = compute_metrics(record) | {
        "new_task_accuracy": fmean(row[-1] for row in compute_accuracy_matrix(record)[1:] if row[-1] is not None),
        "correlation": analyse_forgetting(record).correlation,
    }
    flags = ["--compile"] if run.settings["compile"] == "true" else []
    flags += [] if (precision := run.settings["precision"]) == "bf16" else ["--precision", precision]
    model_name = device.partition("(")[2].removesuffix(")").removeprefix("NVIDIA ")
    return describe_run(run.data_label, run.task_sizes, run.method, run.non_default_settings, run.settings["seed"]) | {
        "device": model_name if device.startswith("cuda") else device.split()[0].upper(),
        "flags": " ".join(flags),
        "experiment": experiment,
        "commit": commit,
        **{key: "" if value is None else repr(value) for key, value in numbers.items()},
        "accuracy": " ".join(f"{value:.2f}" for value in compute_accuracy_curve(record)),
    }


def read_rows() -> list[Row]:
    return list(csv.DictReader(LEDGER.read_text("utf-8").splitlines()))


def read_result_files(directory: Path) -> list[Row]:
    return [json.loads(file.read_bytes()) for file in sorted(directory.iterdir()) if file.suffix == ".json"]


def add_rows(rows: list[Row]) -> None:
    """A row replaces any earlier one of the same run on the same device."""
    stored = read_rows()
    by_run = {(*get_run_key(row), row["device"], row["flags"]): row for row in [*stored, *rows]}
    text = io.StringIO()
    writer = csv.DictWriter(text, list(stored[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(by_run[key] for key in sorted(by_run))
    LEDGER.write_text(text.getvalue(), encoding="utf-8", newline="")


def format_page() -> str:
    blocks = []
    for (data, recipe, base, steps), table_rows in _group_rows(read_rows(), _TABLE_KEY).items():
        cells = sorted(_group_rows(table_rows, _ROW_KEY).values(), key=lambda rows: -_get_average(rows))
        blocks += [
            f"## {data}, recipe `{recipe}`, base {base}, {steps} steps",
            format_markdown_table(
                ["Method", "Device", "Commit", "n", *_COLUMNS], map(_format_cells, cells), text_columns=3
            ),
        ]
    measured = {name for row in read_rows() for name in split_method_name(row["method"])}
    if missing := sorted({*catalog.method.list_components(), *catalog.addon.list_components()} - measured):
        blocks += [
            "## Not measured",
            f"No run has the current defaults of {', '.join(f'`{name}`' for name in missing)}.",
        ]
    return "\n\n".join([_INTRODUCTION.rstrip(), *_format_comparisons(find_reproductions()), *blocks]) + "\n"


def find_reproductions() -> list[Reproduction]:
    """Each ledger entry that has a published figure's settings, by the average if that was published."""
    found = []
    for rows in _group_rows(read_rows(), (*_TABLE_KEY, *_ROW_KEY)).values():
        if figure := _find_published(rows[0]):
            metric = next(metric for metric in METRICS if metric.key in figure.metrics)
            job = (figure.method, rows[0]["settings"], rows[0]["data"], figure.base, figure.steps, figure.source)
            measured = round(fmean(_get_values(rows, metric.key)), 2)
            found.append(Reproduction(*job, metric.heading, len(rows), measured, figure.metrics[metric.key]))
    return found


def format_reproductions() -> str:
    return "[" + ",".join(f"\n{json.dumps(asdict(entry))}" for entry in find_reproductions()) + "\n]\n"


def _format_comparisons(entries: list[Reproduction]) -> list[str]:
    lines = [
        [
            _format_method(entry.method, entry.settings),
            f"{entry.data}, {entry.base}/{entry.steps}",
            entry.source,
            entry.metric,
            str(entry.seed_count),
            f"{entry.measured:.2f}",
            str(entry.published),
            f"{entry.measured - entry.published:+z.2f}",
            "yes" if entry.is_reproduced else "**no**",
        ]
        for entry in entries
    ]
    headings = [
        "Method",
        "Data, base/steps",
        "Source",
        "Metric",
        "n",
        "Measured",
        "Published",
        "Difference",
        "Reproduced",
    ]
    count = sum(entry.is_reproduced for entry in entries)
    summary = f"{count} of {len(lines)} are above the published figure or within a point of it."
    body = [summary, format_markdown_table(headings, lines, text_columns=4)]
    return ["## Measured beside published", *(body if lines else ["No run has a paper's settings."])]


def _find_published(row: Row) -> PublishedFigure | None:
    changes = dict(change.split("=") for change in row["settings"].split() if not change.startswith(_UNSTATED_SETTINGS))
    recipes = {row["recipe"], "own"} if row["recipe"] != "own" and _is_default(row) else {row["recipe"]}
    data = _NEARLY_COMPLETE_COPIES.get(row["data"], row["data"])
    for figure in load_published_figures():
        job = [figure.data, str(figure.base), str(figure.steps), figure.method, figure.changes]
        if figure.recipe in recipes and job == [data, row["base"], row["steps"], row["method"], changes]:
            return figure
    return None


def _is_default(row: Row) -> bool:
    """Whether the row's recipe gives its method the same settings as no recipe does."""
    method, dataset = split_method_name(row["method"])[0], row["data"].split()[0]
    return build_run_config(method, dataset) == build_run_config(method, dataset, recipe=row["recipe"])


def _group_rows(rows: list[Row], columns: tuple[str, ...]) -> dict[tuple[str, ...], list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[column] for column in columns)].append(row)
    return groups


def _get_values(rows: list[Row], column: str) -> list[float]:
    return [float(row[column]) for row in rows] if all(row[column] for row in rows) else []


def _get_average(rows: list[Row]) -> float:
    return fmean(_get_values(rows, AVERAGE.key))


def _format_method(method: str, settings: str) -> str:
    return " ".join(f"`{part}`" for part in f"{method} {settings}".split())


def _format_cells(rows: list[Row]) -> list[str]:
    commits = " ".join(sorted({f"`{row['commit']}`" for row in rows}))
    cells = [
        _format_method(rows[0]["method"], rows[0]["settings"]),
        f"{rows[0]['device']} {rows[0]['flags']}".strip(),
        commits,
        str(len(rows)),
    ]
    for column in _COLUMNS.values():
        values, digits = _get_values(rows, column), 2 if column == "correlation" else 1
        spread = f" ± {stdev(values):.{digits}f}" if len(values) > 1 else ""
        cells.append(f"{fmean(values):z.{digits}f}{spread}" if values else "")
    return cells


if __name__ == "__main__":
    add_rows([row for directory in sys.argv[1:] for row in read_result_files(Path(directory))])
    PAGE.write_text(format_page(), encoding="utf-8")
    REPRODUCTIONS.write_text(format_reproductions(), encoding="utf-8")
