"""Class-incremental learning experiments: fast, resumable and tracked in MLflow.

This module is the plug-in API. Each name is imported on first use, so that `cilx --help` loads no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cilx import catalog
    from cilx.data.dataset import Dataset
    from cilx.data.images import Images
    from cilx.data.protocol import Protocol
    from cilx.data.readers.directories import RawData
    from cilx.data.tasks import Task
    from cilx.engine.frozen import FrozenMethod
    from cilx.engine.method import Addon, Method
    from cilx.engine.optimizer import ParameterGroup
    from cilx.engine.recipe import Recipe
    from cilx.engine.stages import Compute, Features, Fit, Scratch, Stage
    from cilx.engine.task_layout import TaskLayout
    from cilx.errors import UserError
    from cilx.nn.backbone import Backbone, BackboneOutput
    from cilx.nn.heads import CosineHead, Head, LinearHead
    from cilx.nn.losses import cosine_distillation, local_cross_entropy, softmax_distillation
    from cilx.nn.network import Batch, Terms
    from cilx.nn.objectives import BaseTerm, CosineObjective, Objective
    from cilx.nn.prototypes import Prototypes
    from cilx.nn.transformer import Insertions
    from cilx.specs import ComponentSpec, DataInfo, Schedule, Settings

_EXPORTS = {
    "data.dataset": ["Dataset"],
    "data.images": ["Images"],
    "data.protocol": ["Protocol"],
    "data.readers.directories": ["RawData"],
    "data.tasks": ["Task"],
    "engine.frozen": ["FrozenMethod"],
    "engine.method": ["Addon", "Method"],
    "engine.optimizer": ["ParameterGroup"],
    "engine.recipe": ["Recipe"],
    "engine.stages": ["Compute", "Features", "Fit", "Scratch", "Stage"],
    "engine.task_layout": ["TaskLayout"],
    "errors": ["UserError"],
    "nn.backbone": ["Backbone", "BackboneOutput"],
    "nn.heads": ["CosineHead", "Head", "LinearHead"],
    "nn.losses": ["cosine_distillation", "local_cross_entropy", "softmax_distillation"],
    "nn.network": ["Batch", "Terms"],
    "nn.objectives": ["BaseTerm", "CosineObjective", "Objective"],
    "nn.prototypes": ["Prototypes"],
    "nn.transformer": ["Insertions"],
    "specs": ["ComponentSpec", "DataInfo", "Schedule", "Settings"],
}
DEFINING_MODULES = {name: f"cilx.{module}" for module, names in _EXPORTS.items() for name in names}
__all__ = [
    "Addon",
    "Backbone",
    "BackboneOutput",
    "BaseTerm",
    "Batch",
    "ComponentSpec",
    "Compute",
    "CosineHead",
    "CosineObjective",
    "DataInfo",
    "Dataset",
    "Features",
    "Fit",
    "FrozenMethod",
    "Head",
    "Images",
    "Insertions",
    "LinearHead",
    "Method",
    "Objective",
    "ParameterGroup",
    "Protocol",
    "Prototypes",
    "RawData",
    "Recipe",
    "Schedule",
    "Scratch",
    "Settings",
    "Stage",
    "Task",
    "TaskLayout",
    "Terms",
    "UserError",
    "catalog",
    "cosine_distillation",
    "local_cross_entropy",
    "softmax_distillation",
]


def __getattr__(name: str) -> Any:
    if name == "catalog":
        return import_module("cilx.catalog")
    if name not in DEFINING_MODULES:
        raise AttributeError(f"module 'cilx' has no attribute '{name}'")
    return getattr(import_module(DEFINING_MODULES[name]), name)
