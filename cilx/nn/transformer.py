"""A forward pass over timm's `VisionTransformer` that takes prompts, key and value prefixes, and adapters."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class Insertions:
    """What a method adds to one pass. The transformer's modules are not modified."""

    prompts: Tensor | None = None
    """[B, L, D] tokens that follow the class token, each with that token's position embedding."""
    prefixes: Mapping[int, Tensor] = field(default_factory=dict)
    """By block index, [B, 2, L, D]: rows that are prepended to the projected keys and to the projected values."""
    adapters: Sequence[Callable[[Tensor], Tensor]] = ()
    """One per block. It reads the tokens after attention, and its output is added to the MLP's."""


def is_plain_transformer(net: nn.Module) -> bool:
    """Whether `iterate_block_outputs` reproduces `net`: timm's own classes, with the class token as the feature."""
    from timm.layers import Attention
    from timm.models.vision_transformer import Block, VisionTransformer

    return (
        type(net) is VisionTransformer
        and net.global_pool == "token"
        and net.pos_embed is not None
        and isinstance(net.fc_norm, nn.Identity)
        and all(type(block) is Block and type(block.attn) is Attention for block in net.blocks)
        and not any(getattr(block.attn, "gate", None) for block in net.blocks)
    )


def iterate_block_outputs(
    net: Any, images: Tensor, insertions: Insertions, output_count: int | None = None
) -> Iterator[Tensor]:
    """Yield each block's [B, tokens, D] output for normalised `images`.

    The last block computes only its first `output_count` tokens, which saves five sixths of its cost.
    """
    tokens = net.patch_drop(net._pos_embed(net.patch_embed(images)))
    if (prompts := insertions.prompts) is not None:
        prompts = prompts if net.no_embed_class else prompts + net.pos_embed[:, :1]
        tokens = torch.cat([tokens[:, :1], prompts, tokens[:, 1:]], dim=1)
    tokens = net.norm_pre(tokens)
    for index, block in enumerate(net.blocks):
        query_count = output_count if index == len(net.blocks) - 1 else None
        attended = _attend(block.attn, block.norm1(tokens), insertions.prefixes.get(index), query_count)
        hidden = tokens[:, :query_count] + block.drop_path1(block.ls1(attended))
        tokens = hidden + block.drop_path2(block.ls2(block.mlp(block.norm2(hidden))))
        if insertions.adapters:
            tokens = tokens + insertions.adapters[index](hidden)
        yield tokens


def _attend(attention: Any, tokens: Tensor, prefix: Tensor | None, query_count: int | None) -> Tensor:
    heads = (attention.num_heads, attention.head_dim)
    queries, keys, values = attention.qkv(tokens).unflatten(2, (3, *heads)).permute(2, 0, 3, 1, 4).unbind(0)
    queries, keys = attention.q_norm(queries[:, :, :query_count]), attention.k_norm(keys)
    if prefix is not None:
        key_rows, value_rows = prefix.to(values.dtype).unflatten(3, heads).permute(1, 0, 3, 2, 4).unbind(0)
        keys, values = torch.cat([key_rows, keys], dim=2), torch.cat([value_rows, values], dim=2)
    dropout = attention.attn_drop.p if attention.training else 0.0
    attended = F.scaled_dot_product_attention(queries, keys, values, dropout_p=dropout)
    return attention.proj_drop(attention.proj(attention.norm(attended.transpose(1, 2).flatten(2))))
