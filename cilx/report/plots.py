"""Figures of one run. They are built without pyplot, so they need no display and no main thread."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cilx.report.analysis import Analysis, build_confusion_matrix
from cilx.report.terminal import format_number
from cilx.results.metrics import compute_accuracy_matrix
from cilx.results.record import Record

_MAX_LABELLED_TASKS = 12
_MAX_NAMED_CLASSES = 100


def plot_accuracy_matrix(record: Record) -> Figure:
    matrix = compute_accuracy_matrix(record)
    square = np.full((len(matrix), len(matrix)), np.nan)
    figure = Figure(figsize=(6.4, 5.2), dpi=120, layout="constrained")
    axes = figure.subplots()
    for after, row in enumerate(matrix):
        square[after, : len(row)] = np.array(row, dtype=float)
        for task, value in enumerate(row if len(matrix) <= _MAX_LABELLED_TASKS else []):
            colour = "white" if value is not None and value < 60 else "black"
            axes.text(task, after, format_number(value, 0), ha="center", va="center", color=colour)
    figure.colorbar(axes.imshow(square, vmin=0, vmax=100), label="Top-1 accuracy (%)")
    axes.set(xlabel="On task", ylabel="After learning task", title="Accuracy matrix")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(_MAX_LABELLED_TASKS, integer=True, min_n_ticks=1))
    return figure


def plot_class_accuracies(analysis: Analysis) -> Figure:
    """The CLAD paper's Figure 1: each base class before and after the later tasks."""
    classes = sorted(analysis.classes, key=lambda base: base.final_accuracy - base.base_accuracy)
    named = len(classes) <= _MAX_NAMED_CLASSES
    figure = Figure(figsize=(np.clip(0.2 * len(classes), 6.4, 16), 4.8), dpi=120, layout="constrained")
    axes = figure.subplots()
    positions = range(len(classes))
    axes.bar(positions, [base.base_accuracy for base in classes], color="#c6dbef", label="After the base task")
    axes.bar(positions, [base.final_accuracy for base in classes], 0.5, color="#08519c", label="After the last task")
    if named:
        axes.set_xticks(positions, [base.name for base in classes], rotation=90, fontsize=8, parse_math=False)
    axes.set(xlabel="Base classes, by accuracy lost", ylabel="Top-1 accuracy (%)", ylim=(0, 100), xmargin=0.01)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    return figure


def plot_similarity(analysis: Analysis) -> Figure:
    """The CLAD paper's Figure 3: forgetting against similarity, with the least-squares line."""
    classes = [base for base in analysis.classes if base.forgetting is not None]
    similarity, lost = np.array([(base.similarity, base.forgetting) for base in classes]).reshape(-1, 2).T
    figure = Figure(figsize=(6.4, 4.8), dpi=120, layout="constrained")
    axes = figure.subplots()
    axes.scatter(similarity, lost, color="#08519c")
    for index in np.argsort(-lost)[:3]:
        point = (similarity[index], lost[index])
        axes.annotate(classes[index].name, point, (4, 4), textcoords="offset points", fontsize=8, parse_math=False)
    if analysis.correlation is not None:
        ends = np.array([similarity.min(), similarity.max()])
        axes.plot(ends, np.polyval(np.polyfit(similarity, lost, 1), ends), color="#e6550d")
        axes.set_title(f"Pearson r = {analysis.correlation:.2f}, p = {analysis.p_value:.2g}")
    axes.set(xlabel="Mean similarity to the later classes", ylabel="Share of its accuracy that a base class lost")
    return figure


def plot_confusion_matrix(record: Record) -> Figure:
    counts, names = build_confusion_matrix(record), record.class_names
    named = len(names) <= _MAX_NAMED_CLASSES
    side = np.clip(0.12 * len(names), 6, 12)
    figure = Figure(figsize=(side + 1, side), dpi=120, layout="constrained")
    axes = figure.subplots()
    shares = 100 * counts / counts.sum(1, keepdims=True)
    figure.colorbar(axes.imshow(shares, cmap="Blues", vmin=0, vmax=100), label="Test images of the true class (%)")
    if named:
        size = 9 if len(names) <= 30 else 6
        axes.set_xticks(range(len(names)), names, rotation=90, fontsize=size, parse_math=False)
        axes.set_yticks(range(len(names)), names, fontsize=size, parse_math=False)
    for line in (axes.axhline, axes.axvline):
        line(len(record.tasks[0]) - 0.5, color="#e6550d", linewidth=0.8)
    axes.set(xlabel="Predicted class", ylabel="True class", title="After the last task; the lines end the base task")
    return figure
