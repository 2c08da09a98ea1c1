"""The tensors in which checkpoints store an expert's matrix, in each format that nybl takes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import nybl
from nybl.checkpoints import _awq, _compressed_tensors, _gptq
from nybl.integrations._serving.choice import Declined, decline_if

WHOLE = 0
"""The side of a block that spans the matrix."""


@dataclass(frozen=True)
class Part:
    """A tensor with one element for each block of a matrix."""

    name: str
    """In the checkpoint, and after `w13_` or `w2_` in the engines."""
    field: str
    """Of nybl's operand."""
    dtype: torch.dtype
    block: tuple[int, int]
    convert: Callable[[Tensor], Tensor] | None = None
    """From the checkpoint's tensor, if that is not [blocks down, blocks across] already."""
    divides: bool = False


@dataclass(frozen=True)
class Layout:
    operand: type | None
    """None for 16-bit weights."""
    parts: tuple[Part, ...]
    """The codes come first."""
    unused: tuple[str, ...] = ()
    """What else a checkpoint may hold, such as the scales of activations."""
    asks_for_fp8: bool = False


def unquantized(dtype: torch.dtype) -> Layout:
    return Layout(None, (Part("weight", "", dtype, (1, 1)),))


def mxfp4(codes: str = "weight", asks_for_fp8: bool = False) -> Layout:
    parts = Part(codes, "codes", torch.uint8, (1, 2)), _scales("weight_scale", torch.uint8, 32)
    return Layout(nybl.MXFP4, parts, asks_for_fp8=asks_for_fp8)


def deepseek_mxfp4() -> Layout:
    """The types matter, since loaders convert by value."""
    scales = _scales("weight_scale_inv", torch.float8_e8m0fnu, 32)
    return Layout(nybl.MXFP4, (Part("weight", "codes", torch.int8, (1, 2)), scales))


def fp8(config: Any, layer: Any) -> Layout:
    """From an engine's `Fp8Config`, which also stands in for a layer of a mixed ModelOpt model."""
    algorithm_of = getattr(layer.quant_config, "_resolve_quant_algo", lambda name: None)
    asks_for_fp8 = algorithm_of(layer.layer_name) != "FP8_PB_WO"
    if config.weight_block_size:
        return _fp8(config.weight_block_size, asks_for_fp8, scales="weight_scale_inv")
    return _fp8((WHOLE, WHOLE), asks_for_fp8)


def modelopt_fp8(algorithm: str) -> Layout:
    match algorithm:
        case "FP8":
            return _fp8((WHOLE, WHOLE), True)
        case "FP8_PER_CHANNEL_PER_TOKEN":
            return _fp8((1, WHOLE), True, convert=lambda scales: scales.reshape(-1, 1))
        case "FP8_PB_WO":  # Its scales are [down, 1, across, 1].
            return _fp8((128, 128), False, convert=lambda scales: scales.flatten(1))
    raise Declined(f"ModelOpt's {algorithm}")


def modelopt_nvfp4(config: Any) -> Layout:
    decline_if(
        {
            f"NVFP4 in groups of {config.group_size}": config.group_size != 16,
            "ModelOpt's NVFP4_AWQ": getattr(config, "is_awq", False),
        }
    )
    return _nvfp4("weight", "weight_scale_2", "input_scale", divides=False)


def compressed_nvfp4() -> Layout:
    return _nvfp4("weight_packed", "weight_global_scale", "input_global_scale", divides=True)


def compressed_fp8(weights: Any) -> Layout:
    """From compressed-tensors' `QuantizationArgs`, beside FP8 activations."""
    match weights.strategy:
        case "tensor":
            return _fp8((WHOLE, WHOLE), True)
        case "channel":
            return _fp8((1, WHOLE), True)
        case "block":
            return _fp8(weights.block_structure, True)
    raise Declined(f"FP8 scales per {weights.strategy}")


def compressed_int4(weights: Any, dtype: torch.dtype) -> Layout:
    decline_if({f"{weights.type} weights of {weights.num_bits} bits": weights.type != "int"})
    group = _int4_group(weights.num_bits, weights.group_size, weights.actorder == "group")
    codes = Part("weight_packed", "codes", torch.int32, (1, 8))
    parts = [codes, _scales("weight_scale", dtype, group)]
    if not weights.symmetric:
        parts.append(_zeros("weight_zero_point", group, _compressed_zeros))
    return Layout(nybl.INT4, tuple(parts), unused=("weight_shape", "weight_g_idx"))


def gptq(config: Any, dtype: torch.dtype) -> Layout:
    """From an engine's configuration for Marlin, or its `MoeWNA16Config`."""
    is_reordered = getattr(config, "desc_act", config.full_config.get("desc_act"))
    group = _int4_group(config.weight_bits, config.group_size, is_reordered)
    settings = _checked(_gptq.check, config, desc_act=False, dynamic=None)
    codes = Part("qweight", "codes", torch.int32, (1, 8), torch.t)
    parts = codes, _scales("scales", dtype, group, torch.t)
    if config.is_sym if hasattr(config, "is_sym") else not config.has_zp:
        return Layout(nybl.INT4, parts, unused=("qzeros", "g_idx"))
    zeros = _zeros("qzeros", group, lambda words: _gptq.zeros_of(words, settings))
    return Layout(nybl.INT4, (*parts, zeros), unused=("g_idx",))


def awq(config: Any, dtype: torch.dtype) -> Layout:
    group = _int4_group(config.weight_bits, config.group_size, is_reordered=False)
    has_zeros = config.zero_point if hasattr(config, "zero_point") else config.has_zp
    _checked(_awq.check, config, zero_point=has_zeros)
    codes = Part("qweight", "codes", torch.uint8, (1, 2), _awq.codes_of)
    scales, zeros = _scales("scales", dtype, group, torch.t), _zeros("qzeros", group, _awq.zeros_of)
    return Layout(nybl.INT4, (codes, scales, zeros))


def gptq_or_awq(config: Any, dtype: torch.dtype) -> Layout:
    """From a `MoeWNA16Config`, which the engines use for shapes that Marlin does not take."""
    return (gptq if config.linear_quant_method == "gptq" else awq)(config, dtype)


def _checked(check: Callable[[Any], None], config: Any, **own: Any) -> dict[str, Any]:
    """The checkpoint's settings, with those that the engine has found for this layer."""
    settings = {**config.full_config, "bits": 4, "group_size": config.group_size, **own}
    try:
        check(settings)
    except nybl.Error as error:
        raise Declined(f"another variant of INT4 ({error})") from error
    return settings


def _compressed_zeros(words: Tensor) -> Tensor:
    return _compressed_tensors.zeros_of(words, rows=8 * words.shape[-2])


def _scales(name: str, dtype: torch.dtype, group: int, convert: Any = None) -> Part:
    return Part(name, "scales", dtype, (1, group), convert)


def _zeros(name: str, group: int, convert: Callable[[Tensor], Tensor]) -> Part:
    return Part(name, "zeros", torch.uint8, (1, group), convert)


def _fp8(
    block: Sequence[int], asks_for_fp8: bool, scales: str = "weight_scale", convert: Any = None
) -> Layout:
    rows, columns = block
    if (rows, columns) != (1, WHOLE) and (rows % 32 or columns % 32):
        raise Declined(f"FP8 blocks of {rows} x {columns}")
    values = Part("weight", "values", torch.float8_e4m3fn, (1, 1))
    parts = values, Part(scales, "scales", torch.float32, (rows, columns), convert)
    return Layout(nybl.FP8, parts, ("input_scale",), asks_for_fp8)


def _nvfp4(codes: str, global_scale: str, input_scale: str, divides: bool) -> Layout:
    parts = (
        Part(codes, "codes", torch.uint8, (1, 2)),
        _scales("weight_scale", torch.float8_e4m3fn, 16),
        Part(global_scale, "global_scale", torch.float32, (WHOLE, WHOLE), divides=divides),
    )
    return Layout(nybl.NVFP4, parts, unused=(input_scale,))


def _int4_group(bits: int, group: int | None, is_reordered: bool | None) -> int:
    group = WHOLE if group in (None, -1) else group
    decline_if(
        {
            f"integer weights of {bits} bits": bits != 4,
            "reordered groups": is_reordered and group != WHOLE,
            f"INT4 in groups of {group}": group % 32,
        }
    )
    return group
