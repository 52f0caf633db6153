"""Naming rows: by the user's label, or by the method and the settings that distinguish its rows."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from cilx.cache.keys import compute_digest
from cilx.errors import UserError, make_unknown_name_error
from cilx.report.tables import Row, Table, group_tables
from cilx.results.tags import LABEL_TAG, normalize_label

_UNSET = "unset"
_MAX_VALUE_LENGTH = 40
_DERIVED_PATHS = ("recipe.later.min_steps", "addons", "class_order", "code_digest")
"""These often follow from another setting, which is then the better name."""
Aliases = dict[str, str]
"""The user's text for a row, method, add-on, data set or setting."""


def assign_labels(tables: list[Table], assignments: Sequence[str]) -> Aliases:
    """Name the rows and title the tables. Each of `assignments` is `NAME=TEXT`."""
    rows = [row for table in tables for row in table.rows]
    for row in rows:
        run_labels = [run.tags[LABEL_TAG] for run in row.runs if run.tags.get(LABEL_TAG)]
        row.name = (row.sweep_tag and row.sweep_tag.label) or next(iter(run_labels), row.method)
    _qualify_names(tables, {})
    aliases = dict(_parse_assignment(assignment, tables) for assignment in assignments if rows)
    for row in rows:
        row.name = next((aliases[name] for name in _list_row_names(row) if name in aliases), row.name)
    if aliases:
        _qualify_names(tables, aliases)
    for table in tables:
        label, count = Counter(row.label for row in table.rows).most_common(1)[0]
        if count > 1:
            raise UserError(f"{count} rows have the label '{label}'. Rename one with --label RUN_ID=TEXT.")
        if table.data_label in aliases:
            table.title = aliases[table.data_label]
        elif (dataset := table.runs[0].dataset) in aliases:
            table.title = aliases[dataset] + table.data_label.removeprefix(dataset)
    return aliases


def format_settings(settings: dict[str, str], aliases: Aliases) -> str:
    return ", ".join(f"{aliases.get(path, path)}={shorten_value(path, value)}" for path, value in settings.items())


def shorten_value(path: str, value: str) -> str:
    """A long value ends in a digest, which keeps values distinct that differ only after the cut."""
    if path.endswith(("_digest", "_run_id")):
        return value[:8]
    is_short = len(value) <= _MAX_VALUE_LENGTH
    return value if is_short else f"{value[: _MAX_VALUE_LENGTH - 9]}...{compute_digest(value)[:6]}"


def find_distinguishing_paths(row_groups: list[list[Row]]) -> list[str]:
    """Few settings by which the rows within each group all differ. No path is implied by those before it."""
    groups = [rows for rows in row_groups if len(rows) > 1]
    rows = [row for group in groups for row in group]
    file_order = list(dict.fromkeys(path for row in rows if row.sweep_tag for path in row.sweep_tag.paths))
    counts = Counter(path for row in rows for path in row.settings)

    def get_priority(path: str) -> tuple[object, ...]:
        # A field that only some rows have comes from another add-on, backbone or version of the code.
        position = file_order.index(path) if path in file_order else len(file_order)
        derived_rank = _DERIVED_PATHS.index(path) if path in _DERIVED_PATHS else -1
        return counts[path] < len(rows), derived_rank, not path.endswith(".name"), position, path

    paths = []
    keys: list[tuple[object, ...]] = [(index,) for index, group in enumerate(groups) for _ in group]
    for path in sorted(counts, key=get_priority):
        refined_keys = [(*key, row.settings.get(path)) for key, row in zip(keys, rows, strict=True)]
        if len(set(refined_keys)) > len(set(keys)):
            paths.append(path)
            keys = refined_keys
    return paths


def _qualify_names(tables: list[Table], aliases: Aliases) -> None:
    """Over all tables that may stand side by side, so that a label means the same in each."""
    for group in group_tables(tables):
        by_name: dict[str, dict[Table, list[Row]]] = defaultdict(lambda: defaultdict(list))
        for table in group:
            for row in table.rows:
                by_name[row.name][table].append(row)
        for name, by_table in by_name.items():
            paths = find_distinguishing_paths(list(by_table.values()))
            rows = [row for table_rows in by_table.values() for row in table_rows]
            for row in rows:
                row.qualifiers = {path: row.settings.get(path, _UNSET) for path in paths}
            implied = _find_implied_values(rows) if len(paths) > 1 else {}
            for row in rows:
                shown = {path: value for path, value in row.qualifiers.items() if implied.get(path) != value}
                row.implied_paths = row.qualifiers.keys() - shown.keys()
                row.label = f"{name} ({format_settings(shown, aliases)})" if shown else name


def _find_implied_values(rows: list[Row]) -> dict[str, str]:
    """The qualifiers that most of `rows` share, as where one setting is changed at a time."""
    counts = Counter(item for row in rows for item in row.qualifiers.items())
    return {path: value for (path, value), count in counts.items() if 2 * count > len(rows)}


def _list_row_names(row: Row) -> Iterator[str]:
    """The most specific first."""
    for run in row.runs:
        yield from (run.run_id, run.run_id[:8], run.name)
    yield from (row.label, row.name, row.method)


def _parse_assignment(assignment: str, tables: list[Table]) -> tuple[str, str]:
    """Both sides may hold `=`, so the name is the longest known one that `assignment` starts with."""
    if "=" not in assignment:
        raise UserError(f"--label takes NAME=TEXT, as in --label 'rad=RAD (ours)', not '{assignment}'.")
    rows = [row for table in tables for row in table.rows]
    suggestions = {name for row in rows for name in (row.label, row.method, *row.addons, row.runs[0].dataset)}
    suggestions |= {path for row in rows for path in row.differences} | {table.data_label for table in tables}
    names = suggestions | {name for row in rows for name in (*_list_row_names(row), *row.settings)}
    if not (matches := [name for name in names if assignment.startswith(f"{name}=")]):
        raise make_unknown_name_error("name in --label:", assignment.rpartition("=")[0], suggestions)
    name = max(matches, key=len)
    return name, normalize_label(assignment[len(name) + 1 :])
