"""nybl as the method of an SGLang expert layer. Routing and the dispatcher stay SGLang's."""

from typing import Any

import torch
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.utils import is_cuda

from nybl.integrations._serving import Experts, create_biases, create_parameters

_IS_CUDA = is_cuda()
_ADVICE = "with update_weights_from_disk, or between begin_weight_update and end_weight_update"


class NyblMoEMethod(FusedMoEMethodBase):
    """Has no runner, which tells SGLang to route with plain top-k and to pass local ids."""

    def __init__(self, experts: Experts) -> None:
        self.nybl_experts = experts

    def create_weights(self, layer: Any, weight_loader: Any, **unused: Any) -> None:
        common = layer, self.nybl_experts.shard, layer.num_local_experts, weight_loader
        create_parameters(*common, _ADVICE)
        if layer.with_bias:
            create_biases(*common, "weight_bias", torch.float32)
        self.nybl_experts.adopt(layer)

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        pass

    def restore_weights_before_loading(self, layer: Any) -> None:
        self.nybl_experts.start_loading(layer)

    def process_weights_after_loading(self, layer: Any) -> None:
        self.nybl_experts.finish_loading(layer)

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
