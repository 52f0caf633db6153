"""Bottleneck adapters beside the MLP of each transformer block."""

from torch import Tensor, nn

from cilx.nn.backbone import Backbone
from cilx.nn.transformer import Insertions

_SCALE = 0.1
_DROPOUT = 0.1


class Adapter(nn.Module):
    """0.1 U dropout(relu(D h)). U starts at zero, so a new adapter changes nothing."""

    def __init__(self, feature_dim: int, width: int) -> None:
        super().__init__()
        self.down = nn.Linear(feature_dim, width)
        self.dropout = nn.Dropout(_DROPOUT)
        self.up = nn.Linear(width, feature_dim)
        for parameter in (self.down.bias, self.up.weight, self.up.bias):
            nn.init.zeros_(parameter)

    def forward(self, tokens: Tensor) -> Tensor:
        return _SCALE * self.up(self.dropout(self.down(tokens).relu()))


class AdapterSet(nn.Module):
    """One adapter for each block of a backbone, which it does not own."""

    def __init__(self, backbone: Backbone, width: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Adapter(backbone.feature_dim, width) for _ in range(backbone.block_count))

    def forward(self, backbone: Backbone, images: Tensor) -> Tensor:
        """The adapted class token, [B, feature_dim]."""
        return backbone.compute_tokens(images, Insertions(adapters=list(self.blocks)))[:, 0]
