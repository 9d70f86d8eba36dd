"""Layers that resize images."""

from typing import Any

from hpctensor.core.tensor import DTensor
from hpctensor.nn import functional as F
from hpctensor.nn.module import Module


class Upsample(Module):
    """Resizes the dims after the second."""

    _shown = ("size", "scale_factor", "mode")

    def __init__(
        self,
        size: Any = None,
        scale_factor: Any = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
    ) -> None:
        self.size, self.scale_factor = size, scale_factor
        self.mode, self.align_corners = mode, align_corners

    def forward(self, input: Any) -> DTensor:
        """See :func:`functional.interpolate`."""
        return F.interpolate(input, self.size, self.scale_factor, self.mode, self.align_corners)
