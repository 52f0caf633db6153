"""Where a run's checkpoints go, and which one it resumes from."""

from dataclasses import replace
from pathlib import Path

from cilx.engine.checkpoint import Checkpoint, load_if_intact
from cilx.engine.trainer import RunWriter
from cilx.errors import UserError
from cilx.results.record import Record
from cilx.results.stored_run import StoredRun
from cilx.tracking.recorder import Recorder
from cilx.tracking.store import Store

_SERIES = ("losses", "metrics")


class MlflowRunWriter(RunWriter):
    """Keeps the latest checkpoint in `directory`, and uploads those of finished tasks to MLflow."""

    def __init__(self, directory: Path, recorder: Recorder, upload_every_task: bool) -> None:
        self._latest = directory / "latest.safetensors"
        self._recorder = recorder
        self._upload_every_task = upload_every_task

    def log(self, record: Record) -> None:
        self._recorder.log(record)

    def save(self, checkpoint: Checkpoint, finished_task: int | None) -> None:
        is_last = finished_task == len(checkpoint.metadata["record"]["tasks"]) - 1
        if finished_task is None or not (is_last or self._upload_every_task):
            checkpoint.save(self._latest)
            return
        # The file to upload comes first: were it second, a kill between the two would lose it for good.
        outgoing = self._latest.with_name(f"task-{finished_task:03d}.safetensors")
        (checkpoint if is_last else _remove_history(checkpoint)).save(outgoing)
        checkpoint.save(self._latest)
        self._recorder.upload_checkpoint(outgoing)

    def recover(self) -> Checkpoint | None:
        """Finish the uploads that a stop cut short, and return the checkpoint to resume from."""
        outgoing = sorted(self._latest.parent.glob("task-*.safetensors"))
        intact = [file for file in outgoing if load_if_intact(file)]
        for file in intact:
            self._recorder.upload_checkpoint(file)
        self._recorder.flush()
        # Resuming from MLflow's last task rewrites a corrupt file, which resuming past it would not.
        return load_if_intact(self._latest) if intact == outgoing else None


def download_last_checkpoint(store: Store, run: StoredRun) -> Checkpoint | None:
    """The checkpoint of the latest task for which MLflow has an intact file and the record."""
    for task in sorted(store.list_checkpoints(run), reverse=True):
        with store.download_checkpoint(run, task) as file:
            checkpoint = load_if_intact(file)
        if checkpoint and (complete := _restore_history(checkpoint, store, run)):
            return complete
    return None


def _remove_history(checkpoint: Checkpoint) -> Checkpoint:
    """With the whole record in every checkpoint, a run's stored bytes would be cubic in its steps."""
    record = checkpoint.metadata["record"]
    metadata = {
        "record": {key: record[key] for key in ("format", "tasks", "total")},
        "series_lengths": {part: {key: len(values) for key, values in record[part].items()} for part in _SERIES},
    }
    return replace(checkpoint, metadata=checkpoint.metadata | metadata)


def _restore_history(checkpoint: Checkpoint, store: Store, run: StoredRun) -> Checkpoint | None:
    if "series_lengths" not in checkpoint.metadata:
        return checkpoint
    task_count = checkpoint.metadata["cursor"]["task"] + 1
    try:
        record = store.load_record(run)
    except UserError:
        return None
    if len(record.correct) < task_count:
        return None
    record.correct, record.seconds = record.correct[:task_count], record.seconds[:task_count]
    del record.training_seconds[task_count:], record.top5_correct[task_count:]
    record.calibration = None
    for part, lengths in checkpoint.metadata["series_lengths"].items():
        setattr(record, part, {key: getattr(record, part)[key][:length] for key, length in lengths.items()})
    return replace(checkpoint, metadata=checkpoint.metadata | {"record": record.model_dump()})
