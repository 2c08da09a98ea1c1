"""From files to operands: a module for each container, and one for each layout of tensors."""

from nybl.checkpoints._checkpoint import Checkpoint

__all__ = ["Checkpoint"]
