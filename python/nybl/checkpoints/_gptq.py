"""`quant_method` "gptq": words of eight codes along K, and of eight zeros along N."""

import torch
from torch import Tensor

from nybl import INT4
from nybl.checkpoints._stored import (
    HALVES,
    Settings,
    Stored,
    all_equal,
    expect_ordered_groups,
    expect_setting,
    expect_shape,
    refuse,
)
from nybl.checkpoints._words import bytes_of, check_width_and_group, expect_group, nibbles_of


def _is_first_version(settings: Settings) -> bool:
    versions = {
        expect_setting(settings, key, ["gptq", "gptq_v2"], None)
        for key in ("checkpoint_format", "format")
        if settings.get(key) is not None
    }
    if len(versions) > 1:
        raise refuse("quantization_config: format", "the checkpoint_format", settings["format"])
    return "gptq_v2" not in versions


def check(settings: Settings) -> None:
    check_width_and_group(settings)
    _is_first_version(settings)
    expect_setting(settings, "sym", [True, False], True)
    expect_setting(settings, "is_marlin_format", [False, None], None)
    for key in ("rotation", "adapter"):
        expect_setting(settings, key, [None], None)
    if not settings.get("static_groups") and settings["group_size"] != -1:
        expect_setting(settings, "desc_act", [False, None], None)
    for pattern, changes in (settings.get("dynamic") or {}).items():
        if not pattern.startswith("-:") and any(settings.get(k) != v for k, v in changes.items()):
            expected = "only layers that are left out"
            raise refuse("quantization_config: dynamic", expected, f"{changes} for {pattern}")


def codes_of(qweight: Tensor) -> Tensor:
    """[..., K/8, N] as [..., N, K/2]."""
    return bytes_of(qweight.mT)


def zeros_of(qzeros: Tensor, settings: Settings) -> Tensor:
    """[..., groups, N/8] as [..., N, groups]."""
    zeros = nibbles_of(qzeros).mT.contiguous()
    if not _is_first_version(settings):
        return zeros
    # It stores zero − 1. For a zero of 0, writers spoil the neighbours, each in its own way.
    if not all_equal(zeros < 15, True):
        raise refuse("qzeros", "at most 14", "15, which GPTQ's own readers take for 0 or for 16")
    return zeros + 1


def read(stored: Stored, settings: Settings) -> INT4:
    codes = codes_of(stored.take("qweight", torch.int32, rank=2))
    scales = stored.take("scales", *HALVES, rank=2)
    is_symmetric, zeros = settings.get("sym", True), None
    if "qzeros" in stored or not is_symmetric:
        qzeros = stored.take("qzeros", torch.int32, rank=2)
        expect_shape("qzeros", qzeros, [*scales.shape[:-1], scales.shape[-1] // 8])
        zeros = zeros_of(qzeros, settings)
        if is_symmetric and not all_equal(zeros, 8):
            raise refuse("qzeros", "8 throughout, given sym and the checkpoint_format", "others")
    q = expect_group(INT4(codes, scales.mT, None if is_symmetric else zeros), settings)
    if "g_idx" in stored:
        expect_ordered_groups("g_idx", stored.take("g_idx", rank=1), q.shape[-1], q.group)
    return q
