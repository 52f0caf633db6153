"""MLflow's model registry."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from mlflow.exceptions import MlflowException

from cilx.errors import UserError
from cilx.results.stored_run import StoredRun
from cilx.tracking.store import Store, iterate_pages

_MODEL_DIRECTORY = "model"


def check_model_name(name: str) -> None:
    """MLflow refuses some other names, and cannot parse others back from a `models:/` URI."""
    if not name or len(name) > 256 or not all(character.isalnum() or character in "._-" for character in name):
        raise UserError(f"'{name}' is not a valid model name. Use up to 256 letters, digits, '.', '_' and '-'.")


def register_run(store: Store, run: StoredRun, name: str, write_model: Callable[[Path], None]) -> str:
    """Log the model that `write_model` puts in a directory, and return the URI of its version. A run gets only one."""
    check_model_name(name)
    client = store.client
    with store.translate_errors("Check that it has a model registry."):
        query = f"run_id = '{run.run_id}'"
        versions = list(iterate_pages(lambda token: client.search_model_versions(query, page_token=token)))
        if same_name := [version for version in versions if version.name == name]:
            return f"models:/{name}/{same_name[0].version}"
        # Another name's version may be in use, so its files are not written again.
        if not versions:
            with TemporaryDirectory() as directory:
                write_model(Path(directory))
                store.upload_directory(run, Path(directory), _MODEL_DIRECTORY)
        try:
            client.create_registered_model(name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        description = f"{run.method} with {sum(run.task_sizes)} classes, from run {run.name}"
        source = f"{run.artifact_uri}/{_MODEL_DIRECTORY}"
        return (
            f"models:/{name}/{client.create_model_version(name, source, run.run_id, description=description).version}"
        )
