"""The losses as modules."""

from typing import Any

from hpctensor.core.operands import as_tensor
from hpctensor.core.tensor import DTensor
from hpctensor.nn import functional as F
from hpctensor.nn.module import Module


def _copied(weight: Any) -> DTensor | None:
    return None if weight is None else as_tensor(weight).copy()


class L1Loss(Module):
    """The absolute error."""

    def __init__(self, *, reduction: str = "mean") -> None:
        self.reduction = reduction

    def forward(self, input: Any, target: Any) -> DTensor:
        """See :func:`functional.l1_loss`."""
        return F.l1_loss(input, target, reduction=self.reduction)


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
        self.register_buffer("weight", _copied(weight))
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


class NLLLoss(Module):
    """Minus the log-probability of the right class."""

    weight: DTensor | None

    def __init__(
        self, weight: Any = None, *, ignore_index: int = -100, reduction: str = "mean"
    ) -> None:
        self.register_buffer("weight", _copied(weight))
        self.ignore_index, self.reduction = ignore_index, reduction

    def forward(self, input: Any, target: Any) -> DTensor:
        """See :func:`functional.nll_loss`."""
        return F.nll_loss(
            input, target, self.weight, ignore_index=self.ignore_index, reduction=self.reduction
        )


class BCELoss(Module):
    """The binary cross-entropy of probabilities."""

    weight: DTensor | None

    def __init__(self, weight: Any = None, *, reduction: str = "mean") -> None:
        self.register_buffer("weight", _copied(weight))
        self.reduction = reduction

    def forward(self, input: Any, target: Any) -> DTensor:
        """See :func:`functional.binary_cross_entropy`."""
        return F.binary_cross_entropy(input, target, self.weight, reduction=self.reduction)


class BCEWithLogitsLoss(Module):
    """The binary cross-entropy of logits."""

    weight: DTensor | None
    pos_weight: DTensor | None

    def __init__(
        self, weight: Any = None, *, reduction: str = "mean", pos_weight: Any = None
    ) -> None:
        self.register_buffer("weight", _copied(weight))
        self.register_buffer("pos_weight", _copied(pos_weight))
        self.reduction = reduction

    def forward(self, input: Any, target: Any) -> DTensor:
        """See :func:`functional.binary_cross_entropy_with_logits`."""
        return F.binary_cross_entropy_with_logits(
            input, target, self.weight, reduction=self.reduction, pos_weight=self.pos_weight
        )
