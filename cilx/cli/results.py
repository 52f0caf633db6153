"""`cilx show`, `cilx analyze` and `cilx compare`. None imports torch."""

import io
import re
import shutil
import sys
import tempfile
from dataclasses import asdict
from enum import StrEnum
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from cilx.cli.console import JsonFlag, create_console, pause_garbage_collection, print_json
from cilx.errors import UserError, format_truncated_list, make_unknown_name_error
from cilx.report.options import Layout, ReportOptions

if TYPE_CHECKING:
    from cilx.report.compare import Comparison
    from cilx.report.series import RecordLoader
    from cilx.results.stored_run import StoredRun

RunArgument = Annotated[str, Argument(metavar="RUN", help="A run's id, the start of its id, or its name.")]


class Format(StrEnum):
    TABLE = "table"
    MARKDOWN = "markdown"
    LATEX = "latex"
    CSV = "csv"
    JSON = "json"
    HTML = "html"


@pause_garbage_collection()
def show(reference: RunArgument, as_json: JsonFlag = False) -> None:
    """Print one run: its results, its accuracy matrix and its settings."""
    from cilx.report import terminal
    from cilx.results.stored_run import build_run_result
    from cilx.tracking.store import Store

    store = Store()
    (run,) = store.find_runs(reference)
    record = store.load_record(run)
    if as_json:
        print_json(build_run_result(run, record))
        return
    output = create_console()
    settings = sorted(item for item in run.settings.items() if item[0] != "class_order")
    parts = [
        terminal.build_key_value_table(settings),
        *terminal.build_matrix_tables(record, output.width),
        terminal.build_task_table(record),
    ]
    for part in parts:
        output.print(part, "")
    output.print(terminal.build_run_summary(run, record))


@pause_garbage_collection()
def analyze(
    reference: RunArgument,
    out: Annotated[Path | None, Option(file_okay=False, help="Also save the figures in this directory.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Which base classes a run forgot, and how that follows their similarity to later classes."""
    from cilx.report.analysis import analyse_forgetting, describe_analysis
    from cilx.report.files import write_analysis_files
    from cilx.tracking.store import Store

    store = Store()
    (run,) = store.find_runs(reference)
    if not run.finished or len(run.task_sizes) < 2:
        cause = "has a single task" if run.finished else "has not finished"
        raise UserError(f"Run {run.name} {cause}. Analysis needs a finished run with at least one step.")
    record = store.load_record(run)
    if not record.similarity:
        raise UserError(
            f"Run {run.name} was extended with new classes, so its base model never scored them. Analyze the first "
            "run of its lineage."
        )
    analysis = analyse_forgetting(record)
    with tempfile.TemporaryDirectory() as directory:
        write_analysis_files(record, analysis, Path(directory))
        store.upload_directory(run, Path(directory), "analysis")
        if out:
            shutil.copytree(directory, out, dirs_exist_ok=True, copy_function=shutil.copyfile)
    if as_json:
        print_json({"run_id": run.run_id, "method": run.method, **asdict(analysis)})
        return
    output = create_console()
    for part in describe_analysis(analysis):
        output.print(part, "")
    output.print(f"The figures are among the artifacts of {run.name} in MLflow, under analysis/.")


def _make_table_option(help: str, *names: str, **details: Any) -> Any:
    return Option(*names, help=help, rich_help_panel="Table", **details)


def compare(
    references: Annotated[list[str] | None, Argument(metavar="[RUN]...", help="Only these runs.")] = None,
    dataset: Annotated[list[str] | None, Option(help="Only this data set; repeatable, and sets the order.")] = None,
    method: Annotated[
        list[str] | None, Option(help="Only this method, as in lucir+clad; repeatable, and sets the order.")
    ] = None,
    experiment: Annotated[str | None, Option(help="Only this MLflow experiment.")] = None,
    sweep: Annotated[
        str | None, Option(metavar="FILE", help="Only this experiment file's runs, in its order and with its labels.")
    ] = None,
    across: Annotated[
        list[str] | None, Option(metavar="PATH", help="Average over this setting too, as in protocol.order_seed.")
    ] = None,
    baseline: Annotated[
        str | None, Option(metavar="METHOD", help="Test each row's gain over this method, or over a row by its label.")
    ] = None,
    each_run: Annotated[bool, Option("--each-run", help="Also list the runs behind each mean.")] = False,
    output_format: Annotated[Format, Option("--format", help="How to print the tables.")] = Format.TABLE,
    plots: Annotated[
        Path | None, Option(metavar="DIR", file_okay=False, help="Also save the figures here, as PDF and PNG.")
    ] = None,
    columns: Annotated[
        str | None,
        _make_table_option(
            "Comma-separated, from: n, avg, final, intransigence, gap, forgetting, top5, final-top5, parameters, "
            "memory, time, passes.",
            metavar="NAMES",
        ),
    ] = None,
    label: Annotated[
        list[str] | None,
        _make_table_option("Rename a method, row, run, add-on, data set or setting; repeatable.", metavar="NAME=TEXT"),
    ] = None,
    layout: Annotated[
        Layout, _make_table_option("Rows by name, as tick marks, or as add-ons under their hosts.")
    ] = Layout.AUTO,
    side_by_side: Annotated[
        bool | None,
        _make_table_option("Data sets in one table; the default in LaTeX and HTML.", "--side-by-side/--separate"),
    ] = None,
    digits: Annotated[int, _make_table_option("Decimals of accuracies.", min=0, max=6)] = 1,
    deviation: Annotated[bool, _make_table_option("Print the deviation beside each mean.")] = True,
    bare: Annotated[
        bool, _make_table_option("Move the notes to stderr; omit add-ons' gains and published figures.", "--bare")
    ] = False,
    caption: Annotated[str | None, _make_table_option("In place of the table's title.", metavar="TEXT")] = None,
    latex_label: Annotated[str | None, _make_table_option("The key for LaTeX's \\ref.", metavar="KEY")] = None,
) -> None:
    """Tabulate methods by protocols: accuracy, forgetting and costs over seeds."""
    # Not for the records below: each download leaves a thread that only a garbage collection ends.
    with pause_garbage_collection():
        from cilx.report.columns import parse_columns
        from cilx.report.compare import compare_runs, find_varied_class_order_paths
        from cilx.results.stored_run import normalize_method_name

        options = ReportOptions(
            columns=None if columns is None else parse_columns(columns),
            baseline=baseline,
            labels=label or (),
            method_order=[normalize_method_name(name) for name in method or ()],
            dataset_order=dataset or (),
            sweep=None if sweep is None else re.sub(r"\.(ya?ml|json)$", "", Path(sweep).name),
            layout=layout,
            side_by_side=side_by_side,
            digits=digits,
            deviation=deviation,
            bare=bare,
            caption=caption,
            latex_label=latex_label,
        )
        store, runs = _select_runs(references, experiment, across, options)
        class_order_paths = [] if sweep is None else find_varied_class_order_paths(runs)
        comparison = compare_runs(runs, list(dict.fromkeys([*(across or ()), *class_order_paths])), options)
    messages = create_console(stderr=output_format is not Format.TABLE)
    by_id = {run.run_id: run for run in runs}
    # The figures need only the counts. Keeping the rest of hundreds of records slows every garbage collection.
    unused_fields: dict[str, Any] = {"confusion": [], "similarity": [], "losses": {}, "calibration": None}
    read_once = cache(lambda run_id: store.load_record(by_id[run_id]).model_copy(update=unused_fields))
    if plots:
        from cilx.report.comparison_plots import save_figures

        saved = save_figures(comparison, lambda run: read_once(run.run_id), plots)
        messages.print(f"Saved {len(saved)} figures in {plots}.", soft_wrap=True)
    _print_comparison(comparison, output_format, lambda run: read_once(run.run_id), each_run)
    if bare:
        from cilx.report.main_table import list_footnotes

        for note in list_footnotes(comparison):
            create_console(stderr=True).print(note, soft_wrap=True)
    if not comparison.tables:
        messages.print("There are no finished runs here. Start one with `cilx run`.")
    if comparison.excluded_counts:
        messages.print(comparison.format_excluded_counts())


def _print_comparison(
    comparison: "Comparison", output_format: Format, load_record: "RecordLoader", each_run: bool
) -> None:
    from cilx.report import formats, latex, terminal_comparison

    if output_format in (Format.MARKDOWN, Format.LATEX) and isinstance(sys.stdout, io.TextIOWrapper):
        # Their readers expect UTF-8, and a redirected stream on Windows has an encoding without tick marks.
        sys.stdout.reconfigure(encoding="utf-8")
    match output_format:
        case Format.TABLE:
            terminal_comparison.print_comparison(create_console(), comparison, each_run)
        case Format.MARKDOWN:
            print(formats.render_markdown(comparison), end="")
        case Format.LATEX:
            print(latex.render_latex(comparison), end="")
        case Format.CSV:
            print(formats.render_csv(comparison), end="")
        case Format.JSON:
            print_json(comparison.to_records())
        case Format.HTML:
            from cilx.report.html import render_html

            print(render_html(comparison, load_record))


def _select_runs(
    references: list[str] | None, experiment: str | None, across: list[str] | None, options: ReportOptions
) -> tuple[Any, list["StoredRun"]]:
    """The store, or None if there is none, and the runs that pass the filters."""
    from cilx.results.tags import select_sweep_runs
    from cilx.tracking.sqlite import NoStoreError
    from cilx.tracking.store import Store

    dataset, method = options.dataset_order, options.method_order
    try:
        store = Store()
    except NoStoreError:
        if references or experiment or options.sweep:
            raise
        return None, []
    runs = store.list_runs(experiment)
    if options.sweep is not None:
        runs = select_sweep_runs(runs, options.sweep)
    if references:
        selected_ids = {run.run_id for run in runs}
        runs = store.find_runs(*references)
        _reject_excluded([run for run in runs if run.run_id not in selected_ids], "--experiment or --sweep")
    for what, requested, present in (
        ("data set", dataset, {run.dataset for run in runs}),
        ("method", method, {run.method for run in runs}),
        ("setting", across, {path for run in runs for path in run.settings}),
    ):
        if runs and (absent := sorted(set(requested or ()) - present)):
            raise make_unknown_name_error(f"{what} among these runs:", absent[0], present)
    excluded = [
        run for run in runs if (dataset and run.dataset not in dataset) or (method and run.method not in method)
    ]
    _reject_excluded(excluded if references else [], "--dataset or --method")
    excluded_ids = {run.run_id for run in excluded}
    return store, [run for run in runs if run.run_id not in excluded_ids]


def _reject_excluded(runs: list["StoredRun"], flags: str) -> None:
    if runs:
        raise UserError(
            f"{flags} excludes the named runs {format_truncated_list(run.name for run in runs)}. Remove either."
        )
