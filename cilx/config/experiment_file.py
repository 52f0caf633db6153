"""Reading an experiment file into run configs. Errors name the key and its line."""

import math
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from copy import copy
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError

from cilx import catalog
from cilx.cache.keys import compute_digest
from cilx.config.experiment import Experiment, MethodEntry, ProtocolEntry
from cilx.config.overrides import expand_flags
from cilx.config.resolve import build_run_config
from cilx.config.run_config import HardwareConfig, RunConfig, TrackingConfig
from cilx.config.selection import Candidate, SelectionKey, Winner, expand_grid, make_selection_key
from cilx.config.yaml_document import YamlDocument
from cilx.errors import UserError, make_unknown_name_error
from cilx.results.tags import VALIDATION_SUFFIX, SweepTag, format_sweep_key
from cilx.specs import ComponentSpec, Settings, flatten_settings

_MAX_RUN_COUNT = 10_000


@dataclass(frozen=True)
class SweepEntry:
    """One combination of a method, a protocol and grid values. It is run once per seed."""

    config: RunConfig
    label: str
    locate_errors: Callable[[], AbstractContextManager[None]]
    """Returns a context that prefixes a `UserError` with the file, the line and the label."""
    tags: dict[str, str]
    """For its runs, once they have finished."""
    candidate: Candidate | None = None
    """Set if its runs score a candidate on validation images."""
    winner: Winner | None = None
    """Set if its runs test selected settings."""


class ExperimentFile:
    def __init__(
        self,
        path: Path,
        data_path: Path | None = None,
        datasets: Collection[str] = (),
        hardware: HardwareConfig | None = None,
        reuse_runs: bool = False,
    ) -> None:
        """`data_path` overrides the file's `data`. `datasets`, if not empty, selects the runs on those data sets."""
        self.path = path
        self.hardware = hardware or HardwareConfig()
        self._directory = path.absolute().parent
        self._document = YamlDocument(path)
        self._reuse_runs = reuse_runs
        try:
            self._experiment = Experiment.model_validate(self._document.content)
        except ValidationError as error:
            raise UserError("\n".join(self._format_problem(dict(problem)) for problem in error.errors())) from error
        file = self._experiment
        self._digest = compute_digest(self._document.content)
        file_data_path = file.data and self._directory / file.data.expanduser()
        self._data_path = data_path.expanduser().absolute() if data_path else file_data_path
        protocols = [(protocol.dataset or str(file.dataset), protocol) for protocol in file.protocols]
        if absent := sorted(set(datasets) - dict(protocols).keys()):
            raise make_unknown_name_error(f"data set of {path}:", absent[0], dict(protocols))
        self._protocols = [(name, protocol) for name, protocol in protocols if not datasets or name in datasets]
        self.seeds = list(dict.fromkeys(file.seeds))
        self._candidates = [self._merge_candidates(index) for index in range(len(file.methods))]
        self._winners: dict[SelectionKey, Winner] | None = None
        self._start_time = time.time()
        axes: list[list[Any]] = [self.seeds, self._protocols, *file.grid.values()]
        entry_count = sum(math.prod(map(len, values.values())) + bool(values) for values in self._candidates)
        if math.prod(map(len, axes)) * entry_count > _MAX_RUN_COUNT:
            raise UserError(f"{path} has more than {_MAX_RUN_COUNT:,} runs. Split it into several files.")

    def load_plugins(self) -> None:
        catalog.load_files(self._directory / file.expanduser() for file in self._experiment.plugins)

    def with_winners(self, winners: dict[SelectionKey, Winner]) -> Self:
        """A copy whose entries are those that test `winners`."""
        file = copy(self)
        file._winners = winners
        return file

    def list_entries(self) -> list[SweepEntry]:
        """The methods that select nothing, and the others' candidates. After `with_winners`, only the winners."""
        self.load_plugins()
        file, entries = self._experiment, []
        for (dataset, protocol), method_index, grid in product(
            self._protocols, range(len(file.methods)), expand_grid(file.grid)
        ):
            build = partial(self._build_entry, dataset, protocol, method_index, grid)
            key, candidates = make_selection_key(method_index, dataset, grid), self._candidates[method_index]
            if self._winners is not None:
                entries += [build(winner=self._winners[key])] if key in self._winners else []
            elif candidates:
                entries += [build(Candidate(key, settings)) for settings in expand_grid(candidates)]
            else:
                entries.append(build())
        return entries

    def _merge_candidates(self, method_index: int) -> dict[str, list[Any]]:
        file, method = self._experiment, self._experiment.methods[method_index]
        candidates = file.select | method.select
        own_paths = flatten_settings(method.set).keys() | file.grid.keys()
        location = self._document.format_location(("methods", method_index, "select") if method.select else ("select",))
        if conflicts := sorted(candidates.keys() & own_paths):
            raise UserError(f"{location}: {conflicts[0]} is also under `grid` or the method's `set`. Remove one.")
        if candidates and (file.validation or "dataset.holdout" in own_paths | flatten_settings(file.set).keys()):
            raise UserError(f"{location}: `select` ends on the test split. Remove `validate` and dataset.holdout.")
        return candidates

    def _build_entry(
        self,
        dataset: str,
        protocol: ProtocolEntry,
        method_index: int,
        grid: Settings,
        candidate: Candidate | None = None,
        winner: Winner | None = None,
    ) -> SweepEntry:
        file, method = self._experiment, self._experiment.methods[method_index]
        varied = grid | (candidate.settings if candidate else winner.settings if winner else {})
        flags = expand_flags(**file.model_dump(include={"backbone", "base_epochs", "epochs", "exemplars"}))
        shared, own = flags | flatten_settings(file.set), flatten_settings(method.set) | varied
        if getattr(catalog.method.list_components().get(method.name), "exemplars", None) == "never":
            shared = {path: value for path, value in shared.items() if not path.startswith("memory.")}
        overrides = shared | expand_flags(base=protocol.base, steps=protocol.steps) | own
        name, named_settings = (
            (method.label, varied) if method.label else ("+".join([method.name, *method.addons]), own)
        )
        label = " ".join([name, *(f"{path}={value}" for path, value in named_settings.items())])
        label += " (validation)" * bool(candidate)
        value_lists = file.grid | self._candidates[method_index]
        tracking = TrackingConfig(
            experiment=file.name or self.path.stem,
            reference=file.reference and not candidate,
            keep_checkpoints="last" if candidate else file.keep_checkpoints,
            reuse_runs=self._reuse_runs,
            grid_values={path: str(value) for path, value in varied.items() if len(value_lists[path]) > 1},
        )
        locate_errors = partial(self._locate_errors, label, method_index, overrides)
        with locate_errors():
            config = build_run_config(
                method.name,
                self._resolve_dataset(dataset),
                addons=method.addons,
                recipe=method.recipe or file.recipe,
                overrides=overrides,
                seed=self.seeds[0],
                validate=file.validation or bool(candidate),
                data_path=self._data_path,
                hardware=self.hardware,
                tracking=tracking,
            )
        tag = SweepTag(
            label=method.label or "",
            method_index=method_index,
            dataset_index=[entry.dataset or str(file.dataset) for entry in file.protocols].index(dataset),
            paths=list(own),
            file_digest=self._digest,
            entry_digest=compute_digest([method_index, dataset, protocol.model_dump(), grid, candidate]),
            time=self._start_time,
            selection=winner and winner.selection,
        )
        tags = {format_sweep_key(self.path.stem + VALIDATION_SUFFIX * bool(candidate)): tag.model_dump_json()}
        return SweepEntry(config, label, locate_errors, tags, candidate, winner)

    @contextmanager
    def _locate_errors(self, label: str, method_index: int, overrides: Settings) -> Iterator[None]:
        """The line is that of the setting that the error quotes, or else that of the method."""
        try:
            yield
        except UserError as error:
            quoted = [
                keys
                for keys in self._document.lines
                if keys[1:] and keys[-1] in overrides and str(keys[-1]) in str(error)
            ]
            location = self._document.format_location(quoted[0] if len(quoted) == 1 else ("methods", method_index))
            raise UserError(f"{location} ({label}): {error}") from error

    def _resolve_dataset(self, name: str) -> str:
        path = self._directory / Path(name).expanduser()
        return str(path) if name not in catalog.dataset.list_components() and path.exists() else name

    def _format_problem(self, problem: dict[str, Any]) -> str:
        key_path = problem["loc"]
        if not key_path and problem["type"] == "model_type":
            return f"{self.path} holds no settings. It needs at least the keys `dataset` and `methods`."
        if problem["type"] != "extra_forbidden":
            key = ".".join(step for step in key_path if isinstance(step, str)) or "the file"
            return f"{self._document.format_location(key_path)}: {key}: {problem['msg'].removeprefix('Value error, ')}."
        models: dict[str, type[ComponentSpec]] = {"methods": MethodEntry, "protocols": ProtocolEntry}
        fields = models.get(key_path[0], Experiment).model_fields
        error = make_unknown_name_error("key", key_path[-1], [field.alias or name for name, field in fields.items()])
        return f"{self._document.format_location(key_path)}: {error}"
