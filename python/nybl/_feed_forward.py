"""SwiGLU blocks and mixture-of-experts layers."""

from typing import Literal

import torch
from torch import Tensor

from nybl._config import Config, Precision, flatten_config
from nybl._dispatch import is_traced, launch
from nybl._errors import bad_argument
from nybl._gradient import forbid_gradient
from nybl._operands import FeedForward, flatten_feed_forward
from nybl._outputs import as_rows, output_for, require_rank, require_tensor, store_rows


def _parts(ffn: FeedForward) -> tuple[object, ...]:
    return ffn.gate, ffn.up, ffn.down, ffn.gate_bias, ffn.up_bias, ffn.down_bias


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
    require_tensor("swiglu", "x", x)
    flat_ffn = flatten_feed_forward("swiglu", ffn)
    result = output_for("swiglu", x, x.shape, out, out_dtype)
    # The binding takes contiguous tensors as rows, where a view would cost as much as a launch.
    is_usual = out is None and not is_traced() and x.is_contiguous()
    x_rows, rows = (x, result) if is_usual else (as_rows(x), as_rows(result))
    options = (precision, batch_invariant, flatten_config("swiglu", config))
    launch("swiglu", rows, x_rows, *flat_ffn, *options)
    store_rows(result, rows)
    return forbid_gradient("swiglu", result, x, *_parts(ffn))


def moe(
    x: Tensor,
    ffn: FeedForward,
    ids: Tensor,
    weights: Tensor,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    precision: Precision = "full",
    batch_invariant: bool = False,
    config: Config | None = None,
) -> Tensor:
    """y[t] = Σ weights[t, j] · ffn[ids[t, j]](x[t]), for `x` [T, D] and `ids` [T, top_k].

    An id outside [0, E) is skipped, whatever its weight. The keywords are those of `gemm`.
    """
    require_tensor("moe", "x", x)
    flat_ffn = flatten_feed_forward("moe", ffn)
    result = output_for("moe", x, x.shape, out, out_dtype)
    options = (precision, batch_invariant, flatten_config("moe", config))
    launch("moe", result, x, *flat_ffn, ids, weights, *options)
    return forbid_gradient("moe", result, x, weights, *_parts(ffn))


def route(
    logits: Tensor,
    top_k: int,
    scoring: Literal["softmax", "sigmoid", "sqrt_softplus"] = "softmax",
    normalize: bool = True,
    bias: Tensor | None = None,
    scale: float = 1.0,
    groups: int = 1,
    top_groups: int = 1,
) -> tuple[Tensor, Tensor]:
    """The int32 ids and float32 weights, [T, top_k], of the best experts for `logits` [T, E].

    Ids are best first, with ties to the lower id; a row with NaN gets id −1 and weight 0. `bias`
    [E] shifts the choice only, and `groups` and `top_groups` limit it as DeepSeek-V3 does.
    `normalize` makes a row's weights sum to 1, and `scale` then multiplies them.
    """
    require_tensor("route", "logits", logits)
    require_rank("route", "logits", logits.shape, 2)
    tokens, experts = logits.shape
    if not isinstance(top_k, int) or not 0 < top_k <= experts:
        raise bad_argument("route", "top_k", f"an integer from 1 to {experts}", repr(top_k))
    ids = logits.new_empty(tokens, top_k, dtype=torch.int32)
    weights = logits.new_empty(tokens, top_k, dtype=torch.float32)
    launch("route", ids, weights, logits, bias, scoring, normalize, scale, groups, top_groups)
    return ids, forbid_gradient("route", weights, logits)
