"""`quant_method` "fp8", as DeepSeek, Qwen and Mistral write it."""

import torch

from nybl import FP8, MXFP4
from nybl.checkpoints._stored import (
    E8M0,
    FLOATS,
    Settings,
    Stored,
    block_setting,
    expect_setting,
    fp8_from,
    whole,
)

# Each multiplies, the first despite its name. The second is DeepSeek-V4's.
_SCALES = ("weight_scale_inv", "scale", "weight_scale")
_NIBBLES = (torch.int8, getattr(torch, "float4_e2m1fn_x2", torch.int8))


def check(settings: Settings) -> None:
    expect_setting(settings, "fmt", ["e4m3", "float8_e4m3fn"], "e4m3")
    block_setting(settings, "weight_block_size")


def read(stored: Stored, settings: Settings) -> FP8 | MXFP4:
    values = stored.take("weight", torch.float8_e4m3fn, *_NIBBLES, rank=2)
    name = next((name for name in _SCALES if name in stored), _SCALES[0])
    if values.dtype in _NIBBLES:  # DeepSeek-V4's routed experts.
        return MXFP4(values, stored.take(name, *E8M0))
    block = block_setting(settings, "weight_block_size", (128, 128))
    blocks = [] if block is None else [block]
    if settings.get("weight_block_size") is None:  # Left out, readers differ on what it means.
        blocks.append(whole(values))
    return fp8_from(values, name, stored.take(name, *FLOATS, *E8M0), blocks)
