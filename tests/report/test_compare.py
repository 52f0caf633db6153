import csv
import io
import itertools
import re
from dataclasses import replace
from html import escape, unescape

import pytest
from markdown_it import MarkdownIt
from report_support import load_record, make_stored_run, render_to_text

from cilx.report import formats
from cilx.report.charts import build_charts
from cilx.report.compare import compare_runs
from cilx.report.comparison_plots import draw_chart, save_figures
from cilx.report.csv_text import format_csv
from cilx.report.html import render_html
from cilx.report.latex import render_latex
from cilx.report.series import build_series


def test_mean_and_sample_deviation_over_seeds():
    (row,) = compare_runs(
        [make_stored_run(44.96, 0), make_stored_run(42.55, 1), make_stored_run(27.76, 2)]
    ).to_records()
    assert (row["n"], row["base"], row["steps"]) == (3, 4, 2)
    assert row["avg_incremental_accuracy"] == pytest.approx(38.42, abs=0.005)
    assert row["avg_incremental_accuracy_std"] == pytest.approx(9.31, abs=0.005)
    assert row["intransigence"] is None


@pytest.mark.parametrize("path", ["recipe.base.epochs", "protocol.order_seed", "data_digest", "class_order"])
def test_runs_with_different_settings_get_separate_labelled_rows(path):
    runs = [make_stored_run(50, 0), make_stored_run(60, 1), make_stored_run(10, 2, **{path: "7"})]
    assert sorted(row["avg_incremental_accuracy"] for row in compare_runs(runs).to_records()) == [10, 55]
    assert path in render_to_text(runs)


def test_a_recipe_that_differs_between_methods_is_named():
    assert "pass: recipe.base.epochs=2.\n" in render_to_text(
        [make_stored_run(50), make_stored_run(51, 1), make_stored_run(60, method="pass", **{"recipe.base.epochs": "2"})]
    )


def test_class_orders_are_averaged_only_on_request():
    runs = [make_stored_run(value, **{"protocol.order_seed": str(value)}) for value in (10, 20, 60)]
    (row,) = compare_runs(runs, across=["protocol.order_seed"]).to_records()
    assert (row["n"], row["avg_incremental_accuracy"]) == (3, 30)


def test_failed_unfinished_and_repeated_runs_are_excluded_and_counted():
    runs = [
        make_stored_run(1, 1, status="FAILED"),
        make_stored_run(2, 2, status="KILLED"),
        make_stored_run(3, 3, status="RUNNING"),
    ]
    result = compare_runs([*runs, make_stored_run(50), make_stored_run(50, gap=4)])
    assert [(row["n"], row["joint_gap"]) for row in result.to_records()] == [(1, 4)]
    assert result.format_excluded_counts() == "Left out: 1 failed run, 1 repeated run, 2 unfinished runs."


def test_a_metric_that_some_seeds_lack_is_not_averaged():
    assert compare_runs([make_stored_run(50, 0, gap=3), make_stored_run(60, 1)]).to_records()[0]["joint_gap"] is None


def test_best_and_second_best_follow_each_metrics_direction():
    text = render_to_text(
        [make_stored_run(70, method="a"), make_stored_run(60, method="b"), make_stored_run(50, method="c")]
    )
    rows = {line.split()[0]: line.split()[2:] for line in text.splitlines() if line[:2] in ("a ", "b ", "c ")}
    assert rows["a"] == ["70.0*", "65.0*", "30.0*"]
    assert rows["b"] == ["60.0+", "55.0+", "40.0+"]
    assert rows["c"] == ["50.0", "45.0", "50.0"]


def test_many_protocols_fit_80_columns_without_wrapping_a_row():
    protocols = [(50, *[150 // steps] * steps) for steps in (5, 10, 25)]
    runs = [
        make_stored_run(40 + 20 * seed, seed, method, sizes, gap=15 + 20 * seed)
        for method, sizes, seed in itertools.product(["feat-star", "lucir+clad+cwd"], protocols, range(2))
    ]
    lines = render_to_text(runs).splitlines()
    assert max(map(len, lines)) <= 80
    assert [line.count("±14.1") for line in lines if "±14.1" in line] == [5] * 6


def test_other_formats_hold_the_numbers_marks_and_text():
    label = '=<b>50%_off & "x"</b>|'
    result = compare_runs(
        [
            make_stored_run(70, 0, label=label, gap=2),
            make_stored_run(72, 1, label=label, gap=2),
            make_stored_run(60, 0, "a_b", label=label),
        ]
    )
    rows = list(csv.DictReader(io.StringIO(formats.render_csv(result))))
    assert [(row["data"], row["avg_incremental_accuracy"]) for row in rows] == [
        (f"'{label}", "60.0"),
        (f"'{label}", "71.0"),
    ]
    html = MarkdownIt().enable("table").render(formats.render_markdown(result))
    for expected in (escape(label), "<strong>71.0 ± 1.4</strong>", "<em>60.0</em>", "<td>a_b</td>"):
        assert expected in html
    latex = render_latex(result)
    for expected in (r"\textless{}b\textgreater{}50\%\_off \& ", r"a\_b & 1 & \underline{60.0}", "$-$2.0"):
        assert expected in latex


def test_user_text_is_escaped_in_every_format():
    assert "[red]x[/red] :smile:" in render_to_text([make_stored_run(50, label="[red]x[/red] :smile:")], each_run=True)
    assert format_csv([["=1+1", -1.5, 'a,"b"']]) == '\'=1+1,-1.5,"a,""b"""\n'


def with_addon(accuracy, seed, method="lucir+clad", **changes):
    return make_stored_run(
        accuracy, seed, method, **{"clad.eta": "4", "addons": method, "code_digest": method} | changes
    )


def test_an_add_ons_gain_is_paired_by_seed():
    hosts = [make_stored_run(value, seed, "lucir") for seed, value in ((0, 10), (1, 50), (2, 90))]
    other_recipe = make_stored_run(0, 0, "lucir", **{"recipe.base.epochs": "2"})
    runs = [*hosts, other_recipe, with_addon(53, 1), with_addon(11, 0), with_addon(99, 7)]
    (gain,) = (gain for row in compare_runs(runs).to_records() for gain in row["gains"])
    assert (gain["over"], gain["n"], gain["avg_incremental_accuracy"], gain["forgetting"]) == ("lucir", 2, 2, -2)
    assert gain["avg_incremental_accuracy_std"] == pytest.approx(2**0.5)
    assert "+2.0±1.4" in render_to_text(runs)


def test_two_add_ons_gain_over_each_alone_and_averaged_orders_pair_by_order():
    runs = [
        with_addon(order + gain, 0, method, **{"protocol.order_seed": str(order)})
        for method, gain in (("lucir+clad", 1), ("lucir+clad+cwd", 4))
        for order in (10, 40)
    ]
    (gain,) = compare_runs(runs, ["protocol.order_seed"]).to_records()[1]["gains"]
    assert (gain["over"], gain["n"], gain["final_accuracy"], gain["final_accuracy_std"]) == ("lucir+clad", 2, 3, 0)


@pytest.mark.parametrize(
    ("label", "sizes", "shown"),
    [
        ("cifar100", (50, *[5] * 10), True),
        ("cifar100 (partial copy: 100 classes, 500 + 100 images)", (50, *[5] * 10), False),
        ("cifar100 (own images)", (50, *[5] * 10), False),
        ("cifar100", (50, 4, 6, *[5] * 8), False),
    ],
)
def test_published_figures_match_only_the_same_experiment(label, sizes, shown):
    result = compare_runs([replace(make_stored_run(64, sizes=sizes, label=label), non_default_settings={"rad": {}})])
    assert ("64.0 / 65.3" in formats.render_markdown(result)) == shown
    assert ("65.3" in formats.render_csv(result), "65.3" in render_latex(result)) == (shown, shown)


def test_curves_and_matrices_are_means_over_seeds():
    comparison = compare_runs([make_stored_run(60, 0), make_stored_run(80, 1), make_stored_run(90, 0, "best")])
    (table,) = comparison.tables
    best, second = build_series(table, (4, 2, 2), load_record)
    assert (best.label, second.matrix) == ("best", [[70], [70, 0], [60, 60, 60]])
    (chart,) = build_charts(comparison, table, (4, 2, 2), [best, second])
    (axes,) = draw_chart(chart, "title").axes
    line = axes.lines[1]
    assert (axes.get_legend().get_texts()[1].get_text(), list(line.get_xdata())) == ("rad", [4, 6, 8])
    assert list(line.get_ydata()) == pytest.approx([70, 70 * 4 / 6, 60])


def test_the_html_report_is_complete_self_contained_and_escaped(tmp_path):
    label = '<b>50%_off & "x"</b> $\\frac$ ../é'
    result = compare_runs(
        [make_stored_run(20 + n, 0, f"m{n}", label=label, gap=n, precision=f"<i>{n % 2}") for n in range(17)]
    )
    page = render_html(result, load_record)
    assert unescape(re.search("<h2>(.*?)</h2>", page)[1]) == label
    assert not re.search(r"<b>|<i>|<script|https?:|href=|src=\"(?!data:)", page)
    assert (page.count("<img"), page.count('<table class="heat'), page.count('class="rank0"')) == (4, 17, 5)
    saved = save_figures(result, load_record, tmp_path)
    assert sorted(saved) == sorted(tmp_path.iterdir())
    assert [path.read_bytes()[:4] for path in saved] == [b"%PDF", b"\x89PNG"] * 4


def add_code(run, **code):
    return replace(run, code={"torch": "2.16.0", "cilx.engine.fitter": "a"} | code)


@pytest.mark.parametrize("change", [{"cilx.engine.fitter": "b"}, {"torch": "2.11.0"}])
def test_no_gain_is_computed_across_code_versions_and_every_format_says_so(change):
    host, addon = add_code(make_stored_run(50, method="replay")), make_stored_run(57, method="replay+clad")
    assert compare_runs([host, add_code(addon, clad="c")]).to_records()[1]["gains"]
    comparison = compare_runs([host, add_code(addon, **change)])
    assert not comparison.to_records()[1]["gains"]
    assert not compare_runs([host, addon]).to_records()[1]["gains"]
    for write in (formats.render_csv, formats.render_markdown, render_latex):
        assert f"differ in the code or version of {next(iter(change))}" in write(comparison)


@pytest.mark.parametrize(
    ("path", "values"),
    [("memory.per_class", ("100", "1")), ("device", ("cpu", "cuda")), ("extra_data", ("none", "all tasks"))],
)
def test_unequal_budgets_of_different_methods_are_named(path, values):
    runs = [
        make_stored_run(50, method=method, **{path: value})
        for method, value in zip(("replay", "icarl"), values, strict=True)
    ]
    assert all(f"{path}={value}" in render_to_text(runs) for value in values)


def test_one_seed_on_two_devices_gives_two_rows_and_counts_once_across_code():
    assert [
        row["n"]
        for row in compare_runs([make_stored_run(50, device="cpu"), make_stored_run(60, device="cuda")]).to_records()
    ] == [1, 1]
    runs = [
        make_stored_run(50, code_digest="new"),
        make_stored_run(60, code_digest="old"),
        make_stored_run(70, 1, code_digest="old"),
    ]
    (row,) = compare_runs(runs, ["code_digest"]).to_records()
    assert (row["n"], row["avg_incremental_accuracy"]) == (2, 60)


def test_extensions_are_averaged_only_if_their_parents_are():
    parents = [make_stored_run(1, 0), make_stored_run(1, 1), make_stored_run(1, 2, **{"recipe.base.epochs": "2"})]
    children = [make_stored_run(9, seed, label="more", parent_run_id=run.run_id) for seed, run in enumerate(parents)]
    for runs, expected in (([*parents, *children], [1, 2]), (children, [1, 1, 1])):
        assert sorted(row["n"] for row in compare_runs(runs).to_records() if row["data"] == "more") == expected


def test_rows_that_average_over_different_class_orders_are_noted():
    path = "protocol.order_seed"
    runs = [make_stored_run(50, method=method, **{path: seed}) for method in ("pass", "rad") for seed in "17"]
    assert compare_runs(runs, [path]).tables[0].notes == [f"Means are over seeds and {path}."]
    assert "pass has 1, 7; rad has 1." in compare_runs(runs[:3], [path]).tables[0].notes[0]
