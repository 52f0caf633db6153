"""Stored runs that need no training, and a comparison's text in each format."""

import io
import itertools
from dataclasses import replace

from rich.console import Console

from cilx.report import terminal_comparison
from cilx.report.compare import compare_runs
from cilx.report.options import ReportOptions
from cilx.results.record import Record
from cilx.results.stored_run import StoredRun
from cilx.results.tags import SweepTag, format_sweep_key

_ids = itertools.count()


def make_stored_run(
    accuracy, seed=0, method="rad", sizes=(4, 2, 2), status="FINISHED", label="digits", gap=None, **changes
):
    settings = {"seed": str(seed), "data_digest": "d", "recipe.base.epochs": "20", "protocol.order_seed": "1993"}
    settings["class_order"] = f"drawn with {changes.get('protocol.order_seed')}"
    metrics = {"avg_incremental_accuracy": accuracy, "final_accuracy": accuracy - 5, "forgetting": 100 - accuracy}
    metrics |= {} if gap is None else {"intransigence": -gap, "joint_gap": gap}
    return StoredRun(
        f"{next(_ids):08x}" * 4, "name", status, method, "digits", label, sizes, settings | changes, metrics
    )


def load_record(run):
    right = int(run.metrics["avg_incremental_accuracy"])
    tasks = [list("abcd"), list("ef"), list("gh")]
    return Record(tasks=tasks, total=[100] * 8, correct=[[right] * 4, [right] * 4 + [0] * 2, [right - 10] * 8])


def make_comparison(runs, across=(), **options):
    return compare_runs(runs, across, ReportOptions(**options))


def render_to_text(runs, width=80, each_run=False, **options):
    console = Console(file=io.StringIO(), width=width)
    terminal_comparison.print_comparison(console, make_comparison(runs, **options), each_run)
    return console.file.getvalue()


def move_to_dataset(run, dataset):
    settings = run.settings | {"dataset.name": dataset, "data_digest": dataset}
    return replace(run, dataset=dataset, data_label=dataset, settings=settings)


def add_sweep_tag(run, sweep="table", **fields):
    tag = SweepTag(**{"method_index": 0, "dataset_index": 0, "file_digest": "a", "time": 0} | fields)
    return replace(run, tags=run.tags | {format_sweep_key(sweep): tag.model_dump_json()})
