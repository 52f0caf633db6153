"""The notes under a laid-out table: all that makes its rows unequal and that their labels do not show."""

from collections import defaultdict
from collections.abc import Iterator

from cilx.errors import format_truncated_list
from cilx.report.labels import Aliases, format_settings
from cilx.report.layouts import Line
from cilx.report.tables import Row, Table
from cilx.results.tags import SHARED_DEVICE_TAG


def build_footnotes(
    tables: list[Table], lines: list[Line], aliases: Aliases, *, shows_labels: bool, shows_time: bool
) -> list[str]:
    """A note that does not hold for all of `tables` starts with the titles of those for which it does."""
    titles: dict[str, list[str]] = defaultdict(list)
    for table in tables:
        notes = [*_describe_settings(table, aliases), *(_describe_implied(table, aliases) if shows_labels else ())]
        notes += [*_describe_selections(table, aliases), *table.notes]
        for note in [*notes, *(_describe_timing(table) if shows_time else ())]:
            titles[note].append(table.title)
    notes = [note if len(names) == len(tables) else f"On {', '.join(names)}: {note}" for note, names in titles.items()]
    return [*notes, *(note for line in lines if (note := _describe_dataset_differences(line, aliases)))]


def _describe_settings(table: Table, aliases: Aliases) -> Iterator[str]:
    labels: dict[str, list[str]] = defaultdict(list)
    for row in table.rows:
        unnamed = {path: value for path, value in row.differences.items() if path not in row.qualifiers}
        if unnamed:
            labels[format_settings(unnamed, aliases)].append(row.label)
    yield from (f"{', '.join(names)}: {text}." for text, names in labels.items())
    modal_settings = {
        path: value
        for path, value in table.modal_settings.items()
        if any(row.settings.get(path) == value and path not in row.qualifiers for row in table.rows)
    }
    if modal_settings:
        yield f"Unless stated: {format_settings(modal_settings, aliases)}."


def _describe_implied(table: Table, aliases: Aliases) -> Iterator[str]:
    implied: dict[str, dict[str, str]] = defaultdict(dict)
    for row in table.rows:
        implied[row.name] |= {path: value for path, value in row.qualifiers.items() if path in row.implied_paths}
    yield from (
        f"{name}, unless stated: {format_settings(items, aliases)}." for name, items in implied.items() if items
    )


def _describe_selections(table: Table, aliases: Aliases) -> Iterator[str]:
    for row in table.rows:
        if selection := row.selection:
            yield (
                f"{row.label}: {format_settings(selection.settings, aliases)} was selected on validation images, "
                f"among {selection.candidate_count} candidate{'s' * (selection.candidate_count > 1)}."
            )


def _describe_timing(table: Table) -> Iterator[str]:
    if shared_count := sum(SHARED_DEVICE_TAG in run.tags for run in table.runs):
        yield f"{shared_count} of the runs shared their device with other runs, which lengthens their time."
    hardware = {
        f"{run.tags['device']}" + f" with {run.tags.get('threads')} threads" * (run.tags["device"] == "cpu")
        for run in table.runs
        if "device" in run.tags
    }
    if len(hardware) > 1:
        yield f"Times are from different hardware: {format_truncated_list(sorted(hardware))}."


def _describe_dataset_differences(line: Line, aliases: Aliases) -> str | None:
    """Defaults may depend on the data set, so only the settings that a user changed are compared."""
    changed_paths = {path for row in line.rows.values() for path in _list_changed_paths(row)}
    paths = sorted(path for path in changed_paths if len({row.settings.get(path) for row in line.rows.values()}) > 1)
    if not paths:
        return None
    parts = (
        f"{format_settings({path: row.settings[path] for path in paths if path in row.settings}, aliases)} "
        f"on {table.title}"
        for table, row in line.rows.items()
    )
    return f"{line.first_row.label}: {'; '.join(parts)}."


def _list_changed_paths(row: Row) -> list[str]:
    changes = row.runs[0].non_default_settings.get(row.settings.get("recipe.name", ""), {})
    selected = row.selection.settings if row.selection else {}
    return [
        path
        for path in ("method.name", "addons", "recipe.name", *changes)
        if not path.startswith("dataset.") and path not in selected
    ]
