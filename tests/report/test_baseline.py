"""Paired tests against a baseline, checked against scipy.stats."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from report_support import make_comparison, make_stored_run, render_to_text
from scipy.stats import ttest_rel

from cilx.errors import UserError
from cilx.report.baseline import adjust_holm, run_paired_test
from cilx.report.formats import render_csv
from cilx.report.latex import render_latex

ORDER = "protocol.order_seed"


def make_seed_runs(method, values, **changes):
    return [make_stored_run(value, seed, method, **changes) for seed, value in enumerate(values)]


def get_records_by_label(runs, baseline, across=()):
    return {row["label"]: row for row in make_comparison(runs, across, baseline=baseline).to_records()}


@given(st.lists(st.integers(-500, 500), min_size=2, max_size=30).filter(lambda values: len(set(values)) > 1))
def test_the_p_value_and_interval_equal_those_of_ttest_rel(hundredths):
    differences = [value / 100 for value in hundredths]
    test, expected = run_paired_test(differences), ttest_rel(differences, [0] * len(differences))
    assert test.p_value == pytest.approx(expected.pvalue)
    assert (test.gain_low, test.gain_high) == pytest.approx(tuple(expected.confidence_interval(0.95)), abs=1e-9)


@given(st.lists(st.floats(0, 1), max_size=8))
def test_holm_equals_its_definition(p_values):
    ascending = sorted(p_values)
    expected = [
        min(1, max((len(ascending) - rank) * other for rank, other in enumerate(ascending) if other <= value))
        for value in p_values
    ]
    assert adjust_holm(p_values) == expected


def test_runs_are_paired_by_seed_and_every_test_joins_holms_family():
    base, first, second = [73.3, 78.9, 80.9], [74.8, 80.3, 82.8], [73.0, 79.9, 80.0]
    runs = [*make_seed_runs("lucir", base), *make_seed_runs("der", [*first, 5])[::-1], *make_seed_runs("wa", second)]
    records = get_records_by_label(runs, "lucir")
    expected = ttest_rel(first, base).pvalue
    assert (records["der"]["pair_count"], records["der"]["gain"]) == (3, pytest.approx(1.6))
    assert (records["der"]["p_value"], records["der"]["p_value_holm"]) == pytest.approx((expected, 2 * expected))
    assert records["wa"]["p_value_holm"] == pytest.approx(ttest_rel(second, base).pvalue)
    assert records["lucir"]["p_value"] is None
    comparison = make_comparison(runs, baseline="lucir")
    assert r"der & 3 & +1.6 & [+0.9, +2.3] & 0.009 & 0.018 \\" in render_latex(comparison)
    assert render_csv(comparison).count(str(records["der"]["p_value"])) == 1


@pytest.mark.parametrize(("values", "gain"), [([51], 1), ([50.1, 60.1], 0.1), ([50, 60], 0)])
def test_one_pair_or_equal_differences_give_no_p_value(values, gain):
    runs = [*make_seed_runs("lucir", [50, 60]), *make_seed_runs("der", values)]
    record = get_records_by_label(runs, "lucir")["der"]
    assert (record["gain"], record["p_value"], record["gain_low"]) == (pytest.approx(gain), None, None)
    assert "A test needs at least 2 pairs" in render_to_text(runs, 200, baseline="lucir")


def test_runs_are_paired_within_their_class_order():
    runs = [
        run
        for method, values in (("lucir", [10, 11, 70, 71]), ("der", [11, 13, 73, 76]))
        for order, start in (("1", 0), ("2", 2))
        for run in make_seed_runs(method, values[start : start + 2], **{ORDER: order})
    ]
    assert [row["gain"] for row in get_records_by_label(runs, "lucir").values()] == [1.5, 4, None, None]
    record = get_records_by_label(runs, "lucir", [ORDER])["der"]
    assert (record["pair_count"], record["p_value"]) == (4, pytest.approx(ttest_rel([1, 2, 3, 5], [0] * 4).pvalue))
    assert get_records_by_label([*runs[:2], *runs[6:]], "lucir")["der"]["pair_count"] == 0


def test_runs_that_share_a_seed_and_a_class_order_count_as_one_pair():
    runs = [*make_seed_runs("der", [52, 63], beta="1"), *make_seed_runs("der", [54, 67], beta="2")]
    record = get_records_by_label([*runs, *make_seed_runs("lucir", [50, 60])], "lucir", ["beta"])["der"]
    assert (record["pair_count"], record["gain"]) == (2, 4)


def test_runs_of_other_code_or_without_an_average_are_not_paired():
    first, second, third = (replace(run, code={"torch": "1"}) for run in make_seed_runs("der", [51, 62, 73]))
    runs = [first, replace(second, code={"torch": "2"}), replace(third, metrics={})]
    runs += [replace(run, code={"torch": "1"}) for run in make_seed_runs("lucir", [50, 60, 70])]
    assert get_records_by_label(runs, "lucir")["der"]["pair_count"] == 1


def test_each_row_gets_the_baseline_row_with_its_budget():
    runs = [
        make_stored_run(value, 0, method, **{"memory.per_class": count})
        for method, count, value in (("lucir", "5", 40), ("lucir", "20", 60), ("efc++", "5", 43), ("efc++", "20", 61))
    ]
    assert [row["gain"] for row in get_records_by_label(runs, "lucir").values()] == [3, 1, None, None]
    assert [row["gain"] for row in get_records_by_label(runs, "efc++").values()] == [None, None, -3, -1]
    assert [row["gain"] for row in get_records_by_label(runs, "lucir (memory.per_class=5)").values()] == [
        3,
        21,
        None,
        20,
    ]
    for subset, baseline, message in (
        ([*runs, make_stored_run(1, 0, "pass", **{"memory.per_class": "0"})], "lucir", "ambiguous for the row 'pass'"),
        (runs[:2], "lucir", "matches every row"),
        (runs, "lucor", "Did you mean 'lucir'"),
    ):
        with pytest.raises(UserError, match=message):
            make_comparison(subset, baseline=baseline)
