"""Parallel training."""

from hpctensor.parallel.optimizer import shard_optimizer

__all__ = ["shard_optimizer"]
