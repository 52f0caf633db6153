"""Finding the stored run that a plan repeats: with the same code, or under `--reuse-runs` with any."""

import json

from cilx.cache.keys import compute_digest
from cilx.config.resolve import get_non_default_settings
from cilx.config.stored import ADDED_SETTINGS
from cilx.errors import format_truncated_list
from cilx.results.stored_run import StoredRun, find_code_changes
from cilx.runner.plan import RunPlan
from cilx.tracking.recorder import format_parameter
from cilx.tracking.store import Store

_SETTINGS_BEFORE_0_3 = [("recipe.later.min_steps", 0), ("method.balanced_norm", False)]
"""The values that new fields had in effect for runs that do not store them."""
_MAX_TAGGED_MODULE_COUNT = 80
"""Keeps the tag under the 5,000 characters that every MLflow backend stores."""


def find_existing_run(plan: RunPlan, store: Store) -> StoredRun | None:
    """The run that `plan` would reprint or resume."""
    tracking = plan.config.tracking
    runs = store.list_runs(tracking.experiment, plan.identity) if store.has_experiment(tracking.experiment) else []
    return _select_run(plan, [*runs, *(_list_outdated_runs(plan, store) if tracking.reuse_runs else ())])


def find_outdated_run(plan: RunPlan, store: Store) -> StoredRun | None:
    """The run that `--reuse-runs` would reprint or resume."""
    return _select_run(plan, _list_outdated_runs(plan, store))


def is_complete(plan: RunPlan, run: StoredRun | None) -> bool:
    """Whether `run` has finished, with its reference if `plan` asks for one."""
    return run is not None and run.finished and (not plan.config.needs_reference or "intransigence" in run.metrics)


def describe_code_decision(plan: RunPlan, store: Store, run: StoredRun | None) -> str | None:
    """The message if `run` is reused despite other code, or if there is no `run` only because of other code."""
    if run and run.identity != plan.identity:
        return f"Reusing {run.name}, which {_describe_code_changes(plan, run)}."
    if not run and not plan.config.tracking.again and (outdated := find_outdated_run(plan, store)):
        return (
            f"{outdated.name} has these settings, but {_describe_code_changes(plan, outdated)}. Starting a new run; "
            f"pass --reuse-runs to {'keep' if outdated.finished else 'resume'} that one."
        )
    return None


def _describe_code_changes(plan: RunPlan, run: StoredRun) -> str:
    if not run.code:
        return "was run by a version of cilx before 0.3"
    code = json.loads(format_code_tag(plan.code))
    changes = find_code_changes([code, run.code]) or sorted(code.keys() ^ run.code.keys())
    return f"differs in the code or version of {format_truncated_list(changes)}"


def format_code_tag(code: dict[str, str]) -> str:
    names = sorted(code, key=lambda name: ("." in name and not name.startswith("cilx"), name))
    overflow = [code[name] for name in names[_MAX_TAGGED_MODULE_COUNT:]]
    tagged = {name: code[name] for name in names[:_MAX_TAGGED_MODULE_COUNT]}
    return json.dumps(tagged | ({"other modules": compute_digest(overflow)} if overflow else {}), separators=(",", ":"))


def get_mixed_code_tags(plan: RunPlan, run: StoredRun) -> dict[str, str]:
    """For a run that is resumed with other code, so that it equals the runs of neither version."""
    tags = {"cilx.identity": compute_digest([run.identity, plan.identity])}
    if run.code:
        code = json.loads(format_code_tag(plan.code))
        mixed = {
            name: compute_digest([run.code[name], code[name]])[:12] for name in find_code_changes([code, run.code])
        }
        tags["cilx.code"] = format_code_tag(run.code | mixed)
    return tags


def _select_run(plan: RunPlan, runs: list[StoredRun]) -> StoredRun | None:
    finished = [run for run in runs if run.finished and not plan.config.tracking.again]
    return next(iter(finished or [run for run in runs if not run.finished]), None)


def _list_outdated_runs(plan: RunPlan, store: Store) -> list[StoredRun]:
    config, settings = plan.config, plan.settings
    expected = {path: format_parameter(value) for path, value in settings.items() if path != "code_digest"}

    runs = store.find_similar_runs(config.tracking.experiment, config.method_name, config.seed, settings["data_digest"])
    runs = [run for run in runs if run.settings.get("devices") == expected.get("devices")]
    if not (runs := [run for run in runs if run.identity != plan.identity]):
        return []
    # A field that a run's code lacked is a change of code, unless it is set to a non-default value now.
    non_default = get_non_default_settings(config).get(config.recipe_name, {})
    non_default_paths = [path for path, value in non_default.items() if (path, value) not in _SETTINGS_BEFORE_0_3]
    implied = {path: format_parameter(value) for path, value in ADDED_SETTINGS.get(config.method.name, {}).items()}

    def has_expected_settings(stored: dict[str, str]) -> bool:
        return all(stored.get(path) == expected[path] for path in expected.keys() & {*stored, *non_default_paths})

    return [run for run in runs if has_expected_settings(implied | run.settings)]
