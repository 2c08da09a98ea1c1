"""`quant_method` "awq": words of eight codes or zeros along N, the even ones first.

AWQ's smoothing scales are already part of the layer before, so there is nothing to undo.
"""

import torch
from torch import Tensor

from nybl import INT4
from nybl.checkpoints._stored import HALVES, Settings, Stored, expect_setting, expect_shape, refuse
from nybl.checkpoints._words import check_width_and_group, expect_group, nibbles_of


def check(settings: Settings) -> None:
    check_width_and_group(settings)
    for key in ("version", "format", "checkpoint_format"):
        expect_setting(settings, key, ["gemm", None], None)
    expect_setting(settings, "zero_point", [True], True)
    if settings.get("backend") == "llm-awq":  # Other back ends only name a kernel.
        raise refuse("quantization_config: backend", "AutoAWQ's layout", "that of llm-awq")


def _in_order(words: Tensor) -> Tensor:
    return torch.unflatten(nibbles_of(words), -1, (words.shape[-1], 2, 4)).mT.flatten(-3)


def codes_of(qweight: Tensor) -> Tensor:
    """[..., K, N/8] as [..., N, K/2]."""
    codes = _in_order(qweight)
    return (codes[..., 0::2, :] | codes[..., 1::2, :] << 4).mT.contiguous()


def zeros_of(qzeros: Tensor) -> Tensor:
    """[..., groups, N/8] as [..., N, groups]."""
    return _in_order(qzeros).mT.contiguous()


def read(stored: Stored, settings: Settings) -> INT4:
    qweight, qzeros = (stored.take(name, torch.int32, rank=2) for name in ("qweight", "qzeros"))
    *leading, k, words = qweight.shape
    expect_shape("qweight", qweight, [*leading, k + k % 2, words])
    scales = stored.take("scales", *HALVES, rank=2)
    return expect_group(INT4(codes_of(qweight), scales.mT, zeros_of(qzeros)), settings)
