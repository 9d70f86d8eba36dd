"""The operator of a diagonal matrix, which ``cg`` fuses with its vector work if it is the preconditioner."""

from typing import Any

from hpctensor.core.tensor import DTensor
from hpctensor.ops.contract.products import conjugated
from hpctensor.scipy.sparse.linalg.operator import LinearOperator


class Diagonal(LinearOperator):
    """Multiplies each element of a vector or a field by its ``scale``."""

    def __init__(self, scale: DTensor) -> None:
        super().__init__(scale.dtype, (scale.shape, scale.shape))
        self.scale, self.mesh = scale, scale.mesh

    def _matvec(self, x: DTensor) -> Any:
        return self.scale * x

    def _matmat(self, X: DTensor) -> Any:
        return self.scale[..., None] * X

    def _adjoint(self) -> LinearOperator:
        return Diagonal(conjugated(self.scale))
