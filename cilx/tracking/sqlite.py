"""The default store: creating mlflow.db, and following it when its directory is moved."""

import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from mlflow import MlflowClient
from sqlalchemy import URL, Connection, Engine, event, make_url

from cilx.cache.paths import acquire_lock
from cilx.errors import UserError

_LOCATION_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


class NoStoreError(UserError):
    """Nothing has been run here yet."""


def prepare_database(uri: str, create: bool) -> None:
    url = make_url(uri)
    path = Path(url.database or "").absolute()
    if path.is_file():
        _relocate_artifacts(path)
    elif create:
        _create_database(url, path)
    else:
        raise NoStoreError(f"There are no runs here: {path} does not exist. Start one with `cilx run`.")


def _create_database(url: URL, path: Path) -> None:
    """MLflow builds a new database in many steps, which neither a second process nor a kill may interrupt."""
    engines: set[Engine] = set()

    def track_engine(connection: Connection) -> None:
        engines.add(connection.engine)

    path.parent.mkdir(parents=True, exist_ok=True)
    with acquire_lock(path), tempfile.TemporaryDirectory(prefix=f"{path.name}-", dir=path.parent) as directory:
        if path.exists():
            return
        temporary_path = Path(directory) / path.name
        event.listen(Engine, "engine_connect", track_engine)
        try:
            MlflowClient(url.set(database=str(temporary_path)).render_as_string()).search_experiments()
        finally:
            event.remove(Engine, "engine_connect", track_engine)
            # Windows and NFS cannot move or delete an open file, and MLflow has no call that closes it.
            for engine in engines:
                engine.dispose()
        temporary_path.replace(path)


def _relocate_artifacts(path: Path) -> None:
    """MLflow stores absolute artifact paths. Point those of a moved or copied `mlruns` at the one beside `path`."""
    try:
        with closing(sqlite3.connect(path, timeout=60)) as database, database:
            for old_root in _find_moved_roots(database, path.parent / "mlruns"):
                roots = {"old": old_root, "new": _format_root(old_root, path.parent / "mlruns")}
                for table, column in _LOCATION_COLUMNS:
                    database.execute(
                        f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                        f"WHERE substr({column}, 1, length(:old)) = :old",
                        roots,
                    )
    except sqlite3.Error as error:
        raise UserError(f"Cannot use {path}: {error}. Check that it is an MLflow database, and writable.") from error


def _format_root(old_root: str, directory: Path) -> str:
    return f"{directory.as_uri() if old_root.startswith('file:') else directory}/"


def _find_moved_roots(database: sqlite3.Connection, directory: Path) -> set[str]:
    """The former paths of `directory`. A run's id is unique, so finding one there proves the move."""
    if not database.execute("SELECT 1 FROM sqlite_master WHERE name = 'runs'").fetchone():
        return set()
    roots = set()
    for experiment_id, location in database.execute("SELECT experiment_id, artifact_location FROM experiments"):
        root = str(location).removesuffix(str(experiment_id))
        is_local = root.startswith(("/", "file:")) and root.endswith("/mlruns/")
        if is_local and root != _format_root(root, directory):
            run_ids = database.execute("SELECT run_uuid FROM runs WHERE experiment_id = ?", [experiment_id])
            if any((directory / str(experiment_id) / run_id).is_dir() for (run_id,) in run_ids.fetchall()):
                roots.add(root)
    return roots
