"""How the engine reports progress."""

from cilx.results.record import Record


class ProgressCallback:
    """The base class ignores every event."""

    def on_task_start(self, index: int) -> None:
        pass

    def on_reference_start(self, record: Record) -> None:
        """`record` is complete but for the reference, whose work counts as the task after the last."""

    def on_stage_start(self, name: str, epoch_count: int, restored_epoch_count: int) -> None:
        """A gradient stage starts, or resumes after `restored_epoch_count` epochs."""

    def on_step_end(self, epoch_fraction: float) -> None:
        pass

    def on_task_end(self, record: Record) -> None:
        pass

    def on_message(self, message: str) -> None:
        pass
