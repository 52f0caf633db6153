"""The compiled backbone pass."""

from functools import cache

import torch

from cilx.nn.network import Forward, run_backbone


def get_compiled_forward() -> Forward:
    # Past the default of 8 variants, which one sweep exceeds, torch would fall back to eager mode and its rounding.
    torch.compiler.config.recompile_limit = 256
    return _compile_forward()


@cache
def _compile_forward() -> Forward:
    """One function for every backbone of the process, so that each mode and shape compiles once."""
    return torch.compile(run_backbone, dynamic=False)
