"""Building a config's networks and task stream on its device."""

import torch

from cilx.config.run_config import ModelConfig, RunConfig
from cilx.data.packing import PackedDataset
from cilx.data.tasks import TaskStream
from cilx.engine.method import Method
from cilx.engine.runtime import Runtime, seed_generators
from cilx.nn.backbone import Backbone


def build_backbone(config: ModelConfig) -> Backbone:
    runtime = Runtime.select(config.hardware)
    backbone = config.backbone.component(config.backbone.spec, config.data_info)
    backbone.autocast = runtime.autocast
    return backbone.to(runtime.device, memory_format=torch.channels_last)


def build_method(config: ModelConfig) -> Method:
    """The method and its add-ons before the first task."""
    seed_generators(config.seed, "build")
    model = config.method.component(config.method.spec, build_backbone(config), config.recipe, config.memory)
    model.addons.update({addon.name: addon.component(addon.spec) for addon in config.addons})
    return model.to(Runtime.select(config.hardware).device)


def build_task_stream(config: RunConfig, packed: PackedDataset) -> TaskStream:
    protocol, device = config.build_protocol(), Runtime.select(config.hardware).device
    stream = TaskStream(packed, protocol.split(packed.class_names), device, config.data_info.image_size)
    stream.limit_train_images(
        protocol.limit_train_counts(stream.train.labels.bincount().tolist()), protocol.sample_seed
    )
    return stream
