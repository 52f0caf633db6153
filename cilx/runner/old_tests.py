"""Finding the test images of a finished run's classes, wherever they are still stored."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from cilx.config.stored import load_dataset
from cilx.data.extension import find_test_images
from cilx.data.packing import PackedDataset, Split, open_packed
from cilx.errors import UserError
from cilx.results.record import Record
from cilx.results.stored_run import StoredRun
from cilx.specs import DataInfo
from cilx.tracking.store import DATA_PATH_TAG, Store


def find_old_test_images(
    store: Store, parent: StoredRun, record: Record, info: DataInfo, new_data: PackedDataset, paths: Sequence[Path]
) -> dict[str, Split]:
    """By class name, from `new_data`, from `paths`, and from where `parent` and its ancestors read their data.

    Other images of the same class do not count, because accuracies on them would not compare with earlier ones.
    """
    lineage = store.list_lineage(parent)
    digests = dict(zip(record.class_names, record.test_digests, strict=False))
    found = find_test_images(new_data, digests)

    def search(runs: Sequence[StoredRun], path: Path | None) -> bool:
        for run, packed in _open_copies(runs, path, info):
            if packed.compute_normalized_digest(info) == run.settings["data_digest"]:
                # The whole data set is the run's, which also identifies it for records without digests.
                digests.update({name: packed.test.hash_class(label) for label, name in enumerate(packed.class_names)})
            if matches := find_test_images(packed, digests):
                found.update({name: images for name, images in matches.items() if name in record.class_names})
                return True
        return False

    for path in paths:
        if not search(lineage, path):
            raise UserError(f"--old-data {path} has the test images of no class of {parent.name}. Correct or omit it.")
    for run in lineage:
        if not found.keys() >= {name for task in _get_own_tasks(run, record) for name in task}:
            search([run], Path(run.tags[DATA_PATH_TAG]) if DATA_PATH_TAG in run.tags else None)
    return found


def _get_own_tasks(run: StoredRun, record: Record) -> list[list[str]]:
    tasks = record.tasks[: len(run.task_sizes)]
    return tasks[-1:] if "parent_run_id" in run.settings else tasks


def _open_copies(
    runs: Sequence[StoredRun], path: Path | None, info: DataInfo
) -> Iterator[tuple[StoredRun, PackedDataset]]:
    """`path` as each of `runs` would read it. Nothing is downloaded."""
    for run in runs:
        packed = None
        # The data may be gone, or be that of another run.
        with suppress(UserError, OSError):
            dataset, data_path = load_dataset(run.settings, path)
            dataset.info, dataset.is_partial = info, True
            if dataset.is_available_locally(data_path):
                packed = open_packed(dataset, data_path).split_validation(dataset.spec.holdout)
        if packed:
            yield run, packed
