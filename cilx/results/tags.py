"""Run tags that only affect reports: labels, membership of a sweep, and settings chosen on validation images."""

import re
from collections import defaultdict
from collections.abc import Iterable

from pydantic import BaseModel

from cilx.errors import UserError, make_unknown_name_error
from cilx.results.stored_run import StoredRun

LABEL_TAG = "cilx.label"
SHARED_DEVICE_TAG = "cilx.shared_device"
"""Set on a run that trained while other runs could use its device."""
VALIDATION_SUFFIX = ".validation"
"""Follows a sweep's name for the runs that score its candidates."""
MAX_LABEL_LENGTH = 200
_SWEEP_PREFIX = "cilx.sweep."


class Selection(BaseModel):
    """The winner of a grid. The run's artifact `selection/candidates.json` has every candidate's score."""

    settings: dict[str, str]
    validation_accuracy: float
    candidate_count: int


class SweepTag(BaseModel):
    """A run's entry in one experiment file. A run that several files share has a tag for each."""

    label: str = ""
    method_index: int
    dataset_index: int
    paths: list[str] = []
    """The settings that the file varies, in its order."""
    file_digest: str
    entry_digest: str = ""
    """Of its method, protocol and grid values in the file, whichever code, device or winner the run had."""
    time: float
    selection: Selection | None = None


def normalize_label(text: str) -> str:
    """Raise `UserError` unless `text` fits a table's row."""
    label = " ".join(text.split())
    if not 0 < len(label) <= MAX_LABEL_LENGTH or not label.isprintable():
        raise UserError(f"A label must have 1 to {MAX_LABEL_LENGTH} printable characters, unlike {text[:40]!r}.")
    return label


def format_sweep_key(sweep_name: str) -> str:
    # MLflow refuses other characters in a key, and keys of over 250.
    return _SWEEP_PREFIX + re.sub(r"[^\w.-]", "_", sweep_name)[:200]


def get_sweep_tag(run: StoredRun, sweep_name: str | None = None) -> SweepTag | None:
    """The tag of `sweep_name`, or else the latest of those with a label, or else the latest."""
    if sweep_name is not None:
        text = run.tags.get(format_sweep_key(sweep_name))
        return SweepTag.model_validate_json(text) if text else None
    tags = [SweepTag.model_validate_json(text) for key, text in run.tags.items() if key.startswith(_SWEEP_PREFIX)]
    return max(tags, key=lambda tag: (bool(tag.label), tag.time), default=None)


def select_sweep_runs(runs: list[StoredRun], sweep_name: str) -> list[StoredRun]:
    """For each data set, the runs of the version of the experiment file that was swept last.

    An entry that was run again, as after an edit of the code, gives its latest run.
    """
    tagged = [(run, tag) for run in runs if (tag := get_sweep_tag(run, sweep_name))]
    if not tagged:
        if not (names := set(_list_sweep_names(runs))):
            raise UserError(f"No finished run belongs to a sweep. Run `cilx sweep {sweep_name}.yaml` first.")
        raise make_unknown_name_error("sweep", sweep_name, names)
    by_dataset: dict[str, list[SweepTag]] = defaultdict(list)
    for run, tag in tagged:
        by_dataset[run.dataset].append(tag)
    digests = {dataset: max(tags, key=lambda tag: tag.time).file_digest for dataset, tags in by_dataset.items()}
    latest_ids = {
        (tag.entry_digest or run.run_id, run.settings["seed"]): run.run_id
        for run, tag in sorted(tagged, key=lambda item: item[1].time)
        if tag.file_digest == digests[run.dataset]
    }
    selected_ids = set(latest_ids.values())
    return [run for run in runs if run.run_id in selected_ids]


def _list_sweep_names(runs: list[StoredRun]) -> Iterable[str]:
    return (key.removeprefix(_SWEEP_PREFIX) for run in runs for key in run.tags if key.startswith(_SWEEP_PREFIX))
