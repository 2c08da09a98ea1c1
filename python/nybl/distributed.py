"""A mixture-of-experts layer whose experts are spread over the ranks of a process group."""

import dataclasses
import zlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nybl._C import Error
from nybl._config import Precision
from nybl._errors import bad_argument
from nybl._feed_forward import moe
from nybl._gradient import forbid_gradient
from nybl._layers import Layer
from nybl._operands import Encoded, FeedForward, Operand, Quantized, kind_of
from nybl._outputs import require_tensor

__all__ = ["ExpertParallel", "local_experts", "shard"]

_NAME = "ExpertParallel"
_Group = dist.ProcessGroup | None
_Stance = dict[str, Any] | str
"""What a rank must have in common with the others, or its fault."""


def _experts_by_rank(experts: int, group: _Group) -> list[range]:
    ranks = dist.get_world_size(group)
    return [range(experts * rank // ranks, experts * (rank + 1) // ranks) for rank in range(ranks)]


def local_experts(experts: int, group: _Group = None) -> range:
    """This rank's experts. The ranks' counts differ by at most one, and may be zero."""
    return _experts_by_rank(experts, group)[dist.get_rank(group)]


def shard(ffn: FeedForward, group: _Group = None) -> FeedForward:
    """Views of this rank's part of a whole, unpacked layer."""
    own = local_experts(ffn.down.shape[0], group)

    def take(whole: Tensor) -> Tensor:
        return whole[own.start : own.stop]

    def take_matrix(matrix: Operand) -> Operand:
        if isinstance(matrix, Tensor):
            return take(matrix)
        if isinstance(matrix, Quantized):
            return matrix._map(take)
        raise bad_argument("shard", "ffn", "unpacked weights", matrix)

    return ffn.map(take_matrix, take)


def _stance(prepare: Callable[[], dict[str, Any]]) -> _Stance:
    try:
        return prepare()
    except Exception as error:  # Whatever it is, the other ranks must not wait for this one.
        return str(error) if isinstance(error, Error) else repr(error)


def _agree(stance: _Stance, group: _Group, device: torch.device | None) -> None:
    """Raises the same error on every rank, unless all have one stance and it is no fault."""
    stances: list[Any] = [None] * dist.get_world_size(group)
    with torch.cuda.device(device if device and device.type == "cuda" else -1):
        dist.all_gather_object(stances, stance, group)
    for rank, theirs in enumerate(stances):
        if isinstance(theirs, str):
            raise Error(f"{_NAME}: rank {rank}: {theirs.removeprefix(_NAME + ': ')}")
    for rank, theirs in enumerate(stances):
        for name, value in stances[0].items():
            if theirs[name] != value:
                expected, got = f"{value} as on rank 0", f"{theirs[name]} on rank {rank}"
                raise bad_argument(_NAME, name, expected, got)


def _outline(value: Any) -> Any:
    """A field of a FeedForward, without what depends on a rank's share."""
    if isinstance(value, Encoded):
        return f"{kind_of(value)} {list(value.shape[1:])}"
    return list(value.shape[1:]) if isinstance(value, Tensor) else value


class ExpertParallel(Layer):
    """`moe` over `experts` in all, of which `ffn` holds this rank's `local_experts`.

    Every rank of `group` must make the layer together, and call it together, each with its own
    tokens, however few. If one has a bad argument, or they disagree, all raise `nybl.Error`.
    A token goes once to each rank that has any of its experts, and FP32 sums come back.
    """

    def __init__(
        self, ffn: FeedForward, experts: int, group: _Group = None, precision: Precision = "full"
    ) -> None:
        def prepare() -> dict[str, Any]:
            own, shape = local_experts(experts, group), list(ffn.down.shape)
            if len(shape) != 3 or shape[0] != len(own):
                expected = f"this rank's {len(own)} of {experts} experts"
                raise bad_argument(_NAME, "ffn", expected, f"down of shape {shape}")
            Layer.__init__(self, ffn, precision)
            self._own, self._group = own, group
            self._experts_by_rank = _experts_by_rank(experts, group)
            return self._settings()

        _agree(_stance(prepare), group, getattr(getattr(ffn, "down", None), "device", None))

    def _hold(self, ffn: FeedForward) -> None:
        # No buffers: DistributedDataParallel would overwrite them with rank 0's.
        self.ffn = ffn

    def _settings(self) -> dict[str, Any]:
        experts = self._experts_by_rank[-1].stop
        own, shares = local_experts(experts, self._group), _experts_by_rank(experts, self._group)
        if (own, shares) != (self._own, self._experts_by_rank):
            got = f"one made for {self._own}, on {len(self._experts_by_rank)} ranks"
            raise bad_argument(_NAME, "the layer", f"one with this rank's experts, {own}", got)
        fields = {f.name: _outline(getattr(self.ffn, f.name)) for f in dataclasses.fields(self.ffn)}
        return {"experts": experts, "precision": self.precision, **fields}

    def _check(self, x: Tensor, ids: Tensor, weights: Tensor) -> dict[str, Any]:
        for argument, value in (("x", x), ("ids", ids), ("weights", weights)):
            require_tensor(_NAME, argument, value)
        if x.ndim != 2 or ids.ndim != 2 or len(ids) != len(x) or weights.shape != ids.shape:
            got = ", ".join(str(list(part.shape)) for part in (x, ids, weights))
            raise bad_argument(_NAME, "x, ids, weights", "[T, D], [T, top_k], [T, top_k]", got)
        # On no tokens, `moe` raises what it would later raise on only some of the ranks.
        result = moe(x[:0], self.ffn, ids[:0], weights[:0].float(), precision=self.precision)
        call = {"x": x.dtype, "result": result.dtype, "top_k": ids.shape[1]}
        return self._settings() | call

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        with torch.no_grad():
            result = self._run(x, ids, weights)
        if torch.is_grad_enabled():
            forbid_gradient(_NAME, result, x, weights)
        return result

    def _run(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        stance = _stance(lambda: self._check(x, ids, weights))
        if isinstance(stance, str):
            self._exchange_counts(stance, None)
        assert not isinstance(stance, str)
        wanted = torch.stack(
            [((ids >= own.start) & (ids < own.stop)).any(1) for own in self._experts_by_rank]
        )
        tokens = wanted.nonzero()[:, 1]  # In the order of their ranks.
        sent = wanted.sum(1).tolist()
        received = self._exchange_counts(stance, sent)

        # One type on the wire, whichever each rank was given.
        payload = (x, ids.long(), weights.float())
        rows, ids, weights = (self._exchange(part[tokens], sent, received) for part in payload)
        sums = rows.new_empty(rows.shape, dtype=torch.float32)
        # Other ranks' ids fall outside this one's range, and `moe` skips them.
        moe(rows, self.ffn, ids - self._own.start, weights, out=sums, precision=self.precision)

        returned = self._exchange(sums, received, sent)
        total = torch.zeros_like(x, dtype=torch.float32)
        # A rank at a time: no token repeats within one, so the order of additions is fixed.
        for rank_tokens, rank_sums in zip(tokens.split(sent), returned.split(sent), strict=True):
            total.index_add_(0, rank_tokens, rank_sums)
        return total.to(stance["result"])

    def _exchange_counts(self, stance: _Stance, sent: list[int] | None) -> list[int]:
        """A checksum of the stance goes with each count, so agreeing costs no further message."""
        ones, device = [1] * dist.get_world_size(self._group), self.ffn.down.device
        checksum = -1 if isinstance(stance, str) else zlib.crc32(repr(stance).encode())
        header = torch.tensor([(count, checksum) for count in sent or ones], device=device)
        received, checksums = self._exchange(header, ones, ones).T.tolist()
        if checksum < 0 or set(checksums) != {checksum}:
            _agree(stance, self._group, device)
        return list(received)

    def _exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        result = rows.new_empty((sum(received), *rows.shape[1:]))
        dist.all_to_all_single(result, rows.contiguous(), received, sent, group=self._group)
        return result
