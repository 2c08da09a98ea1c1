"""Operands from tensors in aiter's shuffled order, in whichever shape aiter's callers view them."""

import torch
from torch import Tensor

from nybl import MXFP4
from nybl._errors import bad_argument

BLOCK = 32


def is_on_rocm(tensor: Tensor) -> bool:
    return torch.version.hip is not None and tensor.is_cuda


def as_bytes(operation: str, name: str, tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise bad_argument(operation, name, "a tensor", type(tensor))
    if tensor.element_size() != 1:
        raise bad_argument(operation, name, "a type of one byte", tensor.dtype)
    return tensor.view(torch.uint8)


def with_shuffled_scales(operation: str, name: str, codes: Tensor, scales: Tensor) -> MXFP4:
    """Plain `codes` [R, K/2]. Their scales, which errors call `name`, are copied."""
    rows, row_bytes = codes.shape
    padded = _padded(operation, name, scales, codes)
    # The axes are r/32, g/8, g%4, r%16, g/4%2 and r/16%2, for row r and column g.
    tiles = padded.view(-1, padded.shape[1] // 8, 4, 16, 2, 2)
    plain = tiles.permute(0, 5, 3, 1, 4, 2).reshape(padded.shape)
    return MXFP4(codes, plain[:rows, : -(-2 * row_bytes // BLOCK)])


def shuffled(
    operation: str, names: tuple[str, str], codes: Tensor, scales: Tensor, k: int
) -> MXFP4:
    """Only gfx950 reads this order at full speed, so elsewhere both tensors are copied."""
    codes, row_bytes = as_bytes(operation, names[0], codes), k // 2
    if k == 0 or k % 64 != 0 or codes.numel() % (16 * row_bytes) != 0:
        expected = f"16-row tiles of {row_bytes} bytes a row, a multiple of 32"
        raise bad_argument(operation, names[0], expected, f"shape {list(codes.shape)}")
    if codes.ndim == 2 and codes.shape[1] not in (row_bytes, 16 * row_bytes):
        expected = f"rows of {row_bytes} or {16 * row_bytes} bytes, for K = {k}"
        raise bad_argument(operation, names[0], expected, f"shape {list(codes.shape)}")
    codes = codes.reshape(-1, row_bytes)
    if is_on_rocm(codes):
        return MXFP4(codes, _padded(operation, names[1], scales, codes), preshuffled=True)
    codes = codes.view(-1, row_bytes // 16, 16, 16).transpose(1, 2).reshape(-1, row_bytes)
    return with_shuffled_scales(operation, names[1], codes, scales)


def _padded(operation: str, name: str, scales: Tensor, codes: Tensor) -> Tensor:
    """Shuffled scales in their padded shape. aiter also folds every 32 rows into one."""
    scales = as_bytes(operation, name, scales)
    columns = 8 * max(1, -(-2 * codes.shape[1] // (8 * BLOCK)))
    if scales.numel() % (32 * columns) != 0 or scales.numel() < len(codes) * columns:
        expected = f"{len(codes)} rows, padded to a multiple of 32, of {columns} shuffled scales"
        raise bad_argument(operation, name, expected, f"shape {list(scales.shape)}")
    return scales.reshape(-1, columns)
