"""Imbalanced forgetting (Xu et al., 2024): which base classes are lost, and to which later classes."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from rich.console import RenderableType
from rich.text import Text

from cilx.report.terminal import build_key_value_table, build_table, format_number
from cilx.results.record import Record

_FORGOTTEN_CLASS_COUNT = 5


@dataclass(frozen=True)
class BaseClassResult:
    name: str
    base_accuracy: float
    final_accuracy: float
    forgetting: float | None
    """Eq. 3: the share of `base_accuracy` that was lost. Undefined if that was 0."""
    similarity: float
    """The base model's mean score for this class on a later class's test images, averaged over those classes."""
    max_similarity: float
    """The highest of those scores, which is that of `most_similar`."""
    most_similar: str
    mistaken_for: str | None
    """Its commonest wrong label after the last task."""
    mistaken_images: int


@dataclass(frozen=True)
class Analysis:
    classes: list[BaseClassResult]
    """The most forgotten first."""
    most_forgotten: list[str]
    correlation: float | None
    p_value: float | None
    max_similarity_correlation: float | None
    max_similarity_p_value: float | None


def build_confusion_matrix(record: Record) -> np.ndarray:
    """[true class, predicted class] counts after the last task."""
    counts = np.zeros((len(record.total), len(record.total)), dtype=np.int64)
    for true, predicted, images in record.confusion:
        counts[true, predicted] = images
    return counts


def analyse_forgetting(record: Record) -> Analysis:
    names, base_size = record.class_names, len(record.tasks[0])
    scores = np.array(record.similarity)
    mistakes = build_confusion_matrix(record)
    np.fill_diagonal(mistakes, 0)
    classes = []
    for label in range(base_size):
        before, after, total = record.correct[0][label], record.correct[-1][label], record.total[label]
        assert before is not None
        assert after is not None
        classes.append(
            BaseClassResult(
                name=names[label],
                base_accuracy=100 * before / total,
                final_accuracy=100 * after / total,
                forgetting=(before - after) / before if before else None,
                similarity=float(scores[:, label].mean()),
                max_similarity=float(scores[:, label].max()),
                most_similar=names[base_size + scores[:, label].argmax()],
                mistaken_for=names[mistakes[label].argmax()] if mistakes[label].any() else None,
                mistaken_images=int(mistakes[label].max()),
            )
        )
    classes.sort(key=lambda base: np.inf if base.forgetting is None else -base.forgetting)
    defined = [base for base in classes if base.forgetting is not None]
    lost = [base.forgetting or 0 for base in defined]
    return Analysis(
        classes,
        [base.name for base in defined if (base.forgetting or 0) > 0][:_FORGOTTEN_CLASS_COUNT],
        *_compute_pearson([base.similarity for base in defined], lost),
        *_compute_pearson([base.max_similarity for base in defined], lost),
    )


def _compute_pearson(first: list[float], second: list[float]) -> tuple[float | None, float | None]:
    """Undefined for a constant, and for two points, which always lie on a line."""
    from scipy.stats import pearsonr

    if len(first) < 3 or len(set(first)) == 1 or len(set(second)) == 1:
        return None, None
    result = pearsonr(first, second)
    return float(result.statistic), float(result.pvalue)


def describe_analysis(analysis: Analysis) -> Iterator[RenderableType]:
    rows = [
        [
            base.name,
            base.most_similar,
            f"{base.mistaken_for} ({base.mistaken_images})" if base.mistaken_for else "-",
            format_number(base.base_accuracy, 0),
            format_number(base.final_accuracy, 0),
            "undefined" if base.forgetting is None else format_number(base.forgetting, 2),
            format_number(base.similarity, 2),
        ]
        for base in analysis.classes
    ]
    yield build_table(["Base class", "Most like", "Now taken for", "Base", "Last", "Lost", "Sim."], rows, left=3)
    yield Text("Base, Last: accuracy after those tasks. Lost: the share of it lost. Sim.: mean similarity.", "dim")
    yield build_key_value_table(
        [
            ("Most forgotten", ", ".join(analysis.most_forgotten) or "none"),
            ("Lost against mean similarity", _format_correlation(analysis.correlation, analysis.p_value)),
            (
                "Lost against highest similarity",
                _format_correlation(analysis.max_similarity_correlation, analysis.max_similarity_p_value),
            ),
        ]
    )


def _format_correlation(r: float | None, p: float | None) -> str:
    return "undefined: too few classes, or no spread" if r is None else f"Pearson r = {r:.2f}, p = {p:.2g}"
