"""The losses as modules."""

from typing import Any

from hpctensor.core.operands import as_tensor
from hpctensor.core.tensor import DTensor
from hpctensor.nn import functional as F
from hpctensor.nn.module import Module


class MSELoss(Module):
    """The squared error."""

    def __init__(self, *, reduction: str = "mean") -> None:
        self.reduction = reduction

    def forward(self, input: Any, target: Any) -> DTensor:
        """See :func:`functional.mse_loss`."""
        return F.mse_loss(input, target, reduction=self.reduction)


class CrossEntropyLoss(Module):
    """The cross-entropy of scores with classes or probabilities."""

    weight: DTensor | None

    def __init__(
        self,
        weight: Any = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        self.register_buffer("weight", None if weight is None else as_tensor(weight).copy())
        self.ignore_index, self.reduction = ignore_index, reduction
        self.label_smoothing = label_smoothing

    def forward(self, input: Any, target: Any) -> DTensor:
        """See :func:`functional.cross_entropy`."""
        return F.cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )
