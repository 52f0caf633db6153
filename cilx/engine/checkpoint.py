"""Checkpoints: safetensors files of tensors and JSON, written atomically."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from cilx.cache.paths import write_atomically
from cilx.engine.runtime import Runtime
from cilx.errors import TimeLimitReached, UserError
from cilx.nn.backbone import Backbone
from cilx.results.record import FORMAT_VERSION, check_format


class CorruptCheckpointError(UserError):
    """The file is truncated, or is not a safetensors file."""


@dataclass(frozen=True)
class Checkpoint:
    model: dict[str, Tensor]
    metadata: dict[str, Any]
    optimizer: dict[str, Tensor] = field(default_factory=dict)
    exemplars: dict[str, Tensor] = field(default_factory=dict)

    def save(self, path: Path) -> None:
        """The unchanged pretrained weights that `metadata["pretrained"]` refers to are left out."""
        omitted = {f"backbone.{key}" for key in (self.metadata.get("pretrained") or {}).get("keys", ())}
        model = {key: tensor for key, tensor in self.model.items() if key not in omitted}
        tensors = {
            f"{part}/{key}": tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
            for part, state in (("model", model), ("optimizer", self.optimizer), ("exemplars", self.exemplars))
            for key, tensor in state.items()
        }
        with write_atomically(path) as temporary_path:
            # save_file would create the file with mode 0600, and report a full disk without its errno.
            temporary_path.write_bytes(
                save(tensors, {"cilx_format": str(FORMAT_VERSION), "notes": json.dumps(self.metadata)})
            )

    @classmethod
    def load(cls, path: Path) -> "Checkpoint":
        parts: dict[str, dict[str, Tensor]] = {"model": {}, "optimizer": {}, "exemplars": {}}
        try:
            opened = safe_open(path, "pt")
        except SafetensorError as error:
            raise CorruptCheckpointError(
                f"The checkpoint {path.name} is corrupt ({error}). Restore it, or repeat the run with --again."
            ) from error
        with opened as file:
            metadata = file.metadata()
            check_format(int(metadata["cilx_format"]), str(path))
            for name in file.keys():  # noqa: SIM118 (not a mapping)
                part, _, key = name.partition("/")
                parts[part][key] = file.get_tensor(name)
        return cls(parts["model"], json.loads(metadata["notes"]), parts["optimizer"], parts["exemplars"])

    def restore(self, module: nn.Module) -> None:
        """Load the weights. Buffers take the stored shape, so a method may append to them freely."""
        for name, buffer in list(module.named_buffers()):
            if name in self.model and self.model[name].shape != buffer.shape:
                owner, _, attribute = name.rpartition(".")
                setattr(module.get_submodule(owner), attribute, buffer.new_empty(self.model[name].shape))
        module.load_state_dict(self._load_omitted_weights(module) | self.model)

    def include_weights(self, restored: nn.Module) -> "Checkpoint":
        """A checkpoint that needs no other file, given the module that this one was restored into."""
        if not self.metadata.get("pretrained"):
            return self
        return replace(self, model=restored.state_dict() | self.model, metadata=self.metadata | {"pretrained": None})

    def _load_omitted_weights(self, module: nn.Module) -> dict[str, Tensor]:
        if not (reference := self.metadata.get("pretrained")):
            return {}
        backbone = cast("Backbone", module.backbone)
        loaded = backbone.find_unchanged_weights()
        if loaded and loaded["digest"] == reference["digest"]:
            state = backbone.state_dict()
        else:
            state = backbone.load_referenced_weights(reference)
            backbone.weights_reference = reference
        return {f"backbone.{key}": state[key] for key in reference["keys"]}


def load_if_intact(path: Path) -> Checkpoint | None:
    """For files that can be recomputed: None if `path` is missing or corrupt."""
    try:
        return Checkpoint.load(path)
    except (FileNotFoundError, CorruptCheckpointError):
        return None


class CheckpointTimer:
    """Triggers a checkpoint every `runtime.checkpoint_seconds`, and a last one at `runtime.deadline`."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._last = time.monotonic()

    def is_due(self) -> bool:
        return time.monotonic() - self._last >= self._runtime.checkpoint_seconds

    def save_if_due(self, save: Callable[[], None]) -> None:
        """Raise `TimeLimitReached` after saving if the deadline has passed."""
        is_past_deadline = self._runtime.is_past_deadline
        if is_past_deadline or self.is_due():
            save()
            self._last = time.monotonic()
        if is_past_deadline:
            raise TimeLimitReached
