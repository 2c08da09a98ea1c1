"""4-, 8- and 16-bit kernels for the feed-forward half of language models."""

import torch as _torch  # noqa: F401  (first, so that the library shares torch's OpenMP runtime)

from nybl._C import Error
from nybl._C import version as _version
from nybl._config import Config, clear_tuning, load_tuning
from nybl._feed_forward import moe, route, swiglu
from nybl._formats import Packed, pack, packed_size, unpack
from nybl._gemm import gemm, gemm_list, grouped_gemm
from nybl._info import Backend, Step, backends, configs, explain
from nybl._operands import MXFP4, FeedForward
from nybl._quantize import dequantize, quantize
from nybl._scaled import FP8, INT4, NVFP4
from nybl.checkpoints import Checkpoint
from nybl.integrations.transformers import Report, accelerate, from_pretrained, load_gpt_oss
from nybl.integrations.transformers import register_with_transformers as _register_with_transformers

__version__ = _version()
_register_with_transformers()

__all__ = [
    "FP8",
    "INT4",
    "MXFP4",
    "NVFP4",
    "Backend",
    "Checkpoint",
    "Config",
    "Error",
    "FeedForward",
    "Packed",
    "Report",
    "Step",
    "accelerate",
    "backends",
    "clear_tuning",
    "configs",
    "dequantize",
    "explain",
    "from_pretrained",
    "gemm",
    "gemm_list",
    "grouped_gemm",
    "load_gpt_oss",
    "load_tuning",
    "moe",
    "pack",
    "packed_size",
    "quantize",
    "route",
    "swiglu",
    "unpack",
]
