"""An orthonormal basis of a Krylov space, kept as one tensor so that its products are matrix products."""

import math
from typing import Any

import numpy as np

from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec
from hpctensor.layout.split import Split
from hpctensor.ops.contract.products import conjugated, tensordot
from hpctensor.ops.create.creation import empty
from hpctensor.scipy.sparse.linalg.pullback import Product

#: A small array on the host, which is the same on every rank.
Small = np.ndarray[Any, Any]


class Basis:
    """Room for some vectors of one spec, along a first dim that is not sharded.

    With ``B``, they are orthonormal in the inner product ``vdot(x, B(y))``.
    """

    def __init__(self, spec: DTensorSpec, room: int, B: Product | None = None) -> None:
        stacked = spec.replace(splits=[Split.whole(room), *spec.splits])
        self.vectors = empty(stacked.shape, spec.dtype, placements=stacked)
        self._B, self._eps = B, float(np.finfo(spec.dtype).eps)

    def __getitem__(self, index: int) -> DTensor:
        """Return a copy of a vector, which an operator may keep or reshape."""
        vector: DTensor = self.vectors[index].copy()
        return vector

    def components(self, x: DTensor, count: int) -> Small:
        """Return the inner products of the first vectors with ``x``, in one all-reduce."""
        found: Small = tensordot(self.vectors[:count], conjugated(x), x.ndim).numpy().conj()
        return found

    def combination(self, weights: Small, start: int = 0) -> DTensor:
        """Return a weighted sum of the vectors from ``start`` on, or one for each row of weights."""
        part = self.vectors[start : start + weights.shape[-1]]
        return tensordot(weights.astype(part.dtype), part, 1)

    def append(self, count: int, x: DTensor) -> tuple[Small, float]:
        """Orthonormalise ``x`` against the first ``count`` vectors, and store it after them.

        Return its components along them, and the norm of the rest. That is 0 if the rest is only
        rounding, and the stored vector then means nothing. This is classical Gram-Schmidt, twice,
        or more often if the second pass still cancels much.
        """
        new = self.vectors[count]
        new[...] = x
        total, first = np.zeros(count, np.result_type(x.dtype, float)), 0.0
        for turn in range(4):
            # The last of the products is the square of the norm.
            found = self.components(new if self._B is None else self._B(self[count]), count + 1)
            along, square = found[:-1].astype(total.dtype), float(found[-1].real)
            first = first if turn else square
            if not math.isfinite(square):
                return total, math.nan
            if first < 0:
                raise ValueError("the matrix of the inner product is not positive definite")
            if square <= self._eps**2 * first:
                break
            if count:
                new -= self.combination(along)
            total += along
            rest = square - float(np.vdot(along, along).real)
            if (turn or not count) and rest > square / 2:
                new *= 1 / math.sqrt(rest)
                return total, math.sqrt(rest)
        return total, 0.0
