"""The columns that a table can show: accuracies and costs."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from cilx.errors import UserError, make_unknown_name_error
from cilx.results.metrics import METRICS


@dataclass(frozen=True)
class Column:
    name: str
    """As `--columns` takes it."""
    key: str
    """In MLflow and in JSON."""
    heading: str
    meaning: str
    higher_is_better: bool | None = None
    """None for a cost, which is printed without a rank or a deviation."""
    unit: float = 1
    """The stored value that prints as 1."""

    @property
    def is_cost(self) -> bool:
        return self.higher_is_better is None


_NAMES = ("avg", "final", "intransigence", "gap", "forgetting")
DEFAULT_COLUMNS = tuple(
    Column(name, metric.key, metric.heading, metric.meaning, metric.higher_is_better)
    for name, metric in zip(_NAMES, METRICS, strict=True)
)
AVERAGE, FINAL, INTRANSIGENCE, GAP, FORGETTING = DEFAULT_COLUMNS
RUN_COUNT = Column("n", "n", "n", "number of runs")
TIME = Column("time", "training_seconds", "Time (s)", "training time, cached work included")
METRIC_COLUMNS = (
    *DEFAULT_COLUMNS,
    Column("top5", "avg_top5_accuracy", "Top-5", "average incremental top-5 accuracy", True),
    Column("final-top5", "final_top5_accuracy", "Final top-5", "final top-5 accuracy", True),
    Column("parameters", "parameter_count", "Params (M)", "parameters that a prediction uses", unit=1e6),
    Column("memory", "state_bytes", "State (MB)", "stored state besides one backbone and the head", unit=1e6),
    TIME,
    Column("passes", "backbone_passes", "Passes", "backbone passes per prediction"),
)


def parse_columns(text: str) -> tuple[Column, ...]:
    """`text` is a comma-separated list of names."""
    by_name = {column.name: column for column in (RUN_COUNT, *METRIC_COLUMNS)}
    names = dict.fromkeys(filter(None, (name.strip().lower() for name in text.split(","))))
    if not names:
        raise UserError(f"--columns is empty. Choose from: {', '.join(by_name)}.")
    for name in names:
        if name not in by_name:
            raise make_unknown_name_error("column", name, by_name)
    return tuple(by_name[name] for name in names)


def scale_time_column(seconds: Iterable[float]) -> Column:
    """`TIME` in the largest unit of which the longest of `seconds` has at least ten."""
    longest = max(seconds, default=0)
    for symbol, unit in (("h", 3600), ("min", 60)):
        if longest >= 10 * unit:
            return replace(TIME, heading=f"Time ({symbol})", unit=unit)
    return TIME
