"""Writing a model in MLflow's format."""

import warnings
from pathlib import Path

import mlflow.pyfunc
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, DataType, ParamSchema, ParamSpec, Schema
from mlflow.types.schema import Array, Object, Property


def save_model(
    directory: Path,
    loader: str,
    data: Path,
    code: list[Path],
    requirements: list[str],
    about: dict[str, str],
    top_k: int,
) -> None:
    """A `python_function` model from image bytes to class names, or with `top_k` to objects. It holds no pickle."""
    parameters = ParamSchema([ParamSpec("top_k", "long", top_k), ParamSpec("threshold", "double", 0.0)])
    outputs = [ColSpec("string")]
    if top_k:
        candidate = Object([Property("label", DataType.string), Property("probability", DataType.double)])
        outputs = [ColSpec("string", "label"), ColSpec("double", "probability"), ColSpec("boolean", "is_unknown")]
        outputs.append(ColSpec(Array(candidate), "top_k"))
    warnings.filterwarnings("ignore", ".*An input example was not provided")
    mlflow.pyfunc.save_model(
        str(directory),
        loader_module=loader,
        data_path=str(data),
        code_paths=[str(path) for path in code],
        signature=ModelSignature(Schema([ColSpec("binary", "image")]), Schema([*outputs]), parameters),
        pip_requirements=requirements,
        metadata=about,
    )
