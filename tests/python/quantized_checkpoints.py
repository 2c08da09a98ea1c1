"""Small checkpoints as each quantiser lays them out, and the floats that they stand for.

Nothing here uses nybl. A writer takes a matrix's name and values, and returns its tensors and
their decoded values.
"""

import json
import re
from functools import partial

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from tiny_models import write_shards

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
MATRIX = re.compile(r"(_proj|\.w[123]|\.wq_[ab]|\.wkv|\.wo_[ab])\.weight$")


def _spread(scales, block, shape):
    rows = scales.repeat_interleave(block[0], 0)[: shape[0]]
    return rows.repeat_interleave(block[1], 1)[:, : shape[1]]


def _per_block(reduce, w, block):
    padded = F.pad(w, (0, -w.shape[1] % block[1], 0, -w.shape[0] % block[0]))
    return reduce(padded.unflatten(1, (-1, block[1])).unflatten(0, (-1, block[0])), (1, 3))


def _nibbles(codes):
    return (codes[:, ::2] | codes[:, 1::2] << 4).byte()


def _words(codes, order=range(8)):
    eights = codes.unflatten(1, (-1, 8))[..., list(order)].long()
    return (eights << 4 * torch.arange(8)).sum(-1).int()


def _e2m1(w, steps):
    codes = ((w / steps)[..., None] - E2M1).abs().argmin(-1)
    return _nibbles(codes), E2M1[codes] * steps


def _fp8(w, scales, block):
    steps = _spread(scales, block, w.shape)
    values = (w / steps).clamp(-448, 448).to(torch.float8_e4m3fn)
    return values, values.float() * steps


def block_fp8(name, w):
    scales = _per_block(torch.amax, w.abs(), (128, 128)) / 448
    values, decoded = _fp8(w, scales, (128, 128))
    return {"weight": values, "weight_scale_inv": scales}, decoded


def deepseek_v4(name, w):
    is_routed = ".experts." in name
    block, largest = ((1, 32), 6) if is_routed else ((32, 32), 448)
    scales = (_per_block(torch.amax, w.abs(), block) / largest).log2().ceil().exp2()
    if is_routed:
        values, decoded = _e2m1(w, _spread(scales, block, w.shape))
        values = values.view(torch.int8)
    else:
        values, decoded = _fp8(w, scales, block)
    return {"weight": values, "scale": scales.to(torch.float8_e8m0fnu)}, decoded


def modelopt_fp8(name, w):
    scale = w.abs().max() / 448
    values, decoded = _fp8(w, scale.view(1, 1), w.shape)
    return {"weight": values, "weight_scale": scale, "input_scale": torch.tensor(0.1)}, decoded


def modelopt_nvfp4(name, w):
    second = w.abs().max() / (6 * 448)
    scales = (_per_block(torch.amax, w.abs(), (1, 16)) / 6 / second).to(torch.float8_e4m3fn)
    codes, decoded = _e2m1(w, _spread(scales.float() * second, (1, 16), w.shape))
    return {"weight": codes, "weight_scale": scales, "weight_scale_2": second}, decoded


def _int4(w):
    scales = (_per_block(torch.amax, w.abs(), (1, 32)) / 7).half()
    zeros = torch.randint(6, 10, scales.shape)
    steps, offsets = (_spread(each, (1, 32), w.shape) for each in (scales, zeros))
    codes = ((w / steps).round().long() + offsets).clamp(0, 15)
    return codes, scales, zeros, ((codes - offsets).half() * steps).float()


def gptq(name, w):
    codes, scales, zeros, decoded = _int4(w)
    tensors = {"qweight": _words(codes).T, "scales": scales.T, "qzeros": _words(zeros.T - 1)}
    return tensors | {"g_idx": torch.arange(w.shape[1]).int() // 32}, decoded


def awq(name, w):
    codes, scales, zeros, decoded = _int4(w)
    qweight, qzeros = (_words(each.T, (0, 2, 4, 6, 1, 3, 5, 7)) for each in (codes, zeros))
    return {"qweight": qweight, "scales": scales.T, "qzeros": qzeros}, decoded


def _by_the_library(format, weights, name, w):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme, utils

    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    block = weights.get("block_structure") or (1, weights.get("group_size", w.shape[1]))
    w = w.bfloat16() if weights["type"] == "int" else w
    tensors = {"weight": w}
    if format.startswith("nvfp4"):
        tensors["weight_global_scale"] = utils.generate_gparam(w.min(), w.max())
    tensors["weight_scale"], tensors["weight_zero_point"] = utils.calculate_qparams(
        *(_per_block(reduce, w, block) for reduce in (torch.amin, torch.amax)),
        scheme.weights,
        tensors.get("weight_global_scale"),
    )
    compressor = BaseCompressor.get_value_from_registry(format)
    tensors = compressor.compress(tensors, scheme)
    decoded = compressor.decompress(tensors, scheme)["weight"].float()
    if format.startswith("nvfp4"):  # The library rounds these to BF16.
        packed, steps = tensors["weight_packed"], tensors["weight_scale"].float()
        codes = torch.stack([packed & 15, packed >> 4], -1).flatten(1).long()
        exact = E2M1[codes] * _spread(steps / tensors["weight_global_scale"], block, w.shape)
        torch.testing.assert_close(decoded, exact, rtol=2**-8, atol=0)
        decoded = exact
    return tensors, decoded


def _compressed_tensors(format, bits, type, strategy, **more):
    weights = {"num_bits": bits, "type": type, "strategy": strategy, "symmetric": True, **more}
    group = {"targets": ["Linear"], "format": format, "weights": weights}
    config = {"quant_method": "compressed-tensors", "format": format, "ignore": ["lm_head"]}
    config |= {"quantization_status": "compressed", "config_groups": {"group_0": group}}
    return partial(_by_the_library, format, weights), config


_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
_INT4 = {"bits": 4, "group_size": 32}
LAYOUTS = {  # The writer, and the `quantization_config`.
    "block-fp8": (block_fp8, _FP8 | {"weight_block_size": [128, 128]}),
    "deepseek-v4": (deepseek_v4, _FP8 | {"weight_block_size": [32, 32], "scale_fmt": "ue8m0"}),
    "channel-fp8": _compressed_tensors("float-quantized", 8, "float", "channel"),
    "blocks-fp8": _compressed_tensors(
        "float-quantized", 8, "float", "block", block_structure=[32, 32]
    ),
    "group-nvfp4": _compressed_tensors(
        "nvfp4-pack-quantized",
        4,
        "float",
        "tensor_group",
        group_size=16,
        scale_dtype="torch.float8_e4m3fn",
    ),
    "group-int4": _compressed_tensors("pack-quantized", 4, "int", "group", group_size=32),
    "zeros-int4": _compressed_tensors(
        "pack-quantized", 4, "int", "group", group_size=32, symmetric=False
    ),
    "modelopt-fp8": (modelopt_fp8, {"quant_method": "modelopt", "quant_algo": "FP8"}),
    "modelopt-nvfp4": (modelopt_nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
    "gptq-int4": (gptq, {"quant_method": "gptq", "sym": False, "desc_act": False, **_INT4}),
    "awq-int4": (awq, {"quant_method": "awq", "version": "gemm", "zero_point": True, **_INT4}),
}


def write_checkpoints(model, layout, folder, leave="^$", change=lambda tensors: None):
    """Makes "quantized" and "decoded" in `folder`. Matrices that match `leave` stay floats."""
    writer, quantization = LAYOUTS[layout]
    model.save_pretrained(folder / "decoded")
    file, tensors = folder / "decoded/model.safetensors", {}
    floats = {name: tensor.clone() for name, tensor in load_file(file).items()}
    for name, tensor in floats.items():
        if MATRIX.search(name) and not re.search(leave, name):
            parts, floats[name] = writer(name, tensor)
            tensors |= {name.removesuffix("weight") + part: t for part, t in parts.items()}
        else:
            tensors[name] = tensor
    save_file({n: t.contiguous() for n, t in floats.items()}, file, metadata={"format": "pt"})

    change(tensors)
    (folder / "quantized").mkdir()
    write_shards(folder / "quantized", tensors, 3)
    config = json.loads((folder / "decoded/config.json").read_text())
    config["quantization_config"] = quantization
    (folder / "quantized/config.json").write_text(json.dumps(config))
    return tensors
