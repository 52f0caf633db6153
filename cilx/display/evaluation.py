"""The result of `cilx evaluate`, for a terminal and as CSV."""

from typing import Any

from rich.console import Console

from cilx.errors import format_truncated_list
from cilx.report.csv_text import format_csv
from cilx.report.terminal import build_key_value_table, build_table, format_number

_LISTED_CONFUSION_COUNT = 3
_THRESHOLD_HEADINGS = {
    "known_rejected": "Known classes rejected",
    "unknown_rejected": "Unknown classes rejected",
    "accepted_accuracy": "Accuracy where accepted",
}


def print_evaluation(console: Console, result: dict[str, Any]) -> None:
    counts, unknown_names = result["image_counts"], result["unknown_classes"]
    class_rows = [
        [
            name,
            format_truncated_list(
                (f"{other} ({count})" for other, count in row.items() if other != name), _LISTED_CONFUSION_COUNT
            ),
            str(counts[name]),
            format_number(result["per_class"].get(name)),
        ]
        for name, row in result["confusion"].items()
    ]
    rows = [
        ("Images", f"{sum(counts[name] for name in result['per_class']):,} of known classes, from {result['split']}"),
        ("Accuracy", format_number(result["accuracy"], 2)),
        ("Calibration error", format_number(result["calibration_error"], 2)),
        *((_THRESHOLD_HEADINGS[key], format_number(value, 2)) for key, value in result.get("threshold", {}).items()),
    ]
    if unknown_names:
        rows.append(("Unknown classes", f"{format_truncated_list(unknown_names)} (not counted in the accuracy)"))
    console.print(build_table(["Class", "Predicted instead", "Images", "Accuracy"], class_rows, left=2), "")
    console.print(build_key_value_table(rows))


def format_confusion_csv(result: dict[str, Any], class_names: list[str]) -> str:
    """A row per true class. The columns start with the same classes, so that correct predictions are the diagonal."""
    rows = [*result["per_class"], *result["unknown_classes"]]
    columns = list(dict.fromkeys([*result["per_class"], *class_names]))
    cells = ([name, *(result["confusion"][name].get(column, 0) for column in columns)] for name in rows)
    return format_csv([["true class", *columns], *cells])
