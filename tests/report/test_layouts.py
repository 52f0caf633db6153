"""Labels, columns, the papers' layouts and the figures of a grid."""

import base64
import csv
import io
import itertools
import math
import re
import shutil
import subprocess
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from report_support import add_sweep_tag, load_record, make_comparison, make_stored_run, move_to_dataset, render_to_text
from rich.console import Console

from cilx.errors import UserError
from cilx.report.charts import build_charts
from cilx.report.columns import parse_columns
from cilx.report.comparison_plots import save_figures
from cilx.report.formats import render_csv, render_markdown
from cilx.report.html import render_html
from cilx.report.latex import render_latex
from cilx.report.options import Layout
from cilx.report.series import build_series
from cilx.report.svg import draw_svg
from cilx.report.terminal_comparison import print_comparison
from cilx.results.tags import LABEL_TAG, SHARED_DEVICE_TAG, select_sweep_runs

SIZES = (4, 2, 2)
COSTS = {"parameter_count": 11_220_132, "state_bytes": 6_144_000, "training_seconds": 1500, "backbone_passes": 8}
AWKWARD_LABEL = '[*] 50%_off & "x" <b>#1</b> $\\frac$ ~^|{} -- β=2 λ é'


def list_labels(runs, **options):
    return [row["label"] for row in make_comparison(runs, **options).to_records()]


def list_latex_rows(runs, **options):
    """The texts of each row of the first table, without their markup."""
    body = render_latex(make_comparison(runs, **options)).split(r"\toprule")[1].split(r"\bottomrule")[0]
    body = re.sub(r"\\phantom\{.*?\$\}|\\multicolumn\{\d+\}\{c\}| \(\$\\\w+\$\)", "", body)
    body = re.sub(r"\\(textbf|underline|mathbf)|[{}$]", "", body)
    return [line.removesuffix(r" \\").split(" & ") for line in body.splitlines() if line.endswith(r"\\")]


def make_variant_run(accuracy=50, seed=0, **fields):
    return make_stored_run(accuracy, seed, **{f"method.{name}": str(value).lower() for name, value in fields.items()})


def test_a_row_is_named_by_the_setting_that_distinguishes_it():
    runs = [make_stored_run(50, 0, "der", **{"memory.per_class": count, "code_digest": count}) for count in ("20", "5")]
    assert list_labels([*runs, make_stored_run(1)]) == ["der (memory.per_class=5)", "der (memory.per_class=20)", "rad"]
    assert list_labels(runs[::-1]) == list_labels(runs)
    assert "code_digest=5" in render_to_text(runs)


def test_one_change_at_a_time_names_only_that_change_and_notes_the_rest():
    runs = [make_variant_run(alpha=alpha, beta=beta) for alpha, beta in ((1, 1), (1, 2), (2, 1))]
    assert list_labels(runs) == ["rad", "rad (method.beta=2)", "rad (method.alpha=2)"]
    assert "rad, unless stated: method.alpha=1, method.beta=1." in render_to_text(runs)


@given(
    st.lists(
        st.dictionaries(st.sampled_from("abc"), st.sampled_from(["1", "2", "x" * 50 + "1", "x" * 50 + "2"])),
        min_size=1,
        max_size=8,
    )
)
def test_labels_are_unique_even_under_one_name(variants):
    runs = [make_variant_run(**fields) for fields in variants]
    for assignments in ([], ["rad=Ours"]):
        labels = list_labels(runs, labels=assignments)
        assert len(set(labels)) == len(labels) == len({frozenset(fields.items()) for fields in variants})


def test_labels_come_from_the_flag_then_the_experiment_file_then_the_run():
    plain = make_variant_run(beta=1)
    tagged = replace(make_variant_run(beta=2), tags={LABEL_TAG: "From run"})
    swept = add_sweep_tag(tagged, label="From file")
    assert list_labels([plain, tagged]) == ["rad", "From run"]
    assert list_labels([plain, add_sweep_tag(swept, "other", time=1)]) == ["rad", "From file"]
    assert list_labels([plain, swept], labels=["From file=a=b", f"{plain.run_id[:8]}=RAD"]) == ["RAD", "a=b"]
    runs = [plain, make_variant_run(beta=2)]
    assert list_labels(runs, labels=["rad (method.beta=2)=Strong"]) == ["rad", "Strong"]
    assert list_labels(runs, labels=["rad=RAD", "method.beta=b"]) == ["RAD (b=1)", "RAD (b=2)"]
    assert "Strong: method.beta=2." in render_to_text(runs, labels=["rad (method.beta=2)=Strong"])


@pytest.mark.parametrize(
    ("assignment", "message"), [("rad", "NAME=TEXT"), ("rda=x", "Did you mean 'rad'"), ("rad= ", "1 to 200")]
)
def test_an_invalid_label_is_refused(assignment, message):
    with pytest.raises(UserError, match=message):
        make_comparison([make_stored_run(50)], labels=[assignment])


def test_a_sweep_selects_the_runs_of_its_latest_file_on_each_data_set():
    dropped, kept = (add_sweep_tag(make_stored_run(50), file_digest=digest, time=ord(digest)) for digest in "ab")
    elsewhere = move_to_dataset(add_sweep_tag(make_stored_run(50)), "cars")
    old, new = (add_sweep_tag(make_stored_run(50), entry_digest="e", time=time) for time in (1, 2))
    assert select_sweep_runs([new, old], "table") == select_sweep_runs([old, new], "table") == [new]
    assert select_sweep_runs([dropped, kept, elsewhere, make_stored_run(1)], "table") == [kept, elsewhere]
    with pytest.raises(UserError, match="Did you mean 'table'"):
        select_sweep_runs([kept], "tabel")


def test_empty_columns_are_dropped_unless_requested_and_missing_costs_stay_missing():
    new, old = make_stored_run(60, method="strata"), make_stored_run(50)
    runs = [replace(new, metrics=new.metrics | COSTS), old]
    assert list_latex_rows(runs)[0] == ["Method", "n", "Avg", "Final", "F"]
    columns = parse_columns("gap, Avg,parameters,memory,time,passes")
    assert list_latex_rows(runs, columns=columns) == [
        ["Method", "Gap", "Avg", "Params (M)", "State (MB)", "Time (min)", "Passes"],
        ["rad", "--", "50.0", "--", "--", "--", "--"],
        ["strata", "--", "60.0", "11.2", "6.14", "25", "8"],
    ]
    rows = list(csv.DictReader(io.StringIO(render_csv(make_comparison(runs, columns=columns)))))
    assert ([row["backbone_passes"] for row in rows], "forgetting" in rows[0]) == (["", "8.0"], False)
    with pytest.raises(UserError, match="Did you mean 'parameters'"):
        parse_columns("avg,params")


def test_a_time_column_notes_shared_and_unequal_hardware():
    runs = [
        replace(make_stored_run(50, 0), tags={"device": "cuda (H100)", SHARED_DEVICE_TAG: "true"}),
        replace(make_stored_run(50, 1), tags={"device": "cuda (T4)"}),
    ]
    text = render_to_text(runs, 200, columns=parse_columns("time"))
    assert "1 of the runs shared their device" in text
    assert "different hardware: cuda (H100), cuda (T4)" in text
    assert "hardware" not in render_to_text(runs)


def make_protocol_runs(accuracies):
    return [
        move_to_dataset(make_stored_run(accuracy + offset, method=method, sizes=sizes, addons=method), dataset)
        for method, accuracy in accuracies.items()
        for dataset, sizes, offset in (("cars", SIZES, 0), ("cars", (4, 1, 1, 1, 1), 1), ("cub", SIZES, 2))
    ]


def test_data_sets_stand_side_by_side_and_validation_runs_apart():
    runs = make_protocol_runs({"pass": 40, "rad": 50})[:-1]
    assert list_latex_rows(runs, columns=parse_columns("avg"), labels=["cub=CUB-200"], method_order=["rad"]) == [
        ["", "cars", "CUB-200"],
        ["Method", "2 steps", "4 steps", "2 steps"],
        ["rad", "50.0", "51.0", "--"],
        ["pass", "40.0", "41.0", "42.0"],
    ]
    validation_run = make_stored_run(9, label="digits (validation)", **{"dataset.holdout": "0.1"})
    for options, expected_count in (({}, 2), ({"side_by_side": False}, 3)):
        latex = render_latex(make_comparison([*runs, validation_run], **options))
        assert latex.count(r"\begin{table}") == expected_count


def test_a_data_set_label_keeps_remarks_unless_it_names_them():
    runs = [make_stored_run(50, label="digits (own images)")]
    titles = [make_comparison(runs, labels=[f"{name}=D"]).tables[0].title for name in ("digits", runs[0].data_label)]
    assert titles == ["D (own images)", "D"]


def test_a_row_with_other_settings_on_each_data_set_is_noted():
    changed = replace(make_variant_run(beta=2), non_default_settings={"": {"method.beta": 2}})
    text = render_to_text([make_variant_run(beta=1), move_to_dataset(changed, "cub")], side_by_side=True)
    assert "rad: method.beta=2 on cub; method.beta=1 on digits." in text


def make_ablation_runs():
    paths = ["method.rotation", "method.distillation"]
    return [
        add_sweep_tag(make_variant_run(10 + rotation + 2 * kept, rotation=rotation, distillation=kept), paths=paths)
        for rotation, kept in itertools.product([True, False], repeat=2)
    ]


def test_an_ablation_gets_tick_marks():
    assert list_latex_rows(make_ablation_runs(), columns=parse_columns("avg")) == [
        ["Components", ""],
        ["Rotation", "Distillation", "Avg"],
        ["", "", "10.0"],
        [r"\checkmark", "", "11.0"],
        ["", r"\checkmark", "12.0"],
        [r"\checkmark", r"\checkmark", "13.0"],
    ]
    assert list_latex_rows(make_ablation_runs(), layout=Layout.METHODS)[0][0] == "Method"


def test_a_terminal_without_unicode_gets_plain_rules_and_tick_marks():
    stream = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    print_comparison(Console(file=stream, width=80), make_comparison(make_ablation_runs()))
    assert re.search(rb"\nx +x +1 +13\.0\*", stream.buffer.getvalue())


def test_a_label_that_repeats_another_rows_is_refused():
    runs = [make_variant_run(beta=1), make_variant_run(beta=2), make_stored_run(1, method="pass")]
    with pytest.raises(UserError, match="2 rows have the label"):
        make_comparison(runs, labels=["pass=rad (method.beta=1)"])


def test_add_ons_are_components_of_an_ablation():
    runs = [make_stored_run(len(method), method=method) for method in ("efc++", "efc+++cwd", "efc+++clad+cwd")]
    assert list_latex_rows(runs, layout=Layout.ABLATION, columns=parse_columns("avg"))[1:] == [
        ["clad", "cwd", "Avg"],
        ["", "", "5.0"],
        ["", r"\checkmark", "9.0"],
        [r"\checkmark", r"\checkmark", "14.0"],
    ]


def test_add_ons_follow_their_hosts_with_paired_gains():
    accuracies = {"lucir": 50, "lucir+clad": 51.41, "lwf": 30, "lucir+cwd": 55, "lucir+clad+cwd": 54.5}
    options = {"columns": parse_columns("avg"), "layout": Layout.ADDONS, "digits": 2, "method_order": list(accuracies)}
    labels = ["lucir+cwd=CwD", "lucir+clad+cwd=CwD + CLAD", "clad=CLAD"]
    rows = list_latex_rows(make_protocol_runs(accuracies), labels=labels, **options)
    assert rows[0] == ["", "cars (B=4)", "cub (B=4)"]
    assert [row[:3] for row in rows[1:]] == [
        ["Method", "S=2", "S=1"],
        ["lucir", "50.00", "51.00"],
        ["+ CLAD", "51.41_+1.41", "52.41_+1.41"],
        ["lwf", "30.00", "31.00"],
        ["CwD", "55.00", "56.00"],
        ["+ CLAD", "54.50_-0.50", "55.50_-0.50"],
    ]


def test_a_long_label_and_every_column_fit_the_terminal():
    run = make_stored_run(50, gap=3)
    runs = [replace(run, metrics=run.metrics | COSTS)]
    columns = parse_columns("n,avg,final,intransigence,gap,forgetting,top5,parameters,memory,time,passes")
    lines = render_to_text(runs, 60, columns=columns, labels=["rad=" + "word " * 20]).splitlines()
    numbers = [text for line in lines if line.startswith("word") for text in line.split() if text != "word"]
    assert numbers == ["1", "50.0", "45.0", "-3.0", "3.0", "50.0", "-", "11.2", "6.14", "25", "8"]


def test_a_label_stays_text_in_markdown_and_html():
    runs = [make_variant_run(beta=1), make_variant_run(beta=2)]
    comparison = make_comparison(runs, labels=["rad (method.beta=1)=1. <b>a</b>", "rad (method.beta=2)=+ *b*"])
    markdown = MarkdownIt().enable("table").render(render_markdown(comparison))
    for expected in ("<td>1. &lt;b&gt;a&lt;/b&gt;</td>", "<td>+ *b*</td>", "<p>1. &lt;b&gt;", "<p>+ *b*: "):
        assert expected in markdown
    page = render_html(comparison, load_record)
    assert "<b>" not in page
    images = [ElementTree.fromstring(base64.b64decode(text)) for text in re.findall(r"base64,(.*?)\"", page)]
    assert "1. <b>a</b>" in list(images[0].itertext())


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex with booktabs")
def test_every_layout_compiles_with_awkward_labels(tmp_path):
    runs = make_protocol_runs({"lucir": 50, "lucir+clad": 49})
    options = {"labels": [f"lucir={AWKWARD_LABEL}", f"cub={AWKWARD_LABEL}"], "caption": AWKWARD_LABEL}
    tables = [make_comparison(runs, layout=layout, baseline="lucir", **options) for layout in Layout]
    body = "".join(map(render_latex, [*tables, make_comparison(make_ablation_runs(), latex_label="tab:a")]))
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "tables.tex").write_text(f"{preamble}\n{body}\\end{{document}}", encoding="utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "-draftmode", "tables.tex"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stdout


def list_charts(comparison, loader=load_record):
    (table,) = comparison.tables
    return {chart.name: chart for chart in build_charts(comparison, table, SIZES, build_series(table, SIZES, loader))}


def test_a_grid_over_one_setting_gets_a_line_for_each_method(tmp_path):
    runs = [make_variant_run(20 + beta + seed, seed, alpha=1, beta=beta) for beta in (10, 0.5, 2) for seed in (0, 2)]
    runs += [make_variant_run(90, alpha=3, beta=2)]
    runs += [make_stored_run(60 + beta, method="pass", **{"method.beta": str(beta)}) for beta in (2, 10)]
    comparison = make_comparison(runs)
    charts = list_charts(comparison)
    assert list(charts["method.beta"].x_ticks.values()) == ["0.5", "2", "10"]
    assert [(trace.label, list(trace.x), list(trace.y)) for trace in charts["method.beta"].traces] == [
        ("pass", [1, 2], [62, 70]),
        ("rad", [0, 1, 2], [21.5, 23, 31]),
    ]
    assert charts["method.beta"].traces[1].y_spread == pytest.approx([2**0.5] * 3)
    assert [list(trace.y) for trace in charts["method.alpha"].traces] == [[23, 90]]
    # Higher accuracies are nearer the top, in proportion.
    line = re.findall(r'<polyline points="(.*?)"', draw_svg(charts["method.beta"]))[2]
    first, second, third = (float(point.split(",")[1]) for point in line.split())
    assert (first - second) / (first - third) == pytest.approx(1.5 / 9.5, abs=0.01)
    assert first > third
    assert tmp_path / "digits-b4-t2-method-beta.pdf" in save_figures(comparison, load_record, tmp_path)


def test_accuracies_that_were_not_scored_are_missing_in_tables_and_figures(tmp_path):
    def load_partial_record(run):
        record = load_record(make_stored_run(50))
        return record.model_copy(update={"correct": [*record.correct[:2], [None] * 6 + [70] * 2]})

    # MLflow's latest value of forgetting is that after task 1.
    partial_run = replace(make_stored_run(50), metrics={"forgetting": 10})
    comparison = make_comparison([partial_run, make_stored_run(60, method="pass")])
    assert r"rad & 1 & -- & -- & -- \\" in render_latex(comparison)
    (chart,) = list_charts(comparison, load_partial_record).values()
    assert [math.isnan(value) for value in chart.traces[0].y] == [False, False, True]
    assert "nan" not in draw_svg(chart)
    page = render_html(comparison, load_partial_record)
    assert (page.count('class="missing"'), page.count("70.0 on task 2 after 2")) == (4, 2)
    assert len(save_figures(comparison, load_partial_record, tmp_path)) == 2
