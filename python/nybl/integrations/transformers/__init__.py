"""Runs the feed-forward layers of transformers' models through nybl."""

from nybl.integrations.transformers._accelerate import Report, accelerate
from nybl.integrations.transformers._loading import from_pretrained, load_gpt_oss
from nybl.integrations.transformers._registration import register_with_transformers

__all__ = ["Report", "accelerate", "from_pretrained", "load_gpt_oss", "register_with_transformers"]
