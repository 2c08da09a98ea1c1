"""A rank's part of an expert layer: the shapes of its parameters, and what they mean to nybl."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from math import gcd
from typing import Any

import torch
from torch import Tensor

import nybl
from nybl.integrations._serving.choice import Declined, Rows
from nybl.integrations._serving.layouts import WHOLE, Layout, Part

GATE_UP, DOWN = MATRICES = ("w13", "w2")
"""As both engines' parameters begin."""
_FINEST = 32  # The shortest side of a block that nybl takes, in the formats that leave a choice.


@dataclass(frozen=True)
class Shard:
    """Raises `Declined` if nybl cannot take a matrix that is cut in this way."""

    layout: Layout
    rows: Rows
    hidden: int
    width: int
    ranks: int
    """How many shards make up the checkpoint's matrix."""

    def __post_init__(self) -> None:
        for part in self.layout.parts:
            rows, columns = part.block
            if rows == 1 and columns != WHOLE and self.hidden % columns:
                raise Declined(f"a hidden size that splits a block of {columns}")
            for matrix in MATRICES:
                sides = zip(self.block(matrix, part), part.block, strict=True)
                if any(side != stored and side % _FINEST for side, stored in sides):
                    raise Declined(f"shards {self.width} wide, which split a block's scale")

    @property
    def parameters(self) -> dict[str, tuple[str, Part]]:
        pairs = product(self.layout.parts, MATRICES)
        return {f"{matrix}_{part.name}": (matrix, part) for part, matrix in pairs}

    def block(self, matrix: str, part: Part) -> tuple[int, int]:
        """Where a shard would start inside a block, that is cut into equal, smaller ones."""
        rows, columns = part.block
        if self.ranks == 1 and rows != 1:  # FP8's last block may be short.
            return part.block
        if matrix == GATE_UP:
            return rows and gcd(rows, self.width), columns
        return rows, columns and gcd(columns, self.width)

    def size(self, matrix: str, ranks: int = 1) -> tuple[int, int]:
        """Of gate, up or down, over so many ranks."""
        width = self.width * ranks
        return (width, self.hidden) if matrix == GATE_UP else (self.hidden, width)

    def grid(self, matrix: str, part: Part, ranks: int = 1) -> tuple[int, ...]:
        sides = zip(self.size(matrix, ranks), self.block(matrix, part), strict=True)
        return tuple(1 if side == WHOLE else -(-size // side) for size, side in sides)

    def stacked(self, matrix: str) -> int:
        return 2 if matrix == GATE_UP and self.rows != "no gate" else 1

    def split(self, gate_up: Tensor) -> dict[str, Tensor]:
        if self.rows == "no gate":
            return {"up": gate_up}
        if self.rows == "alternate":
            return {"gate": gate_up[:, 0::2], "up": gate_up[:, 1::2]}
        half = gate_up.shape[1] // 2
        return {"gate": gate_up[:, :half], "up": gate_up[:, half:]}

    def operands(self, tensors: Sequence[Tensor]) -> dict[str, Any]:
        """Gate, up and down, from the tensors of `parameters`."""
        operands = {}
        for name, views in self._views(tensors).items():
            fields: dict[str, Any] = {
                part.field: view.reciprocal() if part.divides else view for part, view in views
            }
            if self.layout.operand is nybl.FP8:
                matrix = DOWN if name == "down" else GATE_UP
                sides = zip(
                    self.block(matrix, self.layout.parts[1]), self.size(matrix), strict=True
                )
                fields["block"] = tuple(side or size for side, size in sides)
            operands[name] = self.layout.operand(**fields) if self.layout.operand else fields[""]
        return operands

    def write(self, operands: dict[str, Any], tensors: Sequence[Tensor]) -> None:
        """Undoes `operands`. Nothing drifts: a third reciprocal always equals the first."""
        for name, views in self._views(tensors).items():
            for part, view in views:
                field = getattr(operands[name], part.field).view(view.dtype)
                view.copy_(field.reciprocal() if part.divides else field)

    def _views(self, tensors: Sequence[Tensor]) -> dict[str, list[tuple[Part, Tensor]]]:
        views: dict[str, list[tuple[Part, Tensor]]] = {}
        for (matrix, part), tensor in zip(self.parameters.values(), tensors, strict=True):
            if tensor.dtype in (torch.int8, torch.int32, torch.float8_e8m0fnu):
                tensor = tensor.view(torch.uint8)
            if part.block == (WHOLE, WHOLE):
                tensor = tensor.view(len(tensor), -1, 1)
            pieces = self.split(tensor) if matrix == GATE_UP else {"down": tensor}
            for name, piece in pieces.items():
                view = piece[:, 0, 0] if part.field == "global_scale" else piece
                views.setdefault(name, []).append((part, view))
        return views


def gpt_oss_width(width: int, rank: int, ranks: int) -> int:
    """Its loaders cut between MXFP4 blocks: 2880 over four ranks is 736, 736, 736 and 672."""
    if width % 32:
        raise Declined(f"a width of {width}, which splits a block's scale")
    most = -(-width // 32 // ranks) * 32
    return max(0, min(most, width - rank * most))
