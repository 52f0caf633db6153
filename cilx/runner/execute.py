"""Executing a `RunPlan`: create, resume or reuse its MLflow run, then add the reference model."""

import json
import re
import shutil
import tempfile
from importlib.util import decode_source
from pathlib import Path

from cilx.cache.keys import compute_digest, get_plugin_sources
from cilx.cache.paths import acquire_lock, get_cache_directory
from cilx.config.resolve import get_non_default_settings
from cilx.engine.callback import ProgressCallback
from cilx.engine.distributed import ProcessGroup
from cilx.engine.factory import build_task_stream
from cilx.engine.trainer import Trainer, score_reference
from cilx.errors import DivergedError, TimeLimitReached
from cilx.report.files import write_report_files
from cilx.results.record import Record
from cilx.results.stored_run import StoredRun
from cilx.runner import identity
from cilx.runner.plan import RunPlan
from cilx.runner.provenance import get_environment_tags, get_source_tags
from cilx.runner.run_writer import MlflowRunWriter, download_last_checkpoint
from cilx.tracking.recorder import Recorder
from cilx.tracking.store import DATA_PATH_TAG, MAX_TAG_LENGTH, Store


def execute_run(
    plan: RunPlan, store: Store, callback: ProgressCallback, start_after_deadline: bool = True
) -> tuple[StoredRun, Record]:
    """Raises `TimeLimitReached` if the config's deadline passes while any training remains."""
    assert plan.packed is not None
    config = plan.config
    lock_path = get_cache_directory("runs") / compute_digest([store.uri, config.tracking.experiment, plan.identity])
    waiting_message = "Waiting for another process that is executing this run."
    with store.translate_errors(), acquire_lock(lock_path, lambda: callback.on_message(waiting_message)):
        store.require_reachable()
        run = identity.find_existing_run(plan, store)
        if plan.runtime.is_past_deadline and not start_after_deadline and not identity.is_complete(plan, run):
            raise TimeLimitReached
        if message := identity.describe_code_decision(plan, store, run):
            callback.on_message(message)
        run = run or _create_run(plan, store)
        recorder = Recorder(store, run.run_id)
        if run.finished:
            callback.on_message(f"{run.name} has finished already. Pass --again to repeat it.")
            record = store.load_record(run)
        else:
            record = _train(plan, store, run, recorder, callback)
        if config.needs_reference and record.reference_correct is None:
            callback.on_reference_start(record)
            stream = build_task_stream(config, plan.packed)
            ProcessGroup(config.hardware.devices).call_on_leader(lambda: ("reference", None))
            record.reference_correct = score_reference(config, stream, plan.packed.digest, callback)
            recorder.add_reference(record)
        return store.get_run(run.run_id), record


def _create_run(plan: RunPlan, store: Store) -> StoredRun:
    config = plan.config
    name = _format_run_name(plan)
    if earlier_count := len(store.list_runs(identity=plan.identity)):
        name += f"-{earlier_count + 1}"
    tags = get_source_tags() | {
        "cilx.identity": plan.identity,
        "cilx.code": identity.format_code_tag(plan.code),
        "cilx.method": config.method_name,
        "cilx.dataset": config.data_info.name,
        "cilx.data": plan.data_label,
        "cilx.task_sizes": str(plan.sizes),
    }
    # A listed class order can be longer than a tag, and no published figure has one.
    if len(text := json.dumps(get_non_default_settings(config))) <= MAX_TAG_LENGTH:
        tags["cilx.departures"] = text
    if source := config.data_path or getattr(config.dataset.spec, "path", None):
        tags[DATA_PATH_TAG] = str(source.expanduser().absolute())
    if "parent_run_id" in plan.settings:
        tags["mlflow.parentRunId"] = plan.settings["parent_run_id"]
    run_id = store.create_run(config.tracking.experiment, name, tags)
    store.log_dataset(run_id, config.data_info.name, plan.settings["data_digest"], source)
    return store.get_run(run_id)


def _format_run_name(plan: RunPlan) -> str:
    config = plan.config
    grid_values = (f"{path.removeprefix('method.')}={value}" for path, value in config.tracking.grid_values.items())
    parts = [config.method_name, config.data_info.name, f"b{plan.sizes[0]}", f"t{len(plan.sizes) - 1}"]
    grid_text = re.sub(r"[^\w.=+-]+", "_", "-".join(grid_values))[:80]
    return "-".join(filter(None, [*parts, grid_text, f"seed{config.seed}", plan.identity[:6]]))


def _train(plan: RunPlan, store: Store, run: StoredRun, recorder: Recorder, callback: ProgressCallback) -> Record:
    assert plan.packed is not None
    config, directory = plan.config, get_cache_directory("runs", run.run_id)
    try:
        _log_inputs(plan, run, recorder)
        writer = MlflowRunWriter(directory, recorder, config.tracking.keep_checkpoints == "all")
        trainer = Trainer(config, build_task_stream(config, plan.packed), plan.packed.digest, writer, callback)
        if checkpoint := writer.recover() or download_last_checkpoint(store, run):
            trainer.restore(checkpoint)
            callback.on_message(f"Resuming {run.name} with {len(trainer.record.correct)} tasks done.")
        elif plan.initial_checkpoint:
            trainer.restore(plan.initial_checkpoint)
        ProcessGroup(config.hardware.devices).call_on_leader(lambda: ("train", checkpoint))
        record = trainer.run()
        with tempfile.TemporaryDirectory() as report_directory:
            write_report_files(record, Path(report_directory))
            recorder.finish(record, Path(report_directory))
    except BaseException as error:
        # Other errors' messages may hold addresses or credentials, which do not belong in a shared store.
        reason = str(error) if isinstance(error, DivergedError) else type(error).__name__
        recorder.stop("FAILED" if isinstance(error, Exception | SystemExit) else "KILLED", reason)
        raise
    shutil.rmtree(directory)
    return record


def _log_inputs(plan: RunPlan, run: StoredRun, recorder: Recorder) -> None:
    if run.identity == plan.identity:
        recorder.start(plan.settings, get_environment_tags(plan))
    else:
        # MLflow's parameters are immutable, so a run that is resumed with other code keeps its first ones.
        recorder.start({}, identity.get_mixed_code_tags(plan, run))
    for path, source in get_plugin_sources(*plan.config.model_classes).items():
        recorder.store_text(decode_source(source), f"source/{path}")
    if plan.packed and plan.packed.generated_test_files:
        recorder.store_json(plan.packed.generated_test_files, "test_files.json")
