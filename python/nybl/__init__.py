"""MXFP4 and 16-bit kernels for the feed-forward half of language models."""

import torch as _torch  # noqa: F401  (first, so that the library shares torch's OpenMP runtime)

from nybl._C import Error
from nybl._C import version as _version
from nybl._config import Config
from nybl._feed_forward import moe, route, swiglu
from nybl._formats import dequantize, pack, quantize, unpack
from nybl._gemm import gemm, gemm_list, grouped_gemm
from nybl._info import Backend, backends, configs
from nybl._operands import MXFP4, FeedForward, Packed

__version__ = _version()

__all__ = [
    "MXFP4",
    "Backend",
    "Config",
    "Error",
    "FeedForward",
    "Packed",
    "backends",
    "configs",
    "dequantize",
    "gemm",
    "gemm_list",
    "grouped_gemm",
    "moe",
    "pack",
    "quantize",
    "route",
    "swiglu",
    "unpack",
]
