"""nybl as the method of an SGLang expert layer. Routing and the dispatcher stay SGLang's."""

from typing import Any

import torch
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.utils import is_cuda

from nybl.integrations._serving import BLOCK, Experts

_IS_CUDA = is_cuda()


class NyblMoEMethod(FusedMoEMethodBase):
    """Has no runner, which tells SGLang to route with plain top-k and to pass local ids."""

    def __init__(
        self,
        experts: Experts,
        width: int,
        weight_type: torch.dtype,
        scale_type: torch.dtype | None = None,
    ) -> None:
        """The types are the checkpoint's, as loaders convert by value. Only MXFP4 has scales."""
        self.nybl_experts = experts
        self._width, self._weight_type, self._scale_type = width, weight_type, scale_type

    def create_weights(self, layer: Any, weight_loader: Any, **unused: Any) -> None:
        """The parameters that SGLang's loaders expect, without its kernels' padding."""

        def add(name: str, tensor: torch.Tensor, **attributes: Any) -> None:
            parameter = torch.nn.Parameter(tensor, requires_grad=False)
            vars(parameter).update(attributes, weight_loader=weight_loader)
            layer.register_parameter(name, parameter)

        self._weight_loader = weight_loader
        names, hidden = self.nybl_experts.names, layer.hidden_size
        first_rows = self._width * (2 if layer.moe_runner_config.is_gated else 1)
        for index, (n, k) in enumerate([(first_rows, hidden), (hidden, self._width)]):
            rows = layer.num_local_experts, n
            if self._scale_type:
                ones = torch.full((*rows, k // BLOCK), 127, dtype=torch.uint8)
                add(names.scales[index], ones.view(self._scale_type), quant_method="block")
            columns = k // 2 if self._scale_type else k
            add(names.weights[index], torch.zeros(*rows, columns, dtype=self._weight_type))
            if layer.with_bias:
                add(names.biases[index], torch.zeros(rows, dtype=torch.float32))
        self.nybl_experts.adopt(layer)

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        pass

    def restore_weights_before_loading(self, layer: Any) -> None:
        self.nybl_experts.start_loading(layer)
        _set_loader(layer, self._weight_loader)

    def process_weights_after_loading(self, layer: Any) -> None:
        self.nybl_experts.finish_loading(layer)
        if self._scale_type:
            _set_loader(layer, _refuse)

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        config, x = layer.moe_runner_config, dispatch_output.hidden_states
        ids, weights = (
            dispatch_output.topk_output.topk_ids,
            dispatch_output.topk_output.topk_weights,
        )
        # On a CPU, SGLang's models apply this factor themselves.
        if _IS_CUDA and config.routed_scaling_factor not in (None, 1):
            weights = weights * config.routed_scaling_factor
        out, weigh_input = x if config.inplace else None, config.apply_router_weight_on_input
        y = self.nybl_experts(x, ids, weights, out=out, weigh_input=weigh_input)
        return StandardCombineInput(y)


def _set_loader(layer: Any, loader: Any) -> None:
    for parameter in layer.parameters(recurse=False):
        parameter.weight_loader = loader


def _refuse(*arguments: Any, **keywords: Any) -> None:
    raise RuntimeError(
        "nybl has packed these MXFP4 experts. Update them with update_weights_from_disk, or "
        "between begin_weight_update and end_weight_update."
    )
