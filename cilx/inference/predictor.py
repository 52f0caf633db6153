"""A trained learner, rebuilt from a checkpoint alone."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cilx.cache.keys import NO_SOURCE, hash_plugin_modules
from cilx.config.run_config import HardwareConfig, ModelConfig
from cilx.config.stored import load_model_config, reject_unknown_settings
from cilx.data.decode import ImageSource, decode_or_raise
from cilx.data.images import Images, PixelStore
from cilx.data.tasks import Task
from cilx.engine.calibrator import convert_to_probabilities
from cilx.engine.checkpoint import Checkpoint
from cilx.engine.factory import build_method
from cilx.engine.runtime import Runtime
from cilx.errors import UserError, format_truncated_list
from cilx.results.record import Record
from cilx.specs import DataInfo

UNKNOWN_LABEL = "unknown"
_CHUNK_IMAGE_COUNT = 1024


class Predictor:
    """Prepares images as the run prepared its test images, and labels them with the method's own classifier."""

    def __init__(self, file: Path, device: str = "auto", allow_code_changes: bool = False) -> None:
        checkpoint = Checkpoint.load(file)
        self.settings, record = checkpoint.metadata["settings"], Record.model_validate(checkpoint.metadata["record"])
        self.config = load_checked_config(checkpoint, device, allow_code_changes)
        self.device = Runtime.select(self.config.hardware).device
        self.calibration = record.calibration
        self.model = build_method(self.config)
        no_images, class_count = self._decode_images([]), 0
        for index, names in enumerate(record.tasks[: checkpoint.metadata["cursor"]["task"] + 1]):
            self.model.start_task(Task(index, class_count, len(names), len(record.total), no_images, no_images))
            class_count += len(names)
        checkpoint.restore(self.model)
        self.model.to(self.device).eval()
        self.tasks = record.tasks
        self.class_names = record.class_names[:class_count]
        """The names of the classes learned so far."""

    def predict_labels(self, images: Sequence[ImageSource]) -> list[str]:
        return [
            self.class_names[label] for chunk in self._iterate_chunks(images) for label in self.embed(chunk)[1].tolist()
        ]

    @torch.no_grad()
    def compute_probabilities(self, images: Sequence[ImageSource]) -> np.ndarray:
        """[images, classes]: calibrated if the checkpoint has a calibration."""
        scores = [self.model.classify(chunk.map(self.model.embed)).cpu() for chunk in self._iterate_chunks(images)]
        joined = torch.cat([torch.empty(0, len(self.class_names)), *scores])
        return convert_to_probabilities(joined, self.calibration).numpy()

    def predict(self, images: Sequence[ImageSource], top_k: int = 1, threshold: float = 0) -> list[dict[str, Any]]:
        """The objects that `predict --json` prints, without `image`."""
        if top_k < 1 or not 0 <= threshold <= 1:
            raise UserError(f"top_k must be at least 1 and threshold within 0..1, not {top_k} and {threshold}.")
        rows = []
        for probabilities in self.compute_probabilities(images):
            labels = np.argsort(-probabilities, kind="stable")[:top_k]
            best = [{"label": self.class_names[label], "probability": float(probabilities[label])} for label in labels]
            is_unknown = bool(probabilities.max() < threshold)
            answer = best[0] | ({"label": UNKNOWN_LABEL} if is_unknown else {})
            rows.append(answer | {"is_unknown": is_unknown, "top_k": best})
        return rows

    @torch.no_grad()
    def embed(self, images: Images) -> tuple[Tensor, Tensor]:
        """Return each image's features, and its predicted label."""
        features = images.map(self.model.embed)
        selected = [self.model.classify(chunk).argmax(1) for chunk in features.split(_CHUNK_IMAGE_COUNT)]
        return features.cpu(), torch.cat(selected).cpu()

    def _iterate_chunks(self, sources: Sequence[ImageSource]) -> Iterator[Images]:
        for start in range(0, len(sources), _CHUNK_IMAGE_COUNT):
            yield self._decode_images(sources[start : start + _CHUNK_IMAGE_COUNT])

    def _decode_images(self, sources: Sequence[ImageSource]) -> Images:
        info = self.config.data_info
        pixels = np.empty((len(sources), info.stored_size, info.stored_size, 3), np.uint8)
        for row, source in enumerate(sources):
            if isinstance(source, np.ndarray) and (source.dtype, source.shape[2:]) != (np.uint8, (3,)):
                raise UserError(f"An image array must be [H, W, 3] uint8, not {list(source.shape)} {source.dtype}.")
            pixels[row] = decode_or_raise(source, info)
        rows = torch.arange(len(pixels))
        store = PixelStore(pixels, self.device, info.image_size)
        return Images(store.with_order(rows.numpy()), rows, 0 * rows)


def load_checked_config(checkpoint: Checkpoint, device: str, allow_code_changes: bool) -> ModelConfig:
    """The config of `checkpoint` on `device`, in the run's precision where that device has it."""
    settings, device_type = checkpoint.metadata["settings"], Runtime.select(HardwareConfig(device=device)).device.type
    precision = "auto" if settings["precision"] == "fp16" and device_type != "cuda" else settings["precision"]
    hardware = HardwareConfig(device=device, precision=precision)
    Runtime.select(hardware).activate()
    config = load_model_config(settings, DataInfo(**checkpoint.metadata["data"]), hardware)
    if not allow_code_changes:
        _reject_edited_plugins(checkpoint.metadata.get("plugin_code", {}), config)
        reject_unknown_settings(settings, config)
    return config


def _reject_edited_plugins(stored_code: dict[str, str], config: ModelConfig) -> None:
    current_code = hash_plugin_modules(*config.model_classes)
    # By digest, so that a renamed or moved copy of a module is accepted.
    changed = [name for name, code in stored_code.items() if code not in current_code.values()]
    if changed := [name for name in changed if not stored_code[name].startswith(NO_SOURCE)]:
        raise UserError(
            f"The plug-in code in {format_truncated_list(changed)} has changed since this run, so its "
            "predictions could "
            "differ. Use the copy under source/ in the run's MLflow artifacts, or pass --allow-code-changes."
        )
