"""Opening the tracking store, and finding and reading runs in it."""

import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import mlflow
import requests
from mlflow import MlflowClient
from mlflow.artifacts import download_artifacts, list_artifacts
from mlflow.entities import Dataset, DatasetInput, Run
from mlflow.exceptions import MlflowException
from mlflow.utils.file_utils import local_file_uri_to_path
from sqlalchemy.exc import DBAPIError

from cilx.errors import UserError, format_truncated_list, make_unknown_name_error, redact_credentials
from cilx.results.record import FORMAT_VERSION, Record, check_format
from cilx.results.stored_run import StoredRun
from cilx.tracking.sqlite import prepare_database

MAX_TAG_LENGTH = 5000
DATA_PATH_TAG = "cilx.data_path"
RECORD_FILE = "record.json"
CHECKPOINT_DIRECTORY = "checkpoints"
_CILX_RUN_FILTER = "tags.`cilx.format` != ''"
_HEALTH_TIMEOUTS = (3, 20)
"""Seconds to connect, and to read the response."""
_RETRY_VARIABLE = "MLFLOW_HTTP_REQUEST_MAX_RETRIES"


def get_tracking_uri() -> str:
    return mlflow.get_tracking_uri()


class Store:
    """The store that a bare `mlflow ui` would show: `MLFLOW_TRACKING_URI`, or `./mlflow.db`."""

    def __init__(self, create: bool = False) -> None:
        self.uri = get_tracking_uri()
        self._checked_experiments: set[str] = set()
        # After the last '@', because a password may hold characters that end the address for a URL parser.
        self._location = re.sub(r"^sqlite:///|^[^/]*//(.*@)?", "", self.uri).partition("?")[0]
        with self.translate_errors("Check MLFLOW_TRACKING_URI."), _limit_retries():
            if self.uri.startswith("sqlite"):
                prepare_database(self.uri, create)
            self.client = MlflowClient(self.uri)
            self._experiments = self._list_experiments()

    @contextmanager
    def translate_errors(self, remedy: str = "Once it works again, the same command resumes.") -> Iterator[None]:
        try:
            yield
        except (MlflowException, DBAPIError) as error:
            cause = re.sub(r"^\(raised as a result.*\n", "", redact_credentials(str(error))).partition("\n")[0]
            # The cause is not chained, because its traceback would print the URI's password.
            raise UserError(f"Cannot use the MLflow store at {self._location}. {remedy} MLflow says: {cause}") from None

    def require_reachable(self) -> None:
        """Fail within seconds if the server is down. MLflow's own retries take minutes."""
        if not self.uri.startswith(("http://", "https://")):
            return
        try:
            requests.get(f"{self.uri.rstrip('/')}/health", timeout=_HEALTH_TIMEOUTS)
        except requests.exceptions.SSLError:
            # The server answered, with a certificate that only MLflow is configured to trust.
            pass
        except (requests.ConnectionError, requests.Timeout):
            raise UserError(
                f"The MLflow server at {self._location} is unreachable. Once it is back, the same command resumes "
                "and uploads what is missing."
            ) from None

    def has_experiment(self, name: str) -> bool:
        if name not in self._experiments:
            self._experiments = self._list_experiments()
        return name in self._experiments

    def _get_or_create_experiment(self, name: str) -> str:
        """Return the ID of the experiment `name`, creating it if it does not exist."""
        if not self.has_experiment(name):
            try:
                self.client.create_experiment(name, tags={"mlflow.experimentKind": "custom_model_development"})
            except MlflowException:
                # Another process may just have created it.
                if not self.has_experiment(name):
                    self._reject_deleted_experiment(name)
                    raise
            self._experiments = self._list_experiments()
        return self._experiments[name]

    def _reject_deleted_experiment(self, name: str) -> None:
        if deleted := self.client.get_experiment_by_name(name):
            raise UserError(
                f"The experiment '{name}' was deleted, and MLflow reserves its name. Choose another with --experiment, "
                f"or run `mlflow experiments restore --experiment-id {deleted.experiment_id}` on this store."
            ) from None

    def _check_artifact_location(self, experiment_id: str) -> None:
        experiment = self.client.get_experiment(experiment_id)
        location = experiment.artifact_location
        if location.startswith("mlflow-artifacts:/") and not self.uri.startswith(("http://", "https://")):
            raise UserError(
                f"The experiment '{experiment.name}' was created through `mlflow ui` or `mlflow server`, which stores "
                "its artifacts. Set MLFLOW_TRACKING_URI to that server's address, or choose another --experiment."
            )
        try:
            # Repositories import their client library on first use.
            list_artifacts(f"{location}/cilx-probe", tracking_uri=self.uri)
        except ImportError as error:
            raise UserError(
                f"The experiment '{experiment.name}' stores its artifacts at {redact_credentials(location)}, which "
                f"needs the module {error.name}. Install it (for S3, boto3), or choose another --experiment."
            ) from error

    def list_runs(self, experiment: str | None = None, identity: str | None = None) -> list[StoredRun]:
        """cilx's runs, newest first. No text of the user's enters a query."""
        if experiment is not None and experiment not in self._experiments:
            raise make_unknown_name_error("experiment", experiment, self._experiments)
        ids = list(self._experiments.values()) if experiment is None else [self._experiments[experiment]]
        return self._search(ids, f"tags.`cilx.identity` = '{identity}'" if identity else _CILX_RUN_FILTER)

    def find_similar_runs(self, experiment: str, method: str, seed: int, data_digest: str) -> list[StoredRun]:
        """Newest first. `method` is made of registered names, which are safe in a query."""
        query = f"tags.`cilx.method` = '{method}' AND params.seed = '{seed}' AND params.data_digest = '{data_digest}'"
        return self._search([self._experiments[experiment]], query) if self.has_experiment(experiment) else []

    def _search_by_name(self, reference: str) -> list[StoredRun]:
        """Search for an exact ID or name, if `reference` has only characters that are safe in a query."""
        if not re.fullmatch(r"[A-Za-z0-9+=_.-]+", reference):
            return []
        field = "run_id" if re.fullmatch(r"[0-9a-f]{32}", reference) else "run_name"
        return self._search(
            list(self._experiments.values()), f"attributes.{field} = '{reference}' AND {_CILX_RUN_FILTER}"
        )

    def _search(self, experiments: list[str], query: str) -> list[StoredRun]:
        found = iterate_pages(lambda token: self.client.search_runs(experiments, query, page_token=token))
        return [_convert_run(run) for run in found] if experiments else []

    def get_run(self, run_id: str) -> StoredRun:
        return _convert_run(self.client.get_run(run_id))

    def get_experiment_name(self, run: StoredRun) -> str:
        return self.client.get_experiment(self.client.get_run(run.run_id).info.experiment_id).name

    def list_lineage(self, run: StoredRun) -> list[StoredRun]:
        """`run`, the run that it extends, and so on, as far as the store has them."""
        lineage = [run]
        with suppress(MlflowException):
            while parent_id := lineage[-1].settings.get("parent_run_id"):
                lineage.append(self.get_run(parent_id))
        return lineage

    def find_runs(self, *references: str) -> list[StoredRun]:
        """The runs that `references` name, each by id, name or the start of an id; newest first."""
        runs = self.list_runs() if len(references) > 1 else self._search_by_name(*references) or self.list_runs()
        requested = {_match_reference(reference, runs).run_id for reference in references}
        return [run for run in runs if run.run_id in requested]

    def load_record(self, run: StoredRun) -> Record:
        if run.artifact_uri.startswith(("/", "file:")):
            # MLflow would start a thread pool and copy the file, which takes most of the time of a large comparison.
            path = Path(local_file_uri_to_path(run.artifact_uri), RECORD_FILE)
            if path.is_file():
                return Record.model_validate_json(path.read_bytes())
        # By the URI that the run holds, because the client would fetch the whole run again for it.
        if RECORD_FILE not in {
            Path(file.path).name for file in list_artifacts(run.artifact_uri, tracking_uri=self.uri)
        }:
            raise UserError(
                f"Run {run.name} ({run.status.lower()}) has no {RECORD_FILE}: it has finished no task, "
                "or its artifacts were moved or deleted."
            )
        with tempfile.TemporaryDirectory() as directory:
            file = download_artifacts(f"{run.artifact_uri}/{RECORD_FILE}", dst_path=directory, tracking_uri=self.uri)
            return Record.model_validate_json(Path(file).read_bytes())

    @contextmanager
    def download_checkpoint(self, run: StoredRun, task: int | None = None) -> Iterator[Path]:
        """A local copy of the model after `task`, or of a finished run's last."""
        if task is None and not run.finished:
            raise UserError(f"Run {run.name} has no final model: it has not finished.")
        task = len(run.task_sizes) - 1 if task is None else task
        if task not in (by_task := self.list_checkpoints(run)):
            kept = (
                f"It has those of tasks {format_truncated_list(sorted(by_task), 30)}"
                if by_task
                else "They were moved or deleted"
            )
            raise UserError(f"Run {run.name} has no checkpoint of task {task}. {kept}.")
        with tempfile.TemporaryDirectory() as directory:
            yield Path(self.client.download_artifacts(run.run_id, by_task[task], directory))

    def upload_directory(self, run: StoredRun, directory: Path, name: str) -> None:
        self.client.log_artifacts(run.run_id, str(directory), name)

    def set_tag(self, run: StoredRun, key: str, value: str) -> None:
        self.client.set_tag(run.run_id, key, value)

    def create_run(self, experiment: str, name: str, tags: dict[str, str]) -> str:
        tags, experiment_id = tags | {"cilx.format": str(FORMAT_VERSION)}, self._get_or_create_experiment(experiment)
        if experiment_id not in self._checked_experiments:
            self._check_artifact_location(experiment_id)
            self._checked_experiments.add(experiment_id)
        return self.client.create_run(experiment_id, tags=tags, run_name=name).info.run_id

    def log_dataset(self, run_id: str, name: str, digest: str, path: Path | None) -> None:
        """Fill MLflow's Dataset field. `path` is None for a set that cilx downloads."""
        source = json.dumps({"uri": str(path.expanduser().absolute()) if path else name})
        inputs = [DatasetInput(Dataset(name, digest, "local", source))]
        try:
            self.client.log_inputs(run_id, inputs)
        except MlflowException:
            # MLflow looks the data set up and then inserts it, which fails if a parallel run inserted it in between.
            self.client.log_inputs(run_id, inputs)

    def list_checkpoints(self, run: StoredRun) -> dict[int, str]:
        files = [file.path for file in self.client.list_artifacts(run.run_id, CHECKPOINT_DIRECTORY)]
        return {int(match[1]): file for file in files if (match := re.search(r"/task-(\d+)\.safetensors$", file))}

    def _list_experiments(self) -> dict[str, str]:
        found = iterate_pages(lambda token: self.client.search_experiments(page_token=token))
        return {experiment.name: experiment.experiment_id for experiment in found}


@contextmanager
def _limit_retries() -> Iterator[None]:
    """Limit MLflow to one retry. Its default of minutes suits a running job, but not a mistyped address."""
    previous_value = os.environ.get(_RETRY_VARIABLE)
    os.environ[_RETRY_VARIABLE] = previous_value or "1"
    try:
        yield
    finally:
        if previous_value is None:
            del os.environ[_RETRY_VARIABLE]


def iterate_pages(search: Callable[[str | None], Any]) -> Iterator[Any]:
    page = search(None)
    yield from page
    while page.token:
        page = search(page.token)
        yield from page


_parse_code_tag = cache(json.loads)


def _convert_run(run: Run) -> StoredRun:
    tags = run.data.tags
    check_format(int(tags["cilx.format"]), f"Run {run.info.run_name}")
    return StoredRun(
        run_id=run.info.run_id,
        name=run.info.run_name,
        status=run.info.status,
        method=tags["cilx.method"],
        dataset=tags["cilx.dataset"],
        data_label=tags["cilx.data"],
        task_sizes=tuple(json.loads(tags["cilx.task_sizes"])),
        # Before 0.3, only a tag held the device.
        settings={"device": re.split(r"[: ]", tags.get("device", "unknown"))[0]} | run.data.params,
        metrics=run.data.metrics,
        artifact_uri=run.info.artifact_uri,
        non_default_settings=json.loads(tags.get("cilx.departures", "{}")),
        identity=tags.get("cilx.identity", ""),
        code=_parse_code_tag(tags.get("cilx.code", "{}")),
        tags=tags,
    )


def _match_reference(reference: str, runs: list[StoredRun]) -> StoredRun:
    matches = [run for run in runs if run.name == reference]
    matches = matches or [run for run in runs if reference and run.run_id.startswith(reference)]
    if not matches:
        raise make_unknown_name_error("run", reference, [run.name for run in runs])
    if len(matches) > 1:
        raise UserError(
            f"'{reference}' is ambiguous: it matches {len(matches)} runs. Pass a full run ID: "
            f"{format_truncated_list(r.run_id for r in matches)}."
        )
    return matches[0]
