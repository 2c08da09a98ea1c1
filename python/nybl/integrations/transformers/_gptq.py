"""Rounding with error feedback: each column makes up for the errors of those before it.

This is GPTQ with the scales fixed beforehand, and the columns taken from the largest input to the
smallest. With H = U·Uᵀ for an upper triangular U, column j rounds w_j + Σ e_i · U_ij / U_jj, where
e_i is what column i < j lost. So the Hessian is never inverted.
"""

import torch
from torch import Tensor

from nybl.integrations.transformers._rows import Rows

_PANEL = 32
"""The columns that one matrix product brings up to date."""

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device="cpu")
_BYTE_OF_ONES = {"mxfp4": 0x22, "fp8": 0x38, "nvfp4": 0x22, "int4": 0x99}


def _levels(format: str) -> tuple[Tensor, Tensor]:
    """The values of the codes in rising order, and the codes."""
    if format == "fp8":
        values = torch.arange(256).byte().view(torch.float8_e4m3fn).float()
    else:
        values = torch.arange(16).float() - 8 if format == "int4" else torch.cat([_E2M1, -_E2M1])
    values, codes = values.sort(stable=True)
    return values[values.isfinite()], codes[values.isfinite()].byte()


def _feedback(hessians: Tensor) -> tuple[Tensor, Tensor]:
    """The columns' order, and at [j, i] the share of column i's error that column j takes on."""
    order = hessians.diagonal(dim1=1, dim2=2).argsort(dim=1, stable=True)
    each = torch.arange(len(order), device=order.device)[:, None, None]
    lower, failed = torch.linalg.cholesky_ex(hessians[each, order[:, :, None], order[:, None, :]])
    shares = lower.mT.flip(1, 2)
    shares = shares / shares.diagonal(dim1=1, dim2=2)[..., None]
    shares[failed != 0] = 0  # Inputs that were all zero, or not finite.
    return order.flip(1), shares.contiguous()


def round_with_feedback(floats: Tensor, plain: Rows, hessians: Tensor) -> Tensor:
    """Other codes for `plain`, which is `floats` [B, N, K] rounded. `hessians` is [B, K, K]."""
    format, (codes, *scales) = plain.scheme.format, plain.parts
    levels, codes_of = (table.to(floats.device) for table in _levels(format))
    bounds = (levels[1:] + levels[:-1]) / 2
    ones = Rows(plain.scheme, (torch.full_like(codes, _BYTE_OF_ONES[format]), *scales))

    order, shares = _feedback(hessians)
    each = torch.arange(len(order), device=order.device)[:, None]
    # [B, K, N], so that a column is contiguous. Each is replaced by its error once it is rounded.
    columns = floats.mT.contiguous()[each, order].float()
    steps = ones.values(torch.float32).mT.contiguous()[each, order]
    choices = torch.empty_like(columns, dtype=torch.uint8)
    for start in range(0, columns.shape[1], _PANEL):
        panel = slice(start, start + _PANEL)
        wanted = torch.baddbmm(columns[:, panel], shares[:, panel, :start], columns[:, :start])
        for j, column in enumerate(wanted.split(1, 1), start):
            column = torch.baddbmm(column, shares[:, j, None, start:j], columns[:, start:j])[:, 0]
            level = torch.bucketize((column / steps[:, j]).nan_to_num_(), bounds)
            choices[:, j] = codes_of.take(level)
            columns[:, j].addcmul_(levels.take(level), steps[:, j], value=-1)
    choices = choices[each, order.argsort(1)].mT
    return choices if format == "fp8" else choices[..., ::2] | choices[..., 1::2] << 4
