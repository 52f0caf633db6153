"""A whole sweep: its runs and candidates, then the winner of each method on the test split."""

import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from statistics import fmean
from typing import Any

from cilx.config.experiment_file import ExperimentFile, SweepEntry
from cilx.config.selection import SelectionKey, Winner
from cilx.results.metrics import AVERAGE
from cilx.results.tags import Selection
from cilx.runner.sweep import RunOutcome

_Results = list[tuple[SweepEntry, RunOutcome]]


def execute_sweep(file: ExperimentFile, execute: Callable[[ExperimentFile], list[RunOutcome]]) -> list[RunOutcome]:
    """`execute` returns the outcomes of a file's runs in the order of `plan_runs`."""
    results = _execute_phase(file, execute)
    outcomes = [replace(outcome, is_candidate=bool(entry.candidate)) for entry, outcome in results]
    winners = {}
    for key, group in _group_candidates(results).items():
        if winner := select_winner(group):
            winners[key] = winner
            continue
        # One candidate has as many runs as the winner would.
        first_candidate = group[0][0].candidate
        outcomes += [_make_skipped_outcome(entry, group) for entry, _ in group if entry.candidate == first_candidate]
    if winners:
        outcomes += [
            replace(outcome, selection=entry.winner and entry.winner.selection)
            for entry, outcome in _execute_phase(file.with_winners(winners), execute)
        ]
    return outcomes


def select_winner(results: _Results) -> Winner | None:
    """The highest mean of Avg, and the first listed among equals. A candidate that diverged in any run is out.

    None while any other run is missing, since that candidate might have won.
    """
    if not all(outcome.finished or outcome.diverged for _, outcome in results):
        return None
    by_candidate: dict[str, list[RunOutcome]] = defaultdict(list)
    for entry, outcome in results:
        assert entry.candidate
        by_candidate[json.dumps(entry.candidate.settings)].append(outcome)
    candidates = []
    for settings, outcomes in by_candidate.items():
        runs = [outcome.finished[0] for outcome in outcomes if outcome.finished]
        score = fmean(run.metrics[AVERAGE.key] for run in runs) if len(runs) == len(outcomes) else None
        candidates.append(
            {"settings": json.loads(settings), "validation_accuracy": score, "run_ids": [run.run_id for run in runs]}
        )
    if not (scored := [candidate for candidate in candidates if candidate["validation_accuracy"] is not None]):
        return None
    best = max(scored, key=lambda candidate: candidate["validation_accuracy"])
    selection = Selection(
        settings={
            path: value if isinstance(value, str) else json.dumps(value) for path, value in best["settings"].items()
        },
        validation_accuracy=best["validation_accuracy"],
        candidate_count=len(candidates),
    )
    return Winner(best["settings"], selection, json.dumps(candidates, indent=2))


def preview_winners(file: ExperimentFile, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The rows of a dry run for the test runs, whose settings are not known yet. `rows` are those of `file`."""
    first_settings: dict[SelectionKey, object] = {}
    unknown = {"status": "unknown", "has_outdated_run": False, "base_model": None, "base_model_cached": False}
    return [
        row | unknown | {"label": _format_winner_label(entry)}
        for entry, row in zip(file.list_entries() * len(file.seeds), rows, strict=True)
        if (candidate := entry.candidate)
        and first_settings.setdefault(candidate.key, candidate.settings) == candidate.settings
    ]


def _execute_phase(file: ExperimentFile, execute: Callable[[ExperimentFile], list[RunOutcome]]) -> _Results:
    return list(zip(file.list_entries() * len(file.seeds), execute(file), strict=True))


def _group_candidates(results: _Results) -> dict[SelectionKey, _Results]:
    groups: dict[SelectionKey, _Results] = defaultdict(list)
    for entry, outcome in results:
        if entry.candidate:
            groups[entry.candidate.key].append((entry, outcome))
    return groups


def _format_winner_label(entry: SweepEntry) -> str:
    return f"{entry.config.method_name} (winner)"


def _make_skipped_outcome(entry: SweepEntry, group: _Results) -> RunOutcome:
    if any(outcome.stopped for _, outcome in group):
        return RunOutcome(_format_winner_label(entry), stopped=True)
    error = "No winner was selected, because validation runs failed. Correct or remove those candidates."
    return RunOutcome(_format_winner_label(entry), error=error)
