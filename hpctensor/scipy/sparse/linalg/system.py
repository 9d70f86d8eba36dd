"""What the Krylov methods work on: vectors in one layout, their products, and a linear system."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from hpctensor.core.dispatch import settle
from hpctensor.core.tensor import DTensor
from hpctensor.jit import jit
from hpctensor.layout.spec import DTensorSpec
from hpctensor.ops.create.creation import zeros
from hpctensor.scipy.sparse.linalg.operator import LinearOperator, shaped
from hpctensor.scipy.sparse.linalg.pullback import Product
from hpctensor_kernels.dtypes import parse_dtype


@jit
def inner(x: DTensor, y: DTensor) -> Any:
    """Return the inner product, conjugating ``x``. Unlike ``vdot``, it sums in double precision."""
    return (x.conj() * y).sum()


def root(square: DTensor) -> float:
    """Return a norm, given the inner product of a vector with itself."""
    return math.sqrt(square.item().real)


def norm(x: DTensor) -> float:
    """Return the 2-norm of all the elements."""
    return root(inner(x, x))


def working_dtype(*dtypes: Any) -> "np.dtype[Any]":
    """Return the dtype that SciPy's solvers work in: integers and halves count as doubles."""
    found = [parse_dtype(dtype) for dtype in dtypes if dtype is not None]
    usual = (d if d.char in "fdFD" else complex if d.kind == "c" else float for d in found)
    return np.result_type(*usual)


def vector_for(A: LinearOperator, x: DTensor, function: str, name: str) -> DTensor:
    """Check that a tensor is a field of the operator's shape, a vector or a column, and flatten a column."""
    n = A.shape[1]
    if x.shape not in (A.input_shape, (n,), (n, 1)):
        advice = f": for fields, give LinearOperator the shape ({name}.shape, {name}.shape)"
        raise ValueError(
            f"{function}: A takes shape {A.input_shape}, but {name} has shape {x.shape}"
            + advice * (x.size == n)
        )
    return x if x.shape == A.input_shape else shaped(x, (n,))


def layout_of(A: LinearOperator, start: DTensorSpec) -> DTensorSpec:
    """Return the layout that an operator gives its products, found by one product with zeros."""
    spec = start.replace(partial=())
    image = shaped(
        A.matvec(shaped(zeros(spec.shape, spec.dtype, placements=spec), A.input_shape)), spec.shape
    )
    # An operator may have been declared real, or not at all, and yet give complex values.
    dtype = np.result_type(spec.dtype, 1j) if image.dtype.kind == "c" else spec.dtype
    return image.spec.replace(dtype=dtype, partial=())


def placed(x: DTensor, spec: DTensorSpec) -> DTensor:
    """Return a new tensor with the values of ``x`` and exactly this spec."""
    return shaped(x, spec.shape).astype(spec.dtype, copy=False).reshard(spec)


def product_in(A: LinearOperator, spec: DTensorSpec) -> Product:
    """Return ``A.matvec`` for vectors of one spec. Its result is valid only until the next product."""

    def product(x: DTensor) -> DTensor:
        y = A.matvec(shaped(x, A.input_shape))
        if y.spec is spec:
            return y
        if y.dtype.kind == "c" != spec.dtype.kind:
            raise TypeError(f"{A!r} gave complex values in a real problem: make A or b complex")
        settle(y)
        y = shaped(y, spec.shape)
        return y if y.spec is spec else placed(y, spec)

    return product


@dataclass
class System:
    """``A @ x == b``, on vectors of one spec. ``x`` is the start, which a method updates in place."""

    A: Product
    #: The preconditioner, if there is one.
    M: Product | None
    #: It may be the caller's own tensor.
    b: DTensor
    x: DTensor
    starts_at_zero: bool
    rtol: float
    atol: float
    maxiter: int
    #: If the preconditioner only multiplies each element: by what.
    scale: DTensor | None = None
    #: Set by a method that reports success for an ``x`` that is not a solution.
    is_unsolved: bool = False

    def __post_init__(self) -> None:
        self.b_norm = norm(self.b)
        #: The norm of the residual at which to stop.
        self.goal = max(self.atol, self.rtol * self.b_norm)
        self.eps = float(np.finfo(self.b.dtype).eps)

    def residual(self) -> DTensor:
        """Return the residual of the start, as a new tensor."""
        return (
            self.b.copy() if self.starts_at_zero else placed(self.b - self.A(self.x), self.b.spec)
        )

    def precondition(self, r: DTensor) -> DTensor:
        """Apply the preconditioner. The result may be ``r``, or a buffer that is used again."""
        return r if self.M is None else self.M(r)


#: Iterates on a system whose ``b`` is not zero, and returns SciPy's ``info``.
Method = Callable[[System], int]
Callback = Callable[[Any], object] | None
