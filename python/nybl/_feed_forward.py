"""Feed-forward blocks and mixture-of-experts layers."""

from typing import Literal

import torch
from torch import Tensor

from nybl._config import Config, Precision
from nybl._dispatch import call
from nybl._errors import bad_argument
from nybl._operands import FeedForward
from nybl._outputs import require_rank, require_tensor
from nybl._quantize import dequantize
from nybl._scaled import FP8


def swiglu(
    x: Tensor,
    ffn: FeedForward,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    precision: Precision = "full",
    batch_invariant: bool = False,
    config: Config | None = None,
) -> Tensor:
    """Applies `ffn` to `x` [..., D]. The keywords are those of `gemm`."""
    result: Tensor = call("swiglu", (out, out_dtype, x, ffn, precision, batch_invariant, config))
    return result


def require_fp8_weights(ffn: FeedForward) -> None:
    if not isinstance(ffn, FeedForward):
        raise bad_argument("moe", "ffn", "a nybl.FeedForward", type(ffn))
    if getattr(ffn.down, "format", None) != "fp8":
        raise bad_argument("moe", "x", "floats, as the weights are not FP8", "FP8")


def moe(
    x: Tensor | FP8,
    ffn: FeedForward,
    ids: Tensor,
    weights: Tensor,
    *,
    expert_map: Tensor | None = None,
    weigh_input: bool = False,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    precision: Precision = "full",
    batch_invariant: bool = False,
    config: Config | None = None,
) -> Tensor:
    """y[t] = Σ weights[t, j] · ffn[ids[t, j]](x[t]), for `x` [T, D] and `ids` [T, top_k].

    `expert_map`, int32 [all experts], gives each id its index in `ffn`, or −1. An id that names no
    expert of `ffn` is skipped, whatever its weight. With `weigh_input` the weights multiply x, and
    not the results. `out` may be `x` itself. The other keywords are those of `gemm`.
    An FP8 `x` needs FP8 weights, and is rounded to bfloat16 first.
    """
    if type(x) is not Tensor and isinstance(x, FP8):  # The first test is the quicker.
        require_fp8_weights(ffn)
        x = dequantize(x, torch.bfloat16)
    result: Tensor = call(
        "moe",
        (
            out,
            out_dtype,
            x,
            ffn,
            ids,
            weights,
            expert_map,
            weigh_input,
            precision,
            batch_invariant,
            config,
        ),
    )
    return result


def route(
    logits: Tensor,
    top_k: int,
    scoring: Literal["softmax", "sigmoid", "sqrt_softplus"] = "softmax",
    normalize: bool = True,
    bias: Tensor | None = None,
    scale: float = 1.0,
    groups: int = 1,
    top_groups: int = 1,
    group_score: Literal["top2", "max"] = "top2",
) -> tuple[Tensor, Tensor]:
    """The int32 ids and float32 weights, [T, top_k], of the best experts for `logits` [T, E].

    Ids are best first, with ties to the lower id; a row whose scores have a NaN gets NaN weights.
    `bias` [E] shifts the choice only. It is limited to the `top_groups` best of `groups` equal
    runs, ranked by the sum of their two best scores or by their "max". `normalize` divides a row's
    weights by their sum, and `scale` then multiplies them.
    """
    require_tensor("route", "logits", logits)
    require_rank("route", "logits", logits.shape, 2)
    tokens, experts = logits.shape
    if not isinstance(top_k, int) or not 0 < top_k <= experts:
        raise bad_argument("route", "top_k", f"an integer from 1 to {experts}", repr(top_k))
    ids = logits.new_empty(tokens, top_k, dtype=torch.int32)
    weights = logits.new_empty(tokens, top_k, dtype=torch.float32)
    choice = (scoring, normalize, bias, scale, groups, top_groups, group_score)
    call("route", ((ids, weights), logits, *choice))
    return ids, weights
