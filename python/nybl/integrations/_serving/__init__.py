"""What the plug-ins for vLLM and SGLang share. Nothing here imports an engine."""

from nybl.integrations._serving.choice import (
    BLOCK,
    Activation,
    Declined,
    check_device,
    chosen_precision,
    decline_if,
    mxfp4_shard_width,
    require_parameters,
    summary,
)
from nybl.integrations._serving.experts import Experts, Names, PackedExperts

__all__ = [
    "BLOCK",
    "Activation",
    "Declined",
    "Experts",
    "Names",
    "PackedExperts",
    "check_device",
    "chosen_precision",
    "decline_if",
    "mxfp4_shard_width",
    "require_parameters",
    "summary",
]
