"""A table's notes on mixed code, and on what its cells average over."""

from collections import Counter
from collections.abc import Iterator

from cilx.errors import format_truncated_list
from cilx.results.stored_run import StoredRun, find_code_changes


def describe_mixed_code(runs: list[StoredRun]) -> Iterator[str]:
    if changes := find_code_changes(run.code for run in runs):
        yield (
            f"The runs differ in the code or version of {format_truncated_list(changes)}. No gain is computed "
            "across versions."
        )
    has_several_digests = len({run.settings.get("code_digest") for run in runs}) > 1
    if has_several_digests and (unrecorded_count := sum(not run.code for run in runs)):
        yield f"{unrecorded_count} of the runs predate cilx 0.3, so their code may differ from the other runs'."


def describe_averaging(path: str, columns: list[list[list[StoredRun]]]) -> str:
    """`columns` holds each protocol's cells, and each cell's runs."""
    text = f"Means are over seeds and {path}."
    for cells in columns:
        samples = [Counter(run.settings.get(path, "-") for run in runs) for runs in cells]
        # Shares, so that rows with the same values and different numbers of seeds count as equal.
        if len({frozenset((value, n / sample.total()) for value, n in sample.items()) for sample in samples}) > 1:
            listed = dict.fromkeys(
                f"{runs[0].method} has {format_truncated_list(sorted(sample.elements()))}"
                for runs, sample in zip(cells, samples, strict=True)
            )
            return (
                f"{text} Rows cover different values, so their ranks are not comparable: "
                f"{format_truncated_list(listed, 6, '; ')}."
            )
    return text
