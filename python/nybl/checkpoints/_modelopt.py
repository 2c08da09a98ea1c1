"""`quant_method` "modelopt", as NVIDIA's Model Optimizer exports it."""

import torch

from nybl import FP8, MXFP4, NVFP4
from nybl.checkpoints._stored import (
    FLOATS,
    Block,
    Settings,
    Stored,
    expect_setting,
    fp8_from,
    one_for_each,
    one_row,
    refuse,
    whole,
)

_FP8 = ("fp8", "fp8_per_channel_per_token", "fp8_pb_wo")
_NVFP4 = ("nvfp4", "w4a16_nvfp4")
_MXFP4 = ("mxfp4", "w4a16_mxfp4", "w4a8_mxfp4_fp8")


def _schemes(settings: Settings) -> list[tuple[str, Settings]]:
    """Those that nybl computes. A layer of any other has tensors that fit none of these."""
    known = (*_FP8, *_NVFP4, *_MXFP4)
    algorithm = expect_setting(settings, "quant_algo", [*known, "mixed_precision"], None)
    if algorithm != "mixed_precision":
        return [(algorithm, settings)]
    layers = settings.get("quantized_layers")
    if not isinstance(layers, dict) or not all(isinstance(v, dict) for v in layers.values()):
        raise refuse("quantization_config: quantized_layers", "each layer's settings", layers)
    named = [(str(layer.get("quant_algo")).lower(), layer) for layer in layers.values()]
    if not any(name in known for name, _ in named):
        got = sorted({name for name, _ in named})
        raise refuse("quantization_config: quantized_layers", f"any of {list(known)}", got)
    return [(name, layer) for name, layer in named if name in known]


def check(settings: Settings) -> None:
    _schemes(settings)


def _block(algorithm: str, scheme: Settings, values: torch.Tensor) -> Block:
    if algorithm != "fp8_pb_wo":
        return whole(values) if algorithm == "fp8" else one_row(values)
    side = expect_setting(scheme, "group_size", [32, 64, 128, 256, None], None) or 128
    return side, side


def read(stored: Stored, settings: Settings) -> FP8 | NVFP4 | MXFP4:
    schemes = _schemes(settings)
    values = stored.take("weight", torch.float8_e4m3fn, torch.uint8, rank=2)
    if values.dtype == torch.float8_e4m3fn:
        blocks = dict.fromkeys(_block(*scheme, values) for scheme in schemes if scheme[0] in _FP8)
        return fp8_from(values, "weight_scale", stored.take("weight_scale", *FLOATS), blocks)
    if "weight_scale_2" not in stored and any(name in _MXFP4 for name, _ in schemes):
        return MXFP4(values, stored.take("weight_scale", torch.uint8))
    scales = stored.take("weight_scale", torch.float8_e4m3fn)
    multiplier = stored.take("weight_scale_2", *FLOATS).float()
    return NVFP4(values, scales, one_for_each("weight_scale_2", multiplier, values.shape[:-2]))
