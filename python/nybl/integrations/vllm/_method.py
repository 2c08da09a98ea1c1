"""nybl as one of vLLM's modular kernels. Routing and all exchange between ranks stay vLLM's."""

from dataclasses import replace
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.modular_kernel import (
    FusedMoEActivationFormat,
    FusedMoEExpertsModular,
    RouterWeightApplication,
)
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP

import nybl
from nybl.integrations._serving import Experts, create_biases, create_parameters

# Named here, so that a vLLM without them fails at start-up.
_PADDED_ROWS = FusedMoEActivationFormat.PaddedStandard  # Rows whose ids are -1 may hold anything.
_WEIGH_IN_KERNEL = RouterWeightApplication.GEMM1


class NyblExperts(FusedMoEExpertsModular):
    def __init__(self, moe_config: Any, quant_config: Any, experts: Experts) -> None:
        super().__init__(moe_config, quant_config)
        self.experts = experts

    # vLLM's own choice of kernel asks these. `method_for` has decided already.
    _supports_current_device = _supports_no_act_and_mul = staticmethod(lambda: True)
    _supports_activation = _supports_parallel_config = staticmethod(lambda _: True)
    _supports_quant_scheme = staticmethod(lambda *_: True)

    @staticmethod
    def activation_format() -> Any:
        return _PADDED_ROWS

    def router_weight_application(self) -> Any:
        return _WEIGH_IN_KERNEL

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def moe_problem_size(self, x: Tensor, w1: Tensor, w2: Tensor, ids: Tensor) -> tuple[int, ...]:
        width = self.moe_config.w13_num_shards * self.moe_config.intermediate_size_per_partition
        return w1.shape[0], x.shape[0], width, x.shape[1], ids.shape[1]

    def workspace_shapes(self, rows: int, _: int, hidden: int, *rest: Any) -> tuple[Any, ...]:
        # nybl's workspace comes from torch's allocator, which vLLM's memory profile counts too.
        return (0,), (0,), (rows, hidden)

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        apply_router_weight_on_input: bool,
        **unused: Any,
    ) -> None:
        self.experts(
            hidden_states,
            topk_ids,
            topk_weights,
            out=output,
            expert_map=expert_map,
            weigh_input=apply_router_weight_on_input,
        )


class NyblMoEMethod(FusedMoEMethodBase):
    """Has parameters as checkpoints name them, so that vLLM's loaders fill and shard them."""

    moe_kernel: Any
    experts_cls = NyblExperts
    supports_eplb = True
    supports_pre_processed_weights = False

    def __init__(self, stock: Any, experts: Experts) -> None:
        super().__init__(stock.moe)
        self.nybl_experts = experts
        self.weight_dtype = getattr(stock, "weight_dtype", "")  # gpt-oss's loader reads it.
        self._create_weights = stock.create_weights
        # GPTQ's configuration does not say whether a checkpoint has biases.
        self._has_bias = stock.moe.has_bias or type(stock).__name__ == "AutoGPTQMoEMethod"

    def maybe_roundup_sizes(self, hidden_size: int, _: int, *rest: Any) -> Any:
        # What remains is the padding of the hidden size that an all-to-all needs.
        shard = self.nybl_experts.shard
        hidden, width = super().maybe_roundup_sizes(hidden_size, shard.width, *rest)
        self.nybl_experts.shard = replace(shard, hidden=hidden)
        return hidden, width

    def create_weights(self, layer: Any, **arguments: Any) -> None:
        shard = self.nybl_experts.shard
        if shard.layout.operand in (None, nybl.MXFP4):  # vLLM's own are just what nybl needs.
            self._create_weights(layer, **arguments)
        else:
            common = layer, shard, arguments["num_experts"], arguments["weight_loader"]
            create_parameters(*common, advice="with reload_weights")
            if self._has_bias:
                create_biases(*common, "bias", layer.params_dtype)
        self.nybl_experts.adopt(layer)

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        return FusedMoEQuantConfig.make()  # Nothing for vLLM to quantise.

    def process_weights_after_loading(self, layer: Any) -> None:
        self.nybl_experts.finish_loading(layer)
        if self.moe_kernel is None:
            self.moe_quant_config = self.get_fused_moe_quant_config(layer)
            self.moe_kernel = make_moe_kernel(
                self.moe_quant_config,
                self.moe,
                NyblExperts,
                routing_tables=layer._expert_routing_tables(),
                experts_kwargs={"experts": self.nybl_experts},
            )

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared: Any
    ) -> Any:
        w1, w2 = (getattr(layer, name) for name in self.nybl_experts.names[:2])
        return self.moe_kernel.apply(
            x,
            w1,
            w2,
            topk_weights=topk_weights,
            topk_ids=topk_ids,
            activation=layer.activation,
            global_num_experts=layer.global_num_experts,
            expert_map=layer.expert_map,
            apply_router_weight_on_input=layer.apply_router_weight_on_input,
            **shared,
        )
