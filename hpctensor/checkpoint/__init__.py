"""Checkpoints: nested state as .npy files and a JSON manifest, which load on any number of ranks."""

from hpctensor.checkpoint.loading import load
from hpctensor.checkpoint.manifest import CheckpointError, describe
from hpctensor.checkpoint.saving import save
from hpctensor.checkpoint.series import Manager

__all__ = ["CheckpointError", "Manager", "describe", "load", "save"]
