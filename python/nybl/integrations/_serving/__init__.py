"""What the plug-ins for vLLM and SGLang share. Nothing here imports an engine."""

from nybl.integrations._serving import layouts
from nybl.integrations._serving.choice import (
    Activation,
    Declined,
    check_device,
    chosen_precision,
    decline_if,
    require_parameters,
    summary,
)
from nybl.integrations._serving.experts import Experts, experts_for
from nybl.integrations._serving.layouts import Layout
from nybl.integrations._serving.parameters import create_biases, create_parameters
from nybl.integrations._serving.shard import Shard, gpt_oss_width

__all__ = [
    "Activation",
    "Declined",
    "Experts",
    "Layout",
    "Shard",
    "check_device",
    "chosen_precision",
    "create_biases",
    "create_parameters",
    "decline_if",
    "experts_for",
    "gpt_oss_width",
    "layouts",
    "require_parameters",
    "summary",
]
