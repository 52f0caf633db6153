"""A run's plan, as a table and as JSON."""

from typing import Any

from rich.console import Console

from cilx.errors import format_truncated_list
from cilx.report.terminal import build_key_value_table, format_duration
from cilx.results.stored_run import describe_tasks
from cilx.runner.estimate import WorkEstimate
from cilx.runner.extend import ExtensionPlan
from cilx.runner.plan import RunPlan
from cilx.specs import ComponentSpec, Schedule

_LONG_RUN_SECONDS = 12 * 3600


def build_plan_summary(plan: RunPlan, estimate: WorkEstimate | None) -> dict[str, Any]:
    """The object that `run --dry-run --json` prints."""
    return {
        "method": plan.config.method_name,
        "dataset": plan.config.data_info.name,
        "data": plan.data_label,
        "data_notes": list(plan.data_notes),
        "task_sizes": plan.sizes,
        "tasks": plan.task_class_names,
        "settings": plan.config.to_settings(),
        "device": plan.runtime.device_name,
        "estimated_seconds": estimate and estimate.seconds,
    }


def print_plan(console: Console, plan: RunPlan, estimate: WorkEstimate) -> None:
    config, statistics, protocol = plan.config, plan.statistics, plan.config.protocol.spec
    order = "as listed" if protocol.order else f"seed {protocol.order_seed}"
    augmentation = _format_spec(config.recipe.augment, exclude_defaults=True) or "no augmentation"
    class_names = sorted(name for names in plan.task_class_names or () for name in names)
    duration = format_duration(estimate.seconds)
    if config.needs_reference:
        duration += f", of which {format_duration(estimate.task_work[-1] / estimate.rate)} for the reference"
    size = config.data_info.image_size
    rows = [
        ("Method", f"{config.method.name}  {_format_spec(config.method.spec)}"),
        *(("Add-on", f"{addon.name}  {_format_spec(addon.spec)}") for addon in config.addons),
        ("Data", plan.data_label),
        ("Images", f"{statistics.train:,} to train on, {statistics.test:,} to score; all {size} pixels"),
        ("", " ".join(plan.data_notes)),
        *([("Classes", format_truncated_list(class_names, 8))] if class_names else []),
        ("Tasks", f"{describe_tasks(plan.sizes)}; class order {order}"),
        ("Backbone", f"{config.backbone.name}  {_format_spec(config.backbone.spec)}"),
        ("Recipe", f"{config.recipe_name}  {augmentation}"),
        ("Base", _format_schedule(config.recipe.base)),
        *_list_training_rows(plan),
        ("Time", f"about {duration}, if nothing is cached"),
    ]
    console.print(build_key_value_table(rows), "")
    warn_if_long(console, plan, estimate)


def print_extension_plan(console: Console, plan: ExtensionPlan) -> None:
    assert plan.task_class_names
    config, statistics, new_names = plan.config, plan.statistics, plan.task_class_names[-1]
    rows = [
        ("Parent", f"{plan.parent.name}, with {statistics.classes - len(new_names)} classes"),
        ("Method", f"{config.method_name}  {_format_spec(config.method.spec)}"),
        ("Classes", f"{len(new_names)} new: {format_truncated_list(new_names, 8)}"),
        ("Images", f"{statistics.train:,} to train on, {statistics.test:,} to score"),
        ("", " ".join(plan.data_notes)),
        *_list_training_rows(plan),
    ]
    console.print(build_key_value_table(rows), "")


def _list_training_rows(plan: RunPlan) -> list[tuple[str, str]]:
    config = plan.config
    return [
        ("Later", "the backbone stays frozen" if plan.has_frozen_backbone else _format_schedule(config.recipe.later)),
        *([("Memory", _format_spec(config.memory))] if config.memory.enabled else []),
        ("Device", f"{plan.runtime.device_name}, {config.hardware.precision}; seed {config.seed}"),
    ]


def warn_if_long(console: Console, plan: RunPlan, estimate: WorkEstimate) -> None:
    if estimate.seconds > _LONG_RUN_SECONDS:
        remedy = "fewer epochs" if plan.config.recipe_name == "slim" else "--recipe slim, which is sized for a CPU"
        text = (
            f"This run will take about {format_duration(estimate.seconds)} on this device. To shorten it, use {remedy}."
        )
        console.print(f"{text}\n", style="bold yellow", soft_wrap=True)


def _format_spec(spec: ComponentSpec, exclude_defaults: bool = False) -> str:
    values = spec.model_dump(mode="json", exclude_none=True, exclude_defaults=exclude_defaults)
    return " ".join(
        f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}" for name, value in values.items()
    )


def _format_schedule(schedule: Schedule) -> str:
    length = f"{schedule.epochs} epochs" + (f" or {schedule.min_steps} steps if more" if schedule.min_steps else "")
    return f"{length}, {schedule.optimizer} at {schedule.lr:g} with {schedule.decay} decay, batch {schedule.batch_size}"
