import pytest
from hypothesis import given
from hypothesis import strategies as st

from cilx.report.analysis import analyse_forgetting, build_confusion_matrix
from cilx.results.metrics import compute_accuracy_curve, compute_accuracy_matrix, compute_forgetting, compute_metrics
from cilx.results.record import Record


def worked_example(**changes):
    """Tasks of 4, 2 and 2 classes with 10 test images each: rows [80], [70, 60], [50, 65, 90]."""
    correct = [[8] * 4, [7] * 4 + [6] * 2, [5] * 4 + [6, 7] + [9] * 2]
    return Record(**{"tasks": [list("abcd"), list("ef"), list("gh")], "total": [10] * 8, "correct": correct} | changes)


def test_worked_example():
    record = worked_example(reference_correct=[9] * 6 + [8, 9])
    assert compute_accuracy_matrix(record) == [[80], [70, 60], [50, 65, 90]]
    assert compute_accuracy_curve(record) == pytest.approx([80, 66.67, 63.75], abs=0.005)
    expected = {"avg_incremental_accuracy": 70.14, "final_accuracy": 63.75, "forgetting": 12.5}
    assert compute_metrics(record) == pytest.approx(expected | {"intransigence": -5, "joint_gap": 25}, abs=0.005)


def test_undefined_metrics_are_none_and_never_zero():
    assert compute_metrics(worked_example())["intransigence"] is None
    assert compute_metrics(worked_example())["joint_gap"] is None
    assert set(compute_metrics(worked_example(correct=[[8] * 4])).values()) == {None}
    assert compute_forgetting([[90]]) is None


@pytest.mark.parametrize(
    ("matrix", "expected"), [([[90], [60, 80]], 30), ([[60], [80, 70], [50, 70, 10]], 15), ([[50], [60, 0]], -10)]
)
def test_forgetting_starts_from_the_best_earlier_accuracy(matrix, expected):
    assert compute_forgetting(matrix) == expected


@given(st.data())
def test_metrics_equal_their_definitions_on_single_images(data):
    sizes = data.draw(st.lists(st.integers(1, 3), min_size=2, max_size=5))
    task_of = [task for task, size in enumerate(sizes) for _ in range(size)]
    total = [data.draw(st.integers(1, 6)) for _ in task_of]
    correct = [[data.draw(st.integers(0, n)) for n in total[: sum(sizes[: k + 1])]] for k in range(len(sizes))]

    def accuracy(after, tasks):
        hits = [i < right for c, right in enumerate(correct[after]) if task_of[c] in tasks for i in range(total[c])]
        return 100 * sum(hits) / len(hits)

    last = len(sizes) - 1
    drops = [max(accuracy(k, [t]) - accuracy(last, [t]) for k in range(t, last)) for t in range(last)]
    values = compute_metrics(Record(tasks=[["x"] * size for size in sizes], total=total, correct=correct))
    assert values["forgetting"] == pytest.approx(sum(drops) / last)
    pooled = [accuracy(k, range(k + 1)) for k in range(last + 1)]
    assert values["avg_incremental_accuracy"] == pytest.approx(sum(pooled) / len(pooled))


def test_analysis_of_imbalanced_forgetting():
    record = Record(
        tasks=[["cat", "car", "cup", "never"], ["lion", "bus"]],
        total=[10] * 6,
        correct=[[8, 10, 5, 0], [2, 5, 5, 1, 10, 10]],
        similarity=[[3.0, 0.0, 0.0, 9.0], [0.0, 2.0, 0.0, 0.0]],
        confusion=[(0, 0, 2), (0, 4, 7), (0, 1, 1), (1, 1, 5), (1, 5, 5), (2, 2, 5), (2, 0, 5), (3, 3, 1), (3, 0, 9)],
    )
    analysis = analyse_forgetting(record)
    assert [(c.name, c.forgetting) for c in analysis.classes] == [
        ("cat", 0.75),
        ("car", 0.5),
        ("cup", 0),
        ("never", None),
    ]
    cat, car, *_ = analysis.classes
    assert (cat.similarity, cat.max_similarity, cat.most_similar, car.most_similar) == (1.5, 3, "lion", "bus")
    assert (cat.mistaken_for, cat.mistaken_images) == ("lion", 7)
    assert analysis.most_forgotten == ["cat", "car"]
    # Similarities 1.5, 1, 0 against 0.75, 0.5, 0 lie on a line; the undefined class stays out.
    assert analysis.correlation == pytest.approx(1)
    assert build_confusion_matrix(record)[0].sum() == 10


def test_correlation_is_undefined_without_spread():
    record = worked_example(similarity=[[1.0, 2.0, 3.0, 4.0]] * 4)
    assert (analyse_forgetting(record).correlation, analyse_forgetting(record).p_value) == (None, None)
