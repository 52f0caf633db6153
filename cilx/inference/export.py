"""A checkpoint as an MLflow model that needs no installed cilx."""

import base64
import binascii
import json
import shutil
import tempfile
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cilx.cache.interactive_code import MAIN
from cilx.cache.keys import find_source_modules
from cilx.engine.checkpoint import Checkpoint
from cilx.errors import UserError
from cilx.inference.predictor import Predictor
from cilx.results.stored_run import StoredRun

if TYPE_CHECKING:
    from cilx.tracking.store import Store

_CHECKPOINT, _MANIFEST = "checkpoint.safetensors", "model.json"
_LOADER_MODULE = "cilx.runner.export"
_REQUIREMENTS = (
    *("filelock", "mlflow", "numpy", "pillow", "platformdirs", "pyarrow", "pydantic"),
    *("safetensors", "scipy", "timm", "torch", "torchvision", "tqdm"),
)


def register_model(store: "Store", run: StoredRun, name: str, allow_code_changes: bool = False) -> str:
    """Return the URI of the version of `name` that serves the last model of `run` with its probabilities."""
    from cilx.tracking.registry import register_run

    def write_model(directory: Path) -> None:
        with store.download_checkpoint(run) as checkpoint:
            export_model(checkpoint, directory, run.run_id, allow_code_changes, top_k=1)

    return register_run(store, run, name, write_model)


def export_model(
    checkpoint: Path, directory: Path, run_id: str, allow_code_changes: bool = False, top_k: int = 0
) -> None:
    """`top_k` is the default of the model's parameter. At 0, the model returns labels alone."""
    from cilx.tracking.model import save_model

    if directory.exists() and (directory.is_file() or any(directory.iterdir())):
        raise UserError(f"{directory} exists and is not an empty directory. Choose a new one.")
    predictor = Predictor(checkpoint, "cpu", allow_code_changes)
    components = predictor.config.model_classes
    if interactive := [component.__name__ for component in components if component.__module__ == MAIN]:
        raise UserError(f"'{interactive[0]}' is defined in a notebook or script. Move it to a module to export it.")
    with tempfile.TemporaryDirectory() as temporary:
        data, code = Path(temporary, "model"), Path(temporary, "code")
        data.mkdir()
        # Exemplars are training images, which prediction does not need and a deployment should not spread.
        replace(Checkpoint.load(checkpoint).include_weights(predictor.model), exemplars={}).save(data / _CHECKPOINT)
        manifest = {"modules": [component.__module__ for component in components], "classes": predictor.class_names}
        (data / _MANIFEST).write_text(json.dumps(manifest, indent=2))
        code.mkdir()
        for name in {module.partition(".")[0] for module in find_source_modules(*components)}:
            _copy_source(name, code)
        # A build's label, as in 2.14.1+cpu, is on no index.
        requirements = [f"{name}=={version(name).partition('+')[0]}" for name in _REQUIREMENTS]
        about = {"run_id": run_id, "method": predictor.config.method_name, "dataset": predictor.config.data_info.name}
        save_model(directory, _LOADER_MODULE, data, list(code.iterdir()), requirements, about, top_k)


def _copy_source(name: str, into: Path) -> None:
    """A package's Python files alone: its directory may also hold data or secrets."""
    module = import_module(name)
    if not hasattr(module, "__path__"):
        shutil.copyfile(str(module.__file__), into / f"{name}.py")
    for root in map(Path, getattr(module, "__path__", ())):
        for file in root.rglob("*.py"):
            copy = into / name / file.relative_to(root)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)


class ExportedModel:
    def __init__(self, directory: Path) -> None:
        for module in json.loads((directory / _MANIFEST).read_text())["modules"]:
            # Built-in modules have moved between versions, and importing their package registers them all.
            import_module("cilx_registry" if module.startswith("cilx_registry.") else module)
        # `export` has checked the code that it copied.
        self._predictor = Predictor(directory / _CHECKPOINT, allow_code_changes=True)

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> list[Any]:
        """From a frame whose `image` column holds image files' contents. Never paths: the model may be served."""
        top_k, threshold = ((params or {}).get(name, 0) for name in ("top_k", "threshold"))
        rows = self._predictor.predict([_decode_input(image) for image in model_input["image"]], top_k or 1, threshold)
        return rows if top_k else [row["label"] for row in rows]


def _decode_input(image: Any) -> bytes:
    """MLflow's server decodes base64 in `dataframe_records`, but not in `inputs` or `instances`."""
    content = image.encode() if isinstance(image, str) else bytes(image)
    # Every image format starts with bytes that are outside the base64 alphabet.
    with suppress(binascii.Error):
        return base64.b64decode(content.replace(b"\n", b""), validate=True)
    return content
