"""Layers of a model that the `accelerate` package has spread over devices."""

from typing import Any

from torch import Tensor, nn

from nybl._C import Error
from nybl._layers import Layer
from nybl._outputs import FLOATS


def device_hook(module: nn.Module) -> Any:
    hook = vars(module).get("_hf_hook")
    return hook if type(hook).__name__ == "AlignDevicesHook" else None


def _offloaded(module: nn.Module, name: str) -> tuple[dict[str, Tensor], str] | None:
    """The host memory that an offloaded parameter would be in, and its key there."""
    owner, _, leaf = name.rpartition(".")
    hook = device_hook(module.get_submodule(owner))
    if hook is None or not hook.offload:
        return None
    everything = getattr(hook.weights_map, "dataset", hook.weights_map)
    prefix = getattr(hook.weights_map, "prefix", "")
    return getattr(everything, "state_dict", everything), prefix + leaf


def read_weight(module: nn.Module, name: str) -> Tensor:
    weight: Tensor = module.get_parameter(name)
    if type(weight) is not nn.Parameter or weight.dtype not in FLOATS:
        raise Error(f"its {name} is a {type(weight).__name__} of {weight.dtype}, not plain floats")
    if place := _offloaded(module, name):
        memory, key = place
        if key not in memory:
            raise Error("its weights are offloaded to disk; give the CPU more of `max_memory`")
        weight = memory[key]
    if weight.device.type not in ("cpu", "cuda"):
        raise Error(f"its weights are on device {weight.device}; move them to the CPU or a GPU")
    return weight


def hand_over(module: nn.Module, layer: Layer) -> None:
    """The layer runs where its weights are, so tokens travel to host memory and not the reverse."""
    if not any(map(device_hook, module.modules())):
        return
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    add_hook_to_module(layer, AlignDevicesHook(layer.ffn.down.device, io_same_device=True))
    for name, _ in module.named_parameters():
        if place := _offloaded(module, name):
            memory, key = place
            del memory[key]
