"""FeTrIL's SVM fits on real features, against scikit-learn's LinearSVC on the same rows."""

import time
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import typer
from sklearn.svm import LinearSVC
from torch import Tensor

from cilx.config.resolve import build_run_config
from cilx.config.run_config import HardwareConfig
from cilx.data.packing import open_packed
from cilx.engine.callback import ProgressCallback
from cilx.engine.factory import build_task_stream
from cilx.engine.runtime import Runtime
from cilx.engine.trainer import RunWriter, Trainer
from cilx.nn.svm import LinearSvm


class ComparedSvm(LinearSvm):
    our_seconds = their_seconds = 0.0
    theirs: Any

    def fit(self, features: Tensor, labels: Tensor) -> None:
        start_time = time.perf_counter()
        super().fit(features, labels)
        middle = time.perf_counter()
        self.theirs = LinearSVC(C=self.c).fit(F.normalize(features).numpy(), labels.numpy())
        self.our_seconds += middle - start_time
        self.their_seconds += time.perf_counter() - middle


def main(data: Path | None = None, base_epochs: int = 20) -> None:
    """CIFAR-100, base 50, 10 steps, the slim recipe, on the CPU. The base model comes from the cache if it is there."""
    overrides, hardware = {"recipe.base.epochs": base_epochs}, HardwareConfig(device="cpu")
    config = build_run_config("fetril", "cifar100", recipe="slim", overrides=overrides, hardware=hardware)
    packed = open_packed(config.build_dataset(), data)
    stream = build_task_stream(config, packed)
    trainer = Trainer(config, stream, packed.digest, RunWriter(), ProgressCallback())
    trainer.model.svm = svm = ComparedSvm(trainer.model.backbone.feature_dim, c=1)
    trainer.run()
    with torch.no_grad():
        features = stream.test.map(trainer.model.embed)
    agreement = (svm.scores(features).argmax(1).numpy() == svm.theirs.predict(F.normalize(features).numpy())).mean()
    print(f"{Runtime.select(hardware).device_name}; {len(stream)} fits on {features.shape[1]}-d features")
    print(
        f"cilx {svm.our_seconds:.1f} s, LinearSVC {svm.their_seconds:.1f} s: {svm.their_seconds / svm.our_seconds:.1f}x"
    )
    print(f"The same prediction on {agreement:.2%} of {len(features):,} test images")


if __name__ == "__main__":
    typer.run(main)
