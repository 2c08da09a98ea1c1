"""From files to operands: a module for each container, and one for each layout of tensors."""

from nybl.checkpoints._checkpoint import Checkpoint
from nybl.checkpoints._experts import stack
from nybl.checkpoints._layouts import check_config, from_tensors

__all__ = ["Checkpoint", "check_config", "from_tensors", "stack"]
