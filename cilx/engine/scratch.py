"""Networks trained from scratch (base models and references), each trained once and kept in the cache."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path

from torch import Tensor

from cilx.cache.keys import compute_code_digest, compute_digest
from cilx.cache.paths import acquire_lock, get_cache_directory
from cilx.config.run_config import RunConfig
from cilx.engine.callback import ProgressCallback
from cilx.engine.checkpoint import Checkpoint, CheckpointTimer, load_if_intact
from cilx.engine.distributed import ProcessGroup
from cilx.engine.factory import build_backbone
from cilx.engine.fitter import Fitter
from cilx.engine.runtime import Runtime, seed_generators
from cilx.engine.stages import Fit, Scratch
from cilx.nn.network import Network
from cilx.nn.objectives import BaseTerm, Objective
from cilx.results.costs import charge_cached_work

Epochs = list[dict[str, float]]


class ScratchModel:
    """A trained network cached by data, backbone, schedule, loss, seed and precision."""

    def __init__(self, config: RunConfig, data_digest: str, stage: Scratch) -> None:
        self._config = config
        self._runtime = Runtime.select(config.hardware)
        self.stage = stage
        data = stage.data[stage.data.indices.argsort()]
        # Rows are sorted by class name, so this numbers the classes as the data set does.
        stream_labels, labels = data.labels.unique_consecutive(return_inverse=True)
        self._data = data.select_indices(data.indices, labels)
        self._head_order = stream_labels.argsort()
        losses: list[Objective | BaseTerm] = [stage.objective, *stage.terms]
        key = {
            "data": [data_digest, data.indices.tolist(), config.data_info.mean, config.data_info.std],
            "backbone": config.backbone.to_settings(),
            "training": config.recipe.model_dump(mode="json", exclude={"later"}),
            "losses": [[type(loss).__qualname__, asdict(loss)] for loss in losses],
            "seed": config.seed,
            "numerics": self._runtime.numerics,
            "code": compute_code_digest(ScratchModel, config.backbone.component, *map(type, losses)),
        }
        self.path = get_cache_directory("models") / f"{compute_digest(key)}.safetensors"

    def load_or_train(self, callback: ProgressCallback, on_epochs: Callable[[Epochs], None]) -> bool:
        """Fill the stage's network, and say whether it came from the cache.

        `on_epochs` gets the loss terms of every epoch, in order and once each, trained now or not.
        """
        start_time = time.monotonic()
        waiting = f"Waiting for another process that is training this {self.stage.name} model."
        group = ProcessGroup(self._runtime.device_count)
        with nullcontext() if group.rank else acquire_lock(self.path, lambda: callback.on_message(waiting)):
            cached = group.call_on_leader(lambda: load_if_intact(self.path))
            checkpoint = cached or self._train(group, callback, on_epochs)
        if cached:
            callback.on_message(f"Reusing the {self.stage.name} model from the cache.")
            on_epochs(checkpoint.metadata["epochs"])
        network = Network(self.stage.into.backbone, self.stage.into.head)
        checkpoint.restore(network)
        network.head.reorder(self._head_order)
        charge_cached_work(checkpoint.metadata["seconds"], start_time)
        return cached is not None

    def _train(
        self, group: ProcessGroup, callback: ProgressCallback, on_epochs: Callable[[Epochs], None]
    ) -> Checkpoint:
        config, objective = self._config, self.stage.objective
        seed_generators(config.seed, "scratch")
        backbone = build_backbone(config)
        network = Network(backbone, objective.build_head(backbone))
        network.head.grow(len(self._head_order))
        network.to(self._runtime.device)
        stage = Fit(
            self.stage.name, self._data, config.recipe.base, self.stage.loss, [network], expand=objective.expand
        )
        fitter = Fitter(network, stage, config.recipe.augment, self._runtime)
        partial = self.path.with_suffix(".partial")
        epochs: Epochs = []
        start_time = time.monotonic()
        if resumed := group.call_on_leader(lambda: load_if_intact(partial)):
            resumed.restore(network)
            fitter.optimizer.restore(resumed.optimizer)
            epochs, start_time = resumed.metadata["epochs"], start_time - resumed.metadata["seconds"]

        def make_checkpoint(optimizer_state: dict[str, Tensor]) -> Checkpoint:
            metadata = {"epochs": epochs, "seconds": time.monotonic() - start_time}
            return Checkpoint(network.state_dict(), metadata, optimizer_state)

        on_epochs(epochs)
        timer = CheckpointTimer(self._runtime)
        for terms, _ in fitter.run_epochs(len(epochs), (config.seed, "scratch"), callback):
            epochs.append(terms)
            timer.save_if_due(lambda: make_checkpoint(fitter.optimizer.get_state()).save(partial))
            on_epochs([terms])
        return group.call_on_leader(lambda: self._store(make_checkpoint({}), partial))

    def _store(self, checkpoint: Checkpoint, partial: Path) -> Checkpoint:
        checkpoint.save(self.path)
        partial.unlink(missing_ok=True)
        return Checkpoint.load(self.path)
