import gc
import os
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from cilx.allocator import retain_freed_memory

# Importing it also switches MLflow's telemetry off, before any test imports MLflow.
from cilx.tracking import store

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    # As the CLI does, for speed. The imported libraries need not be scanned by every garbage collection.
    retain_freed_memory()
    gc.freeze()
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session", autouse=True)
def shared_cache(tmp_path_factory):
    """One cache for the session, so that tests share base models as users' runs do."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CILX_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("MLFLOW_TRACKING_URI", raising=False)
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def empty_cache(tmp_path_factory, monkeypatch):
    """Call it to move on to a cache with nothing in it."""
    return lambda: monkeypatch.setenv("CILX_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def real_data():
    if "CILX_TEST_DATA" not in os.environ:
        pytest.skip("set CILX_TEST_DATA to the directory with the CIFAR-100 and TinyImageNet samples")
    return Path(os.environ["CILX_TEST_DATA"])


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    path = tmp_path_factory.mktemp("database") / "mlflow.db"
    store.prepare_database(f"sqlite:///{path}", create=True)
    return path


@pytest.fixture
def directory(tmp_path, monkeypatch, empty_database):
    """The current directory. MLflow takes seconds to build a database, so one that is asked for here is a copy."""

    def prepare_from_copy(uri, create, prepare=store.prepare_database):
        if create and not (path / "mlflow.db").exists():
            shutil.copy(empty_database, path)
        prepare(uri, create)

    monkeypatch.setattr(store, "prepare_database", prepare_from_copy)
    path = tmp_path / "my runs 50%"
    path.mkdir()
    monkeypatch.chdir(path)
    monkeypatch.setenv("COLUMNS", "80")
    return path
