import float64
import torch

import nybl

WEIGHT_TYPES = [torch.bfloat16, "mxfp4"]


def assert_rows_close(result, expected, tolerance):
    error = float64.worst_row_error(result, expected)
    assert error <= tolerance


def assert_identical(result, expected):
    if isinstance(expected, (nybl.MXFP4, nybl.FP8, nybl.NVFP4, nybl.INT4)):
        assert type(result) is type(expected)
        for field in expected.__match_args__:
            assert_identical(getattr(result, field), getattr(expected, field))
    elif isinstance(expected, (list, tuple)):
        for pair in zip(result, expected, strict=True):
            assert_identical(*pair)
    elif expected is None or isinstance(expected, str):
        assert result == expected
    else:
        torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


def poisoned(*shape, device, dtype=torch.float32):
    return torch.full(shape, torch.nan, device=device, dtype=dtype)


def integers(*shape, device, dtype=torch.bfloat16):
    """Small enough for every sum to be exact in any order."""
    return torch.randint(-2, 2, shape, device=device).to(dtype)


def column_major(matrix, padded_rows=None):
    rows, columns = matrix.shape
    storage = matrix.new_full((columns, padded_rows or rows), 255)
    return storage.T[:rows].copy_(matrix)


def shuffle_codes(codes):
    """aiter's order, from its index formula."""
    rows, row_bytes = codes.shape
    n, b = torch.arange(rows)[:, None], torch.arange(row_bytes)
    places = n // 16 * 16 * row_bytes + b // 16 * 256 + n % 16 * 16 + b % 16
    shuffled = codes.new_empty(codes.numel())
    shuffled[places.to(codes.device)] = codes
    return shuffled.view(rows, row_bytes)


def shuffle_scales(scales):
    """aiter's order and padding, from its index formula. The padding is NaN."""
    rows, columns = -(-scales.shape[0] // 256) * 256, -(-scales.shape[1] // 8) * 8
    r, g = torch.arange(scales.shape[0])[:, None], torch.arange(scales.shape[1])
    places = r // 32 * 32 * columns + g // 8 * 256 + g % 4 * 64 + r % 16 * 4
    places += g // 4 % 2 * 2 + r // 16 % 2
    shuffled = scales.new_full((rows * columns,), 255)
    shuffled[places.to(scales.device)] = scales
    return shuffled.view(rows, columns)
