"""Working through a run's tasks and stages, from the start or from a checkpoint."""

import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

import torch
from torch import Tensor

from cilx.cache.keys import hash_plugin_modules
from cilx.config.extension import ExtensionConfig
from cilx.config.run_config import RunConfig
from cilx.data.memory import copy_exemplar_pixels
from cilx.data.tasks import Task, TaskStream
from cilx.engine.calibrator import calibrate_all_tasks, calibrate_current_task, calibrate_network, can_refit_classifier
from cilx.engine.callback import ProgressCallback
from cilx.engine.checkpoint import Checkpoint, CheckpointTimer
from cilx.engine.classifier_stage import ClassifierStage
from cilx.engine.costs import measure_costs
from cilx.engine.evaluator import Evaluator
from cilx.engine.factory import build_backbone, build_method
from cilx.engine.fitter import Fitter
from cilx.engine.method import Addon
from cilx.engine.metric_logger import find_metric_loggers, pop_metrics
from cilx.engine.runtime import Runtime, pin_hardware, seed_generators
from cilx.engine.scratch import Epochs, ScratchModel
from cilx.engine.stages import Compute, Fit, Scratch, Stage
from cilx.engine.state_check import check_saved_state
from cilx.errors import LossConflictError
from cilx.nn.network import Network, merge_terms
from cilx.nn.objectives import Objective
from cilx.results.costs import charge_cached_work, pop_cached_seconds
from cilx.results.record import Record


class RunWriter:
    """Where a trainer's output goes. This one keeps nothing."""

    def log(self, record: Record) -> None:
        pass

    def save(self, checkpoint: Checkpoint, finished_task: int | None) -> None:
        pass


@dataclass(frozen=True)
class Cursor:
    """How far a run has come within the last task that its model has grown for."""

    task: int = 0
    stages: int = 0
    epochs: int = 0
    seconds: float = 0
    cached_seconds: float = 0


class Trainer:
    def __init__(
        self, config: RunConfig, stream: TaskStream, data_digest: str, writer: RunWriter, callback: ProgressCallback
    ) -> None:
        self._config = pin_hardware(config)
        self._runtime = Runtime.select(config.hardware)
        self._stream = stream
        self._data_digest = data_digest
        self._writer = writer
        self._callback = callback
        self._timer = CheckpointTimer(self._runtime)
        self._cursor = Cursor()
        self._task_start_time = time.monotonic()
        self._resumed: Checkpoint | None = None
        self._train_features: dict[int, Tensor] = {}
        self._plugin_code = hash_plugin_modules(*config.model_classes)
        self.model = build_method(config)
        test_counts = stream.test.labels.bincount().tolist()
        self.record = Record(tasks=stream.names, total=test_counts, test_digests=stream.hash_test_classes())
        self._evaluator = Evaluator(self.model, stream, self.model.frozen)
        self._grow(0)

    def restore(self, checkpoint: Checkpoint) -> None:
        self._cursor = Cursor(**checkpoint.metadata["cursor"])
        self.record = Record.model_validate(checkpoint.metadata["record"])
        for index in range(1, self._cursor.task + 1):
            self._grow(index)
        checkpoint.restore(self.model)
        self._resumed = checkpoint if self._cursor.epochs else None

    def run(self) -> Record:
        for index in range(len(self.record.correct), len(self._stream)):
            self._callback.on_task_start(index)
            self._advance_to_task(index)
            self._task_start_time = time.monotonic() - self._cursor.seconds
            self._run_stages()
            self._score(index)
            # State can first appear in the base task, in the first later one, or by the last.
            if self._plugin_code and index in (0, 1, len(self._stream) - 1):
                self.check_saved_state()
            self._save(finished_task=index)
            self._writer.log(self.record)
            self._callback.on_task_end(self.record)
        return self.record

    def check_saved_state(self) -> None:
        """Raise `UserError` if a model that is rebuilt from a checkpoint would differ from this one."""
        rebuilt = Trainer(self._config, self._stream, self._data_digest, RunWriter(), ProgressCallback())
        for index in range(1, self._cursor.task + 1):
            rebuilt._grow(index)
        check_saved_state(self.model, rebuilt.model, self._task.data)

    def find_base_model(self) -> ScratchModel | None:
        """This uses up the trainer, but trains nothing."""
        for stage in self._iterate_stages():
            if isinstance(stage, Scratch):
                return ScratchModel(self._config, self._data_digest, stage)
            # A classifier is fitted after any base model, and its features can take hours.
            if isinstance(stage, Fit | ClassifierStage):
                break
            self._compute(stage)
        return None

    def list_stages(self, index: int) -> list[Stage]:
        """Grow the model from the previous task to task `index`, and return that task's stages without running any."""
        self._advance_to_task(index)
        return list(self._iterate_stages())

    def _advance_to_task(self, index: int) -> None:
        if index > self._cursor.task:
            self._cursor = Cursor(index)
            self._grow(index)

    def _grow(self, index: int) -> None:
        self._task = self._stream.get_task(index)
        seed_generators(self._config.seed, index, "grow")
        self.model.start_task(self._task)

    def _iterate_stages(self) -> Iterator[Stage]:
        for addon in self.model.attached_addons:
            yield from addon.plan(self.model, self._task.restrict_access(addon.oracle))
        for stage in self.model.plan(self.model.task):
            yield self._attach_addon_losses(stage) if isinstance(stage, Fit) and stage.is_main else stage

    def _attach_addon_losses(self, stage: Fit) -> Fit:
        parts = self.model.attached_addons if self._cursor.task else self.model.get_base_terms()
        losses = [stage.loss, *(part.loss for part in parts)]
        return replace(stage, loss=lambda batch: merge_terms(*(loss(batch) for loss in losses)))

    def _run_stages(self) -> None:
        has_main_stage = False
        pop_cached_seconds()
        for position, stage in enumerate(self._iterate_stages()):
            has_main_stage |= isinstance(stage, Fit) and stage.is_main
            if position < self._cursor.stages:
                continue
            # Values that were logged outside a stage, as in a replayed `grow`, are discarded.
            pop_metrics(find_metric_loggers(self.model))
            match stage:
                case Fit():
                    self._fit(stage)
                case ClassifierStage() if can_refit_classifier(self.model):
                    self._prepare_calibration(stage)
                    self._compute(stage)
                case Compute():
                    self._compute(stage)
                case Scratch():
                    self._scratch(stage)
            cached_seconds = self._cursor.cached_seconds + pop_cached_seconds()
            self._cursor = replace(self._cursor, stages=position + 1, epochs=0, cached_seconds=cached_seconds)
            self._resumed = None
            self._timer.save_if_due(self._save)
        addons = [addon for addon in self.model.attached_addons if type(addon).loss is not Addon.loss]
        if self._cursor.task and addons and not has_main_stage:
            raise LossConflictError(
                f"Add-on '{addons[0].name}' adds a loss to the main stage of later tasks, and method "
                f"'{self.model.name}' has no such stage. Remove --with {addons[0].name}, or choose another method."
            )

    def _get_seed_key(self, stage: Stage) -> tuple[int | str, ...]:
        """By the stage's name, not its position, so that an add-on's stages leave its host's draws as they were."""
        return self._config.seed, self._cursor.task, stage.name

    @torch.no_grad()
    def _compute(self, stage: Compute) -> None:
        seed_generators(*self._get_seed_key(stage))
        self.model.eval()
        stage.run()
        metrics = pop_metrics(find_metric_loggers(self.model))
        self.record.add_metrics(stage.name, {name: float(value) for name, value in metrics.items()})

    @torch.no_grad()
    def _prepare_calibration(self, stage: ClassifierStage) -> None:
        """An extension lacks the old tasks' features, so it adds the scores of its own task to its parent's."""
        seed_generators(*self._get_seed_key(stage))
        self.model.eval()
        features, start_time = stage.get_features(), time.monotonic()
        if isinstance(self._config, ExtensionConfig):
            self.record.add_calibration(calibrate_current_task(self.model, features))
        else:
            self._train_features[self._cursor.task] = features.cpu()
        # Calibration is not training time.
        charge_cached_work(0, start_time)

    @torch.no_grad()
    def _calibrate(self) -> None:
        is_extension = isinstance(self._config, ExtensionConfig)
        if not can_refit_classifier(self.model):
            train = self._task.data if is_extension else self._stream.train
            self.record.add_calibration(calibrate_network(self.model.eval(), train))
        elif not is_extension:
            self.record.calibration = calibrate_all_tasks(build_method(self._config), self._pop_train_features())

    def _pop_train_features(self) -> Iterator[tuple[Task, Tensor]]:
        """Those of the tasks before a resume are computed again."""
        for task in map(self._stream.get_task, range(len(self._stream))):
            features = self._train_features.pop(task.index, None)
            yield task, self.model.embed_images(task.data) if features is None else features

    def _fit(self, stage: Fit) -> None:
        fitter = Fitter(self.model, stage, self._config.recipe.augment, self._runtime)
        if self._resumed:
            fitter.optimizer.restore(self._resumed.optimizer)
        for terms, metrics in fitter.run_epochs(self._cursor.epochs, self._get_seed_key(stage), self._callback):
            self._cursor = replace(self._cursor, epochs=self._cursor.epochs + 1)
            self.record.add_losses(stage.name, [terms])
            self.record.add_metrics(stage.name, metrics)
            self._timer.save_if_due(lambda: self._save(fitter))
            self._writer.log(self.record)

    def _scratch(self, stage: Scratch) -> None:
        def log(epochs: Epochs) -> None:
            self.record.add_losses(stage.name, epochs)
            self._writer.log(self.record)

        cached = ScratchModel(self._config, self._data_digest, stage).load_or_train(self._callback, log)
        if self._cursor.task == 0 and stage.into is self.model:
            self.record.reused_base = cached

    def _score(self, index: int) -> None:
        self.record.training_seconds.append(time.monotonic() - self._task_start_time + self._cursor.cached_seconds)
        confusion = self._evaluator.compute_confusion(index + 1)
        # An extension has no test images of the tasks that it cannot score.
        is_scored = (confusion.sum(1) > 0).tolist()
        self.record.top5_correct.append(self._evaluator.top5_correct if all(is_scored) else None)
        counts = zip(confusion.diag().tolist(), is_scored, strict=True)
        self.record.correct.append([count if has_images else None for count, has_images in counts])
        if index == 0:
            self.record.similarity = self._evaluator.compute_later_class_scores()
        if index == len(self._stream) - 1:
            self.record.confusion = [(a, b, int(confusion[a, b])) for a, b in confusion.nonzero().tolist()]
            self._calibrate()
            self.record.costs = measure_costs(self.model, build_backbone(self._config))
        self.record.seconds.append(time.monotonic() - self._task_start_time)

    def _save(self, fitter: Fitter | None = None, finished_task: int | None = None) -> None:
        cursor = replace(self._cursor, seconds=time.monotonic() - self._task_start_time)
        metadata = {
            "settings": self._config.to_settings(),
            "data": asdict(self._config.data_info),
            "cursor": asdict(cursor),
            "plugin_code": self._plugin_code,
            "pretrained": self.model.backbone.find_unchanged_weights(),
            "record": self.record.model_dump(),
        }
        optimizer = fitter.optimizer.get_state() if fitter else {}
        is_final = finished_task == len(self._stream) - 1
        exemplars = copy_exemplar_pixels(self.model, self._task.data) if is_final else {}
        self._writer.save(Checkpoint(self.model.state_dict(), metadata, optimizer, exemplars), finished_task)


def build_reference_model(config: RunConfig, stream: TaskStream, data_digest: str) -> ScratchModel:
    """A plain network trained on all classes with the base schedule."""
    objective, backbone = Objective(), build_backbone(config)
    network = Network(backbone, objective.build_head(backbone))
    network.head.grow(sum(stream.sizes))
    return ScratchModel(
        config, data_digest, Scratch("reference", stream.train, objective, network.to(stream.train.device))
    )


def score_reference(config: RunConfig, stream: TaskStream, data_digest: str, callback: ProgressCallback) -> list[int]:
    """The reference's correct test images per class."""
    model = build_reference_model(config, stream, data_digest)
    model.load_or_train(callback, lambda epochs: None)
    return Evaluator(model.stage.into, stream).compute_confusion(len(stream)).diag().tolist()
