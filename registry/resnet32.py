"""The CIFAR ResNet-32 (He et al., 2016), on which iCaRL, LUCIR, PODNet and BiC were published."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilx import catalog
from cilx.nn.backbone import Backbone, BackboneOutput
from cilx.specs import ComponentSpec, DataInfo

_BLOCKS_PER_STAGE = 5


class PaddingShortcut(nn.Module):
    """Keeps every second row and column, and doubles the channels with zeros."""

    def forward(self, maps: Tensor) -> Tensor:
        return F.pad(maps[:, :, ::2, ::2], (0, 0, 0, 0, 0, maps.shape[1]))


class ResidualBlock(nn.Module):
    """Returns the sum before the last ReLU, so that a stage's map can be read there."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        stride = out_channels // in_channels
        self.conv1 = nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(out_channels)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(out_channels)
        self.downsample = PaddingShortcut() if stride > 1 else nn.Identity()

    def forward(self, maps: Tensor) -> Tensor:
        maps = F.relu(maps)
        return self.bn2(self.conv2(F.relu(self.bn1(self.conv1(maps))))) + self.downsample(maps)


@catalog.backbone("resnet32")
class ResNet32(Backbone):
    """The CIFAR ResNet-32: three stages of widths 16, 32 and 64, and shortcuts without parameters."""

    feature_dim = 64
    has_maps = True

    def __init__(self, spec: ComponentSpec, info: DataInfo) -> None:
        super().__init__(spec, info)
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16))
        self.stages = nn.ModuleList(
            nn.Sequential(
                ResidualBlock(in_channels, channels),
                *(ResidualBlock(channels, channels) for _ in range(_BLOCKS_PER_STAGE - 1)),
            )
            for in_channels, channels in ((16, 16), (16, 32), (32, 64))
        )
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")

    def extract(self, images: Tensor) -> BackboneOutput:
        maps = [self.stem(images)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        last = F.relu(maps[-1]) if self.last_relu else maps[-1]
        return BackboneOutput(last.mean((2, 3), dtype=torch.float32), tuple(maps[1:]))
