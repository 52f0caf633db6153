"""The tables and figures that are stored with a finished run."""

from collections.abc import Iterable
from dataclasses import astuple, fields
from pathlib import Path

from cilx.report import plots
from cilx.report.analysis import Analysis, BaseClassResult, build_confusion_matrix
from cilx.report.csv_text import format_csv
from cilx.results.metrics import compute_accuracy_matrix
from cilx.results.record import Record


def write_report_files(record: Record, directory: Path) -> None:
    for name, rows in (
        ("accuracy_matrix", _build_matrix_rows(record)),
        ("per_class_counts", _build_count_rows(record)),
    ):
        (directory / f"{name}.csv").write_text(format_csv(rows), encoding="utf-8")
    plots.plot_accuracy_matrix(record).savefig(directory / "accuracy_matrix.png")


def write_analysis_files(record: Record, analysis: Analysis, directory: Path) -> None:
    names = record.class_names
    tables: dict[str, list[Iterable[object]]] = {
        "base_classes": [[field.name for field in fields(BaseClassResult)], *map(astuple, analysis.classes)],
        "confusion": [
            ["true class", *names],
            *([name, *row] for name, row in zip(names, build_confusion_matrix(record).tolist(), strict=True)),
        ],
    }
    for name, rows in tables.items():
        (directory / f"{name}.csv").write_text(format_csv(rows), encoding="utf-8")
    plots.plot_class_accuracies(analysis).savefig(directory / "class_accuracy.png")
    plots.plot_similarity(analysis).savefig(directory / "similarity_and_forgetting.png")
    plots.plot_confusion_matrix(record).savefig(directory / "confusion.png")


def _build_matrix_rows(record: Record) -> list[list[object]]:
    tasks = len(record.tasks)
    rows: list[list[object]] = [["after task", *(f"on task {task}" for task in range(tasks))]]
    for after, row in enumerate(compute_accuracy_matrix(record)):
        rows.append([after, *(value and round(value, 4) for value in row), *[None] * (tasks - len(row))])
    return rows


def _build_count_rows(record: Record) -> list[list[object]]:
    tasks = [index for index, names in enumerate(record.tasks) for _ in names]
    headings = [f"correct after task {task}" for task in range(len(record.tasks))]
    rows: list[list[object]] = [["class", "task", "test images", *headings]]
    for label, name in enumerate(record.class_names):
        counts = [correct[label] if label < len(correct) else None for correct in record.correct]
        rows.append([name, tasks[label], record.total[label], *counts])
    return rows
