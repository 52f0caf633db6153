"""A stored run, as reports see it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from cilx.results.costs import compute_cost_metrics
from cilx.results.metrics import compute_accuracy_curve, compute_accuracy_matrix, compute_metrics
from cilx.results.names import split_method_name
from cilx.results.record import Record

CLASS_ORDER_PATHS = ("protocol.order", "protocol.order_seed")


@dataclass(frozen=True)
class StoredRun:
    run_id: str
    name: str
    status: str
    """MLflow's: FINISHED, RUNNING, KILLED or FAILED."""
    method: str
    dataset: str
    data_label: str
    """The data set's name, with anything that sets this copy or this use of it apart."""
    task_sizes: tuple[int, ...]
    settings: dict[str, str]
    metrics: dict[str, float]
    artifact_uri: str = ""
    non_default_settings: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The settings in which it differs from its method's defaults, under "own" and under its recipe's name."""
    identity: str = ""
    code: dict[str, str] = field(default_factory=dict)
    """A digest of each module, and the version of each library, that can change its result. Empty before 0.3."""
    tags: dict[str, str] = field(default_factory=dict)

    @property
    def finished(self) -> bool:
        return self.status == "FINISHED"


def build_run_result(run: StoredRun, record: Record) -> dict[str, Any]:
    """The object that `run --json` and `show --json` print."""
    return {
        "run_id": run.run_id,
        "run_name": run.name,
        "status": run.status.lower(),
        "method": run.method,
        "dataset": run.dataset,
        "data": run.data_label,
        "tasks": record.tasks,
        "accuracy_matrix": compute_accuracy_matrix(record),
        "accuracy": compute_accuracy_curve(record),
        **compute_metrics(record),
        "reused_base": record.reused_base,
        "seconds": record.seconds,
        "settings": run.settings,
        **compute_cost_metrics(record),
        **({"parent_run_id": run.settings["parent_run_id"]} if "parent_run_id" in run.settings else {}),
    }


def find_code_changes(codes: Iterable[dict[str, str]]) -> list[str]:
    """The modules and libraries that have more than one version among `codes`."""
    versions = Counter(name for name, _ in set().union(*(code.items() for code in codes)))
    return sorted(name for name, count in versions.items() if count > 1)


def normalize_method_name(name: str) -> str:
    """Add-ons in alphabetical order, as runs store them."""
    host, *addons = split_method_name(name)
    return "+".join([host, *sorted(addons)])


def describe_tasks(sizes: tuple[int, ...] | list[int]) -> str:
    base, *later = sizes
    if not later:
        return f"{base} classes in one task"
    steps = f"{len(later)} step{'s' * (len(later) > 1)}"
    return f"base {base}, {steps} of {later[0] if len(set(later)) == 1 else '+'.join(map(str, later))}"
