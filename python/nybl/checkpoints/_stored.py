"""What the layouts share: one matrix's tensors, and the settings that describe them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from nybl import FP8, Error

Settings = Mapping[str, Any]
"""The `quantization_config` of a config.json."""

Block = tuple[int, int]

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
HALVES = (torch.bfloat16, torch.float16)
E8M0 = (torch.uint8, getattr(torch, "float8_e8m0fnu", torch.uint8))

# These leave the matrix as it is. nybl never uses a stored scale to round activations.
_BESIDE_THE_MATRIX = frozenset(
    ("bias", "activation_scale", "input_global_scale", "q_scale", "k_scale", "v_scale")
) | {f"{side}_{part}" for side in ("input", "output") for part in ("scale", "zero_point")}


def refuse(name: str, expected: object, got: object) -> Error:
    return Error(f"{name}: expected {expected}, got {got}")


def expect_setting(settings: Settings, key: str, allowed: Sequence[object], usual: object) -> Any:
    """The value of `key`, which is `usual` if it is left out. The case of text does not count."""
    value = settings.get(key, usual)
    plain = value.lower() if isinstance(value, str) else value
    if plain not in allowed:
        raise refuse(f"quantization_config: {key}", " or ".join(map(repr, allowed)), repr(value))
    return plain


def block_setting(settings: Settings, key: str, usual: Block | None = None) -> Block | None:
    match settings.get(key, usual):
        case None:
            return None
        case (int(rows), int(cols)) if rows > 0 and cols > 0 and rows % 32 == cols % 32 == 0:
            return rows, cols
        case other:
            raise refuse(f"quantization_config: {key}", "two multiples of 32", repr(other))


class Stored:
    """Hands out a matrix's tensors. One that nothing asked for may change what the rest mean."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self._unread = set(tensors) - _BESIDE_THE_MATRIX

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def has_only(self, name: str) -> bool:
        return self._unread == {name}

    def take(self, name: str, *types: torch.dtype, rank: int = 0) -> Tensor:
        """The tensor, which has one of `types` and at least `rank` dimensions."""
        if name not in self:
            raise Error(f"{name}: there is no such tensor among {sorted(self._tensors)}")
        self._unread.remove(name)
        tensor = self._tensors[name]
        if not isinstance(tensor, Tensor):
            raise refuse(name, "a tensor", type(tensor))
        if types and tensor.dtype not in types:
            raise refuse(name, " or ".join(map(str, dict.fromkeys(types))), tensor.dtype)
        if tensor.ndim < rank:
            raise refuse(name, f"at least {rank} dimensions", f"shape {list(tensor.shape)}")
        return tensor

    def finish(self) -> None:
        if self._unread:
            names = ", ".join(sorted(self._unread))
            raise Error(f"{names}: not part of any variant that nybl computes")


def expect_shape(name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    if list(tensor.shape) != list(shape):
        raise refuse(name, f"shape {list(shape)}", list(tensor.shape))


def all_equal(tensor: Tensor, expected: Tensor | int) -> bool:
    """The meta device has no values to object to."""
    return tensor.is_meta or bool((tensor == expected).all())


def expect_ordered_groups(name: str, groups: Tensor, k: int, group: int) -> None:
    """`groups` [..., K] has each column's group."""
    expect_shape(name, groups, [*groups.shape[:-1], k])
    if not all_equal(groups, torch.arange(k, device=groups.device) // group):
        raise refuse(name, f"runs of {group} columns in order", "groups that were reordered")


def one_for_each(name: str, scale: Tensor, leading: Sequence[int]) -> Tensor:
    """A scale for each matrix, from one that they share or from one each."""
    if scale.numel() == 1:
        return scale.reshape(()).expand(tuple(leading))
    expect_shape(name, scale, [*leading, *[1] * (scale.ndim - len(leading))])
    return scale.reshape(tuple(leading))


def fp8_from(values: Tensor, name: str, scales: Tensor, blocks: Iterable[Block]) -> FP8:
    """With whichever of `blocks` the scales' shape fits. Two that fit are an error."""
    *leading, n, k = values.shape
    scales = scales.float() if scales.dtype in HALVES else scales
    found: dict[Block, FP8] = {}
    shapes = []
    for rows, cols in blocks:
        grid = [*leading, -(-n // rows), -(-k // cols)]
        shapes.append(grid)
        if (rows, cols) == whole(values) and scales.numel() in (1, math.prod(leading)):
            fitted = one_for_each(name, scales, leading)[..., None, None].expand(grid)
        elif _is_same_grid(scales.shape, grid):
            fitted = scales.reshape(grid)
        else:
            continue
        found.setdefault((min(rows, n), min(cols, k)), FP8(values, fitted, (rows, cols)))
    if len(found) > 1:
        raise refuse(name, "a shape that fits one of the config's blocks", f"{list(found)} alike")
    if not found:
        expected = " or ".join(f"shape {shape}" for shape in shapes) or "FP8 in the config"
        raise refuse(name, expected, f"shape {list(scales.shape)}")
    return next(iter(found.values()))


def whole(values: Tensor) -> Block:
    return max(values.shape[-2], 1), max(values.shape[-1], 1)


def one_row(values: Tensor) -> Block:
    return 1, max(values.shape[-1], 1)


def _is_same_grid(shape: Sequence[int], grid: list[int]) -> bool:
    """Writers add and drop dimensions of 1."""
    if len(shape) == len(grid):
        return list(shape) == grid
    return [size for size in shape if size != 1] == [size for size in grid if size != 1]
