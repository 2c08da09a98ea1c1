"""Four-bit integers, eight to an int32 with the lowest bits first. These work on any device."""

import torch
from torch import Tensor

from nybl import INT4
from nybl.checkpoints._stored import Settings, expect_setting, refuse


def bytes_of(words: Tensor) -> Tensor:
    """[..., C] as codes [..., 4·C]. A view, where the words are contiguous."""
    return words.contiguous().unsqueeze(-1).view(torch.uint8).flatten(-2)


def nibbles_of(words: Tensor) -> Tensor:
    """[..., C] as uint8 [..., 8·C]."""
    pairs = bytes_of(words)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def check_width_and_group(settings: Settings) -> None:
    """For GPTQ and AWQ, where a group of −1 is a row."""
    expect_setting(settings, "bits", [4], None)
    group = settings.get("group_size")
    if not isinstance(group, int) or (group != -1 and (group <= 0 or group % 32 != 0)):
        raise refuse("quantization_config: group_size", "a multiple of 32, or -1", repr(group))


def expect_group(q: INT4, settings: Settings) -> INT4:
    k, stated = q.shape[-1], settings["group_size"]
    if q.group != (k if stated == -1 else min(stated, k)):
        got = f"{q.scales.shape[-1]} groups in K={k}"
        raise refuse("scales", f"the config's group_size of {stated}", got)
    return q
