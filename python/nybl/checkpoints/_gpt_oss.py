"""The layouts of a layer of gpt-oss's experts."""

import math
from typing import Any

from nybl import MXFP4, Error, FeedForward
from nybl.checkpoints._folder import read_config
from nybl.checkpoints._mxfp4 import read_mxfp4
from nybl.checkpoints._store import Store


def read_gpt_oss_experts(store: Store, layer: int) -> FeedForward:
    stored = store.locations(f"the experts of layer {layer}")
    if any(name.startswith("blk.") for name in stored):
        tensors = _separate(store, f"blk.{layer}.ffn_{{}}_exps")
    elif any(name.startswith("block.") for name in stored):
        names = ("mlp1_weight", "mlp1_bias", "mlp2_weight", "mlp2_bias")
        tensors = _interleaved(store, *(f"block.{layer}.mlp.{name}" for name in names))
    else:
        names = ("gate_up_proj", "gate_up_proj_bias", "down_proj", "down_proj_bias")
        tensors = _interleaved(store, *(f"model.layers.{layer}.mlp.experts.{n}" for n in names))
    return FeedForward(**tensors, **_activation(store, layer))


def _interleaved(store: Store, both: str, bias: str, down: str, down_bias: str) -> dict[str, Any]:
    """Even rows are gate's, and odd rows up's."""
    tensors: dict[str, Any] = {"down": _down_projection(store, down)}
    experts, d, h = tensors["down"].shape
    tensors["down_bias"] = store.tensor(down_bias, (experts, d))
    q, biases = read_mxfp4(store, both, (experts, 2 * h, d)), store.tensor(bias, (experts, 2 * h))
    for row, part in enumerate(("gate", "up")):
        tensors[part] = MXFP4(q.codes[:, row::2], q.scales[:, row::2])
        tensors[f"{part}_bias"] = biases[:, row::2]
    return tensors


def _separate(store: Store, pattern: str) -> dict[str, Any]:
    tensors: dict[str, Any] = {"down": _down_projection(store, f"{pattern.format('down')}.weight")}
    experts, d, h = tensors["down"].shape
    for part in ("gate", "up"):
        tensors[part] = read_mxfp4(store, f"{pattern.format(part)}.weight", (experts, h, d))
    for part, rows in (("gate", h), ("up", h), ("down", d)):
        tensors[f"{part}_bias"] = store.tensor(f"{pattern.format(part)}.bias", (experts, rows))
    return tensors


def _down_projection(store: Store, name: str) -> MXFP4:
    down = read_mxfp4(store, name)
    if len(down.shape) != 3:
        raise store.fault(name, f"expected shape [E, D, H], got {list(down.shape)}")
    return down


def _activation(store: Store, layer: int) -> dict[str, Any]:
    """The released models' values, but for those that the checkpoint states."""
    config = read_config(store.folder)
    # The original layout's has no model_type. A loose file may lie beside another model's.
    if config.get("model_type", "gpt_oss") != "gpt_oss":
        config = {}

    def setting(key: str, usual: float) -> float:
        value = config.get(key, usual)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            path = store.folder / "config.json"
            raise Error(f"{path}: {key}: expected a number above 0, got {value!r}")
        return float(value)

    key = f"{store.gguf_metadata('general.architecture')}.swiglu_clamp_exp"
    limit = store.gguf_metadata(key)
    if isinstance(limit, list):
        if layer >= len(limit):
            raise store.fault(key, f"expected a value for layer {layer}, got {limit}")
        limit = limit[layer]
    if limit is None and config.get("swiglu_limit", 7.0) is not None:
        limit = setting("swiglu_limit", 7.0)
    # In a GGUF, 0 stands for no clamp.
    return {"alpha": setting("swiglu_alpha", 1.702), "limit": limit or None, "up_offset": 1.0}
