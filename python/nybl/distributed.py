"""A mixture-of-experts layer whose experts are spread over the ranks of a process group."""

import torch
import torch.distributed as dist
from torch import Tensor

from nybl._config import Precision
from nybl._errors import bad_argument
from nybl._feed_forward import moe
from nybl._gradient import forbid_gradient
from nybl._layers import Layer
from nybl._operands import MXFP4, FeedForward, Operand, map_biases, map_matrices
from nybl._outputs import require_tensor

__all__ = ["ExpertParallel", "local_experts", "shard"]

_Group = dist.ProcessGroup | None


def _experts_by_rank(experts: int, group: _Group) -> list[range]:
    ranks = dist.get_world_size(group)
    return [range(experts * rank // ranks, experts * (rank + 1) // ranks) for rank in range(ranks)]


def local_experts(experts: int, group: _Group = None) -> range:
    """This rank's experts. The ranks' counts differ by at most one, and may be zero."""
    return _experts_by_rank(experts, group)[dist.get_rank(group)]


def shard(ffn: FeedForward, group: _Group = None) -> FeedForward:
    """Views of this rank's part of a whole, unpacked layer."""
    own = local_experts(ffn.down.shape[0], group)
    part = slice(own.start, own.stop)

    def take(matrix: Operand) -> Operand:
        if isinstance(matrix, Tensor):
            return matrix[part]
        if isinstance(matrix, MXFP4):
            return MXFP4(matrix.codes[part], matrix.scales[part], matrix.preshuffled)
        raise bad_argument("shard", "ffn", "unpacked weights", matrix)

    return map_biases(map_matrices(ffn, take), lambda bias: bias[part])


class ExpertParallel(Layer):
    """`moe` over `experts` in all, of which `ffn` holds this rank's `local_experts`.

    Every rank of `group` must call the layer together, each with its own tokens, however few.
    A token goes once to each rank that has any of its experts, and FP32 sums come back.
    """

    def __init__(
        self, ffn: FeedForward, experts: int, group: _Group = None, precision: Precision = "full"
    ) -> None:
        self._own = local_experts(experts, group)
        shape = list(ffn.down.shape)
        if len(shape) != 3 or shape[0] != len(self._own):
            expected = f"this rank's {len(self._own)} of {experts} experts"
            raise bad_argument("ExpertParallel", "ffn", expected, f"down of shape {shape}")
        super().__init__(ffn, precision)
        self._group = group
        self._experts_by_rank = _experts_by_rank(experts, group)

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        self._check(x, ids, weights)
        with torch.no_grad():
            result = self._run(x, ids, weights)
        return forbid_gradient("ExpertParallel", result, x, weights)

    def _check(self, x: Tensor, ids: Tensor, weights: Tensor) -> None:
        """Before anything is sent, so that the error is raised on the rank that is at fault."""
        name, features = "ExpertParallel", self.ffn.down.shape[1]
        for argument, value in (("x", x), ("ids", ids), ("weights", weights)):
            require_tensor(name, argument, value)
        if x.shape[1:] != (features,):
            raise bad_argument(name, "x", f"shape [T, {features}]", list(x.shape))
        if ids.ndim != 2 or len(ids) != len(x) or ids.dtype not in (torch.int32, torch.int64):
            got = f"{ids.dtype} {list(ids.shape)}"
            raise bad_argument(name, "ids", f"int32 or int64 [{len(x)}, top_k]", got)
        if weights.shape != ids.shape:
            raise bad_argument(name, "weights", f"shape {list(ids.shape)}", list(weights.shape))

    def _run(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        wanted = torch.stack(
            [((ids >= own.start) & (ids < own.stop)).any(1) for own in self._experts_by_rank]
        )
        tokens = wanted.nonzero()[:, 1]  # In the order of their ranks.
        counts, one_each = wanted.sum(1), [1] * len(wanted)
        sent, received = counts.tolist(), self._exchange(counts, one_each, one_each).tolist()

        # One type on the wire, whichever each rank was given.
        payload = (x, ids.long(), weights.float())
        rows, ids, weights = (self._exchange(part[tokens], sent, received) for part in payload)
        sums = rows.new_empty(rows.shape, dtype=torch.float32)
        if len(rows) > 0:  # Other ranks' ids fall outside this one's range, and `moe` skips them.
            moe(rows, self.ffn, ids - self._own.start, weights, out=sums, precision=self.precision)

        returned = self._exchange(sums, received, sent)
        total = torch.zeros_like(x, dtype=torch.float32)
        # A rank at a time: no token repeats within one, so the order of additions is fixed.
        for rank_tokens, rank_sums in zip(tokens.split(sent), returned.split(sent), strict=True):
            total.index_add_(0, rank_tokens, rank_sums)
        return total.to(x.dtype)

    def _exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        result = rows.new_empty((sum(received), *rows.shape[1:]))
        dist.all_to_all_single(result, rows.contiguous(), received, sent, group=self._group)
        return result
