"""Parallel training: ``shard_layer`` with the styles of its plans, and ``shard_optimizer``."""

from hpctensor.parallel.layers import shard_layer
from hpctensor.parallel.optimizer import shard_optimizer
from hpctensor.parallel.styles import ColwiseParallel, RowwiseParallel, SequenceParallel, Style

__all__ = [
    "ColwiseParallel", "RowwiseParallel", "SequenceParallel", "Style", "shard_layer",
    "shard_optimizer",
]  # fmt: skip
