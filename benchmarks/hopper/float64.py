"""nybl's operations in float64 torch, on any device. The Python tests use these too."""

import torch
from torch import Tensor

import nybl

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_CODE_VALUES = [*_MAGNITUDES, *(-value for value in _MAGNITUDES)]
_BYTE_VALUES = [(_CODE_VALUES[byte % 16], _CODE_VALUES[byte // 16]) for byte in range(256)]
_SCALE_VALUES = [2.0 ** (byte - 127) for byte in range(255)] + [float("nan")]
_tables: dict[tuple[torch.device, torch.dtype], tuple[Tensor, ...]] = {}

Scaled = nybl.FP8 | nybl.NVFP4 | nybl.INT4
Matrix = Tensor | nybl.MXFP4 | Scaled


def select(matrix: Matrix, index: object) -> Matrix:
    """Indexes any dimensions but the last; of a `Scaled` matrix, the first."""
    if isinstance(matrix, Tensor):
        return matrix[index]
    if isinstance(matrix, Scaled) and isinstance(index, slice):
        start, stop, _ = index.indices(matrix.shape[0])
        return matrix.narrow(0, start, stop - start)
    return matrix._map(lambda tensor: tensor[index])


def spread(per_block: Tensor, shape: tuple[int, ...], block: tuple[int, int]) -> Tensor:
    """Each element's own."""
    rows, columns = (torch.arange(shape[d], device=per_block.device) // block[d] for d in (-2, -1))
    return per_block[..., rows, :][..., columns]


def _nibbles(codes: Tensor) -> Tensor:
    return torch.stack([codes.long() % 16, codes.long() // 16], -1).flatten(-2)


def _decode_scaled(q: Scaled) -> Tensor:
    scales = q.scales.double()
    if isinstance(q, nybl.FP8):
        if q.scales.dtype == torch.uint8:
            scales = scales.new_tensor(_SCALE_VALUES)[q.scales.long()]
        return q.values.double() * spread(scales, q.shape, q.block)
    codes = _nibbles(q.codes)
    if isinstance(q, nybl.NVFP4):
        scales = scales * q.global_scale.double()[..., None, None]
        return scales.new_tensor(_CODE_VALUES)[codes] * spread(scales, q.shape, (1, 16))
    block = (1, q.group)
    zeros = 8 if q.zeros is None else spread(q.zeros.long(), q.shape, block)
    return ((codes - zeros) * spread(scales, q.shape, block)).to(q.scales.dtype)


def decode(matrix: Matrix, dtype: torch.dtype = torch.float64) -> Tensor:
    if isinstance(matrix, Tensor):
        return matrix.to(dtype)
    if isinstance(matrix, Scaled):
        return _decode_scaled(matrix).to(dtype)
    key = (matrix.device, dtype)
    if key not in _tables:
        tables = (_BYTE_VALUES, _SCALE_VALUES)
        _tables[key] = tuple(torch.tensor(t, dtype=dtype, device=matrix.device) for t in tables)
    byte_values, scale_values = _tables[key]
    # One table per nibble: looking up single numbers is many times faster than looking up pairs.
    codes = matrix.codes.int()
    values = torch.stack([byte_values[:, nibble][codes] for nibble in (0, 1)], -1).flatten(-2)
    scales = scale_values[matrix.scales.int()].repeat_interleave(32, -1)
    return values.mul_(scales[..., : values.shape[-1]])


def gemm(x: Matrix, w: Matrix, bias: Tensor | None = None) -> Tensor:
    rows = decode(x)
    n, k = w.shape
    step = max(1, 2**27 // max(k, 1))  # At most 1 GiB of decoded weights at a time.
    parts = [rows @ decode(select(w, slice(i, i + step))).T for i in range(0, max(n, 1), step)]
    product = torch.cat(parts, -1)
    return product if bias is None else product + bias.double()


def _part(bias: Tensor | None, expert: object) -> Tensor | None:
    return None if bias is None else bias[expert]


def grouped_gemm(x: Matrix, w: Matrix, groups: Tensor, bias: Tensor | None = None) -> Tensor:
    """`groups` has each row's group; a row whose group is past the last is zero."""
    result = torch.zeros(x.shape[0], w.shape[1], dtype=torch.float64, device=groups.device)
    for group in groups.unique().tolist():
        if group < w.shape[0]:
            rows = groups == group
            result[rows] = gemm(select(x, rows), select(w, group), _part(bias, group))
    return result


def groups_of(rows: Tensor, ends: Tensor) -> Tensor:
    return torch.bucketize(rows, ends.long(), right=True)


def activate(gate: Tensor, up: Tensor, ffn: nybl.FeedForward) -> Tensor:
    if ffn.limit is not None:
        gate, up = gate.clamp(max=ffn.limit), up.clamp(-ffn.limit, ffn.limit)
    return gate * torch.sigmoid(ffn.alpha * gate) * (up + ffn.up_offset)


def swiglu(x: Tensor, ffn: nybl.FeedForward, expert: object = ...) -> Tensor:
    gate = gemm(x, select(ffn.gate, expert), _part(ffn.gate_bias, expert))
    up = gemm(x, select(ffn.up, expert), _part(ffn.up_bias, expert))
    return gemm(activate(gate, up, ffn), select(ffn.down, expert), _part(ffn.down_bias, expert))


def moe(x: Tensor, ffn: nybl.FeedForward, ids: Tensor, weights: Tensor) -> Tensor:
    result = torch.zeros_like(x, dtype=torch.float64)
    for expert in ids.unique().tolist():
        if 0 <= expert < ffn.gate.shape[0]:
            tokens, choices = torch.where(ids == expert)
            outputs = swiglu(x[tokens], ffn, expert)
            result.index_add_(0, tokens, outputs * weights[tokens, choices, None].double())
    return result


def route(logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    """Softmax scoring, normalised."""
    best, ids = logits.double().sort(dim=-1, descending=True, stable=True)
    return ids[:, :top_k], best[:, :top_k].softmax(-1)


def worst_row_error(result: Tensor, expected: Tensor) -> float:
    """The largest ‖result − expected‖ / ‖expected‖ of any row; infinite if there is a NaN."""
    if result.shape != expected.shape:
        raise ValueError(f"expected shape {list(expected.shape)}, got {list(result.shape)}")
    if expected.numel() == 0:
        return 0.0
    difference = (result.double() - expected.double()).norm(dim=-1)
    errors = difference / expected.double().norm(dim=-1).clamp(min=1e-300)
    return errors.nan_to_num(nan=torch.inf, posinf=torch.inf).max().item()
