"""`quant_method` "compressed-tensors", as llm-compressor writes it.

A config may have several schemes. A matrix's tensors show which is theirs, or else are refused.
"""

import torch
from torch import Tensor

from nybl import FP8, INT4, MXFP4, NVFP4, Error
from nybl.checkpoints._stored import (
    FLOATS,
    HALVES,
    Settings,
    Stored,
    all_equal,
    block_setting,
    expect_ordered_groups,
    expect_setting,
    expect_shape,
    fp8_from,
    one_for_each,
    one_row,
    refuse,
    whole,
)
from nybl.checkpoints._words import bytes_of, nibbles_of


def _format_of(weights: Settings) -> str:
    """Raises for a scheme that nybl does not compute."""
    if expect_setting(weights, "type", ["int", "float"], "int") == "int":
        expect_setting(weights, "num_bits", [4], 8)
        expect_setting(weights, "actorder", [None, False, "weight", "static"], None)
        if expect_setting(weights, "strategy", ["group", "channel"], None) == "group":
            group = weights.get("group_size")
            if not isinstance(group, int) or group <= 0 or group % 32 != 0:
                raise refuse("quantization_config: group_size", "a multiple of 32", repr(group))
        return "int4"
    expect_setting(weights, "symmetric", [True], True)
    if expect_setting(weights, "num_bits", [4, 8], 8) == 4:
        return "nvfp4" if expect_setting(weights, "group_size", [16, 32], None) == 16 else "mxfp4"
    if expect_setting(weights, "strategy", ["tensor", "channel", "block"], None) == "block":
        block_setting(weights, "block_structure", (0, 0))
    return "fp8"


def _schemes(settings: Settings) -> tuple[dict[str, list[Settings]], list[Error]]:
    """The weights' schemes by format, and why any others are of no use."""
    groups = settings.get("config_groups")
    if not isinstance(groups, dict) or not all(isinstance(g, dict) for g in groups.values()):
        raise refuse("quantization_config: config_groups", "a scheme for each group", groups)
    usable: dict[str, list[Settings]] = {}
    faults = []
    for weights in filter(None, (group.get("weights") for group in groups.values())):
        try:
            format = _format_of(weights)
        except Error as fault:
            faults.append(fault)
        else:
            usable.setdefault(format, []).append(weights)
    return usable, faults


def check(settings: Settings) -> None:
    transforms = settings.get("transform_config") or {}
    if transforms.get("config_groups", transforms):
        raise refuse("quantization_config: transform_config", "none", "rotations")
    expect_setting(settings.get("sparsity_config") or {}, "format", ["dense"], "dense")
    usable, faults = _schemes(settings)
    if faults and not usable:
        raise faults[0]


def multiplier_for(divisor: Tensor) -> Tensor:
    """1 / `divisor`, or the float32 next to it if that decodes to the same BF16 in more cases.

    Their decoder rounds scale / divisor first, which decides the way that a tie then goes.
    """
    device, exact = divisor.device, divisor.float().unsqueeze(-1)
    # Powers of two round alike, so these stand for every code and every scale.
    codes = torch.tensor([1.0, 3.0], device=device).repeat_interleave(8)
    scales = torch.arange(8.0, 16.0, dtype=torch.float32, device=device).repeat(2)
    theirs = (codes.float() * (scales / exact)).bfloat16()
    nearest = exact.reciprocal()
    options = torch.cat(
        [nearest, nearest.nextafter(2 * nearest), nearest.nextafter(nearest / 2)], -1
    )
    ours = (codes.float() * scales * options.unsqueeze(-1)).bfloat16()
    best = (ours != theirs.unsqueeze(-2)).sum(-1).argmin(-1, keepdim=True)
    return options.gather(-1, best).squeeze(-1)


def zeros_of(zero_point: Tensor, rows: int) -> Tensor:
    """[..., ceil(N/8), groups] as [..., N, groups]. Early releases stored int8, not packed."""
    if zero_point.dtype == torch.int8:
        return (zero_point + 8).view(torch.uint8)
    return nibbles_of(zero_point.mT)[..., :rows].mT.contiguous()


def _read_fp8(stored: Stored, values: Tensor, schemes: list[Settings]) -> FP8:
    fixed = {"tensor": whole(values), "channel": one_row(values)}
    blocks = [
        fixed.get(s["strategy"].lower()) or block_setting(s, "block_structure") for s in schemes
    ]
    scales = stored.take("weight_scale", *FLOATS)
    return fp8_from(values, "weight_scale", scales, filter(None, blocks))


def _read_nvfp4(stored: Stored, codes: Tensor) -> NVFP4:
    scales = stored.take("weight_scale", torch.float8_e4m3fn)
    divisor = stored.take("weight_global_scale", *FLOATS)
    divisors = one_for_each("weight_global_scale", divisor, codes.shape[:-2])
    return NVFP4(codes, scales, multiplier_for(divisors))


def _stated_k(stored: Stored, words: Tensor) -> int:
    """Words of another width have the same type, so only this tells them apart."""
    stated, room = stored.take("weight_shape", rank=1), 8 * words.shape[-1]
    if stated.is_meta:
        return room
    n, k = map(int, stated.flatten()[-2:].tolist()) if stated.shape[-1] >= 2 else (-1, -1)
    if n != words.shape[-2] or not room - 8 < k <= room or k % 2 != 0:
        expected = f"[{words.shape[-2]}, {room}], for four-bit codes"
        raise refuse("weight_shape", expected, [n, k])
    return k


def _read_int4(stored: Stored, words: Tensor, schemes: list[Settings], has_others: bool) -> INT4:
    k = _stated_k(stored, words) if "weight_shape" in stored or has_others else 8 * words.shape[-1]
    scales = stored.take("weight_scale", *HALVES, rank=2)
    q = INT4(bytes_of(words)[..., : k // 2], scales)
    sizes = [s["group_size"] if s["strategy"].lower() == "group" else k for s in schemes]
    fitting = [s for s, size in zip(schemes, sizes, strict=True) if size == q.group]
    if not fitting:
        raise refuse("weight_scale", f"groups of {' or '.join(map(str, sizes))}", f"of {q.group}")
    if "weight_g_idx" in stored:
        groups = stored.take("weight_g_idx", rank=1)
        if not all_equal(groups, -1):  # That of a matrix that was never reordered.
            expect_ordered_groups("weight_g_idx", groups, k, q.group)
    may_be_symmetric = any(scheme.get("symmetric", True) for scheme in fitting)
    if may_be_symmetric and "weight_zero_point" not in stored:
        return q
    points = stored.take("weight_zero_point", torch.int32, torch.int8)
    *leading, rows, across = scales.shape
    down = rows if points.dtype == torch.int8 else -(-rows // 8)
    expect_shape("weight_zero_point", points, [*leading, down, across])
    return INT4(q.codes, scales, zeros_of(points, rows))


def read(stored: Stored, settings: Settings) -> FP8 | NVFP4 | MXFP4 | INT4:
    usable, faults = _schemes(settings)
    if "weight_packed" in stored:
        values = stored.take("weight_packed", torch.uint8, torch.int32, rank=2)
        is_nvfp4 = "weight_global_scale" in stored or "mxfp4" not in usable
        format = "int4" if values.dtype == torch.int32 else "nvfp4" if is_nvfp4 else "mxfp4"
    else:
        values, format = stored.take("weight", torch.float8_e4m3fn, rank=2), "fp8"
    if format not in usable:
        got = f"{format.upper()}, which is in none of its schemes"
        raise faults[0] if faults else refuse("the tensors", "a format of the config", got)
    if format == "int4":
        return _read_int4(stored, values, usable[format], bool(faults))
    if "weight_zero_point" in stored and not all_equal(stored.take("weight_zero_point").float(), 0):
        raise refuse("weight_zero_point", f"0 throughout, for {format.upper()}", "others")
    if format == "fp8":
        return _read_fp8(stored, values, usable[format])
    if format == "nvfp4":
        return _read_nvfp4(stored, values)
    return MXFP4(values, stored.take("weight_scale", torch.uint8))
