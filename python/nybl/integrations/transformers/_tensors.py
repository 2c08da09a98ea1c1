"""A quantised matrix as named tensors, and its scheme in the words of a config.json."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from nybl._C import Error
from nybl._operands import MXFP4, Quantized
from nybl._scaled import FP8, INT4, NVFP4
from nybl.checkpoints import from_tensors
from nybl.checkpoints._compressed_tensors import multiplier_for
from nybl.integrations.transformers._schemes import WHOLE_ROW, Scheme

Style = Literal["compressed-tensors", "gpt-oss", "block-fp8", "deepseek-v4"]

SUFFIXES = ("", "_packed", "_scale", "_global_scale", "_zero_point", "_shape", "_blocks", "_scales")
"""What compressed-tensors and gpt-oss append to a matrix's name."""

_FORMATS = {
    "mxfp4": "mxfp4-pack-quantized",
    "fp8": "float-quantized",
    "nvfp4": "nvfp4-pack-quantized",
    "int4": "pack-quantized",
}


def config_group(scheme: Scheme, targets: list[str]) -> dict[str, Any]:
    """One of compressed-tensors' `config_groups`."""
    weights: dict[str, Any] = {
        "num_bits": 8 if scheme.format == "fp8" else 4,
        "type": "int" if scheme.format == "int4" else "float",
        "symmetric": not scheme.has_zeros,
    }
    if scheme.format == "mxfp4":
        weights |= {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
    elif scheme.format == "nvfp4":
        weights |= {"strategy": "tensor_group", "group_size": 16}
        weights["scale_dtype"] = "torch.float8_e4m3fn"
    elif scheme.block == WHOLE_ROW:
        weights["strategy"] = "channel"
    elif scheme.format == "fp8":
        weights |= {"strategy": "block", "block_structure": list(scheme.block)}
    else:
        weights |= {"strategy": "group", "group_size": scheme.block[1]}
    return {"targets": targets, "format": _FORMATS[scheme.format], "weights": weights}


def _words(nibble_pairs: Tensor) -> Tensor:
    if missing := -nibble_pairs.shape[-1] % 4:
        nibble_pairs = F.pad(nibble_pairs, (0, missing))
    return nibble_pairs.flatten().view(torch.int32).view(*nibble_pairs.shape[:-1], -1)


def _zero_points(zeros: Tensor) -> Tensor:
    """Eight rows' to a word."""
    if (zeros > 15).any():
        raise Error("it has a zero point above 15, which compressed-tensors cannot store")
    nibbles = F.pad(zeros.mT, (0, zeros.shape[-2] % 2))
    return _words(nibbles[..., ::2] | nibbles[..., 1::2] << 4).mT


def _divisor_for(multiplier: Tensor) -> Tensor:
    """One that reads as `multiplier` again, if there is one, and otherwise the nearest."""
    steps = torch.tensor([0, 1, -1, 2, -2, 3, -3, 4, -4], dtype=torch.int32).to(multiplier.device)
    options = (multiplier.reciprocal().view(torch.int32) + steps).view(torch.float32)
    fits = multiplier_for(options) == multiplier
    return options.gather(-1, fits.byte().argmax(-1, keepdim=True))


def _by_suffix(q: Quantized) -> dict[str, Tensor]:
    if isinstance(q, FP8):
        is_power = q.scales.dtype == torch.uint8
        scales = q.scales.view(torch.float8_e8m0fnu).float() if is_power else q.scales
        return {"": q.values, "_scale": scales}
    if isinstance(q, NVFP4):
        divisor = _divisor_for(q.global_scale[..., None])
        return {"_packed": q.codes, "_scale": q.scales, "_global_scale": divisor}
    if isinstance(q, INT4):
        shape = torch.tensor(q.shape[-2:]).expand(*q.shape[:-2], 2)
        zeros = {} if q.zeros is None else {"_zero_point": _zero_points(q.zeros)}
        return {"_packed": _words(q.codes), "_scale": q.scales, "_shape": shape, **zeros}
    assert isinstance(q, MXFP4)
    return {"_packed": q.codes, "_scale": q.scales}


def as_tensors(name: str, q: Quantized, style: Style) -> dict[str, Tensor]:
    """A format that `style` lacks is in compressed-tensors'."""
    if style == "gpt-oss" and isinstance(q, MXFP4):
        tensors = {f"{name}_blocks": q.codes.unflatten(-1, (-1, 16)), f"{name}_scales": q.scales}
    elif style in ("block-fp8", "deepseek-v4") and isinstance(q, FP8 | MXFP4):
        values = q.values if isinstance(q, FP8) else q.codes.view(torch.int8)
        scales = q.scales.view(torch.float8_e8m0fnu) if q.scales.dtype == torch.uint8 else q.scales
        short = style == "deepseek-v4" and name.endswith(".weight")
        scales_name = name.removesuffix("weight") + "scale" if short else f"{name}_scale_inv"
        tensors = {name: values, scales_name: scales}
    else:
        tensors = {name + suffix: tensor for suffix, tensor in _by_suffix(q).items()}
    return {key: tensor.contiguous() for key, tensor in tensors.items()}


def as_matrix(
    name: str, tensors: Mapping[str, Tensor], config: Mapping[str, Any]
) -> Tensor | Quantized:
    """`from_tensors`, for gpt-oss's names too."""
    if "weight_blocks" in tensors and "weight_scales" not in tensors:
        raise Error(f"{name}_scales: there is no such tensor")
    try:
        if "weight_blocks" in tensors:
            return MXFP4(tensors["weight_blocks"].flatten(-2), tensors["weight_scales"])
        return from_tensors(tensors, config)
    except Error as error:
        raise Error(f"{name}: {error}") from None


def take_matrix(name: str, tensors: dict[str, Tensor], scheme: Scheme) -> Tensor | Quantized | None:
    """Removes it from a state dict. Tensors alone do not give FP8's blocks, so `scheme` does."""
    own = {f"weight{end}": tensors.pop(name + end) for end in SUFFIXES if name + end in tensors}
    if not own:
        return None
    config = {
        "quant_method": "compressed-tensors",
        "config_groups": {"group_0": config_group(scheme, ["Linear"])},
    }
    q = as_matrix(name, own, config)
    if isinstance(q, FP8) and scheme.format == "fp8" and scheme.scale_dtype == torch.uint8:
        powers = q.scales.to(torch.float8_e8m0fnu)
        return FP8(q.values, powers, q.block) if powers.float().equal(q.scales) else q
    return q
