"""LinearOperator: a matrix that is known by its products, with vectors or with fields of any shape."""

import math
import types
import warnings
from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np

from hpctensor.autograd.transforms import no_grad
from hpctensor.comm.mesh import ProcessMesh
from hpctensor.core.operands import as_tensor
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec, as_shape
from hpctensor.layout.split import Shape
from hpctensor.ops.contract.products import conjugated
from hpctensor.ops.create.creation import zeros
from hpctensor.ops.shape.joining import stack
from hpctensor.scipy import sparse
from hpctensor.scipy.parameters import is_scalar
from hpctensor.scipy.sparse.linalg.pullback import Product, Pullback
from hpctensor_kernels.dtypes import parse_dtype


def shaped(x: DTensor, shape: Shape) -> DTensor:
    """Reshape a tensor, unless it has the shape: a view would cost ``ht.jit`` its shortcut."""
    return x if x.shape == shape else x.reshape(shape)


class LinearOperator:
    """A matrix that is known by its products, as in SciPy. Only those products communicate.

    Call it with functions, or subclass it with ``_matvec`` or ``_matmat``, and perhaps ``_rmatvec``
    or ``_adjoint``. The functions get tensors. They must not write to their argument, but may return
    it, or the same buffer each time. Operators combine by ``+``, ``-``, ``*``, ``/``, ``@`` and ``**``.

    Parameters
    ----------
    shape : pair of int, or pair of shapes
        ``(M, N)`` for vectors. With ``(u.shape, u.shape)``, the functions get and return fields of
        that shape, and so do the solvers. The attribute ``shape`` then has their sizes.
    matvec : callable
    rmatvec : callable, optional
        The product with the conjugate transpose. By default it comes from autograd.
    matmat, rmatmat : callable, optional
        Products with several vectors or fields, which are stacked along a last dim.
    dtype : dtype, optional
        By default ``matvec`` is called once, on zeros, to find it.
    mesh : ProcessMesh, optional
        Where vectors are made if no tensor is given. By default, the default mesh.
    """

    ndim = 2
    __array_ufunc__ = None  # So that `array @ operator` comes to __rmatmul__.
    __class_getitem__: Any = classmethod(types.GenericAlias)

    shape: tuple[int, int]
    dtype: Any
    mesh: ProcessMesh | None = None
    # A subclass may set `shape` and `dtype` itself, and never call __init__.
    _fields: tuple[Shape, Shape] | None = None
    _autograd_is_tested = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is LinearOperator:
            return object.__new__(_Functions)
        if cls._matvec is LinearOperator._matvec and cls._matmat is LinearOperator._matmat:
            message = "a LinearOperator subclass should implement _matvec or _matmat"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return object.__new__(cls)

    def __init__(self, dtype: Any, shape: Any) -> None:
        try:
            rows, columns = map(as_shape, shape)
        except (TypeError, ValueError):
            raise ValueError(
                f"invalid shape {shape!r}: it must be (M, N), or for fields (u.shape, u.shape)"
            ) from None
        self.dtype = None if dtype is None else parse_dtype(dtype)
        self.shape = math.prod(rows), math.prod(columns)
        if len(rows) != 1 or len(columns) != 1:
            self._fields = rows, columns

    @property
    def output_shape(self) -> Shape:
        """The shape of the vectors or fields that ``matvec`` returns."""
        return self._fields[0] if self._fields else (self.shape[0],)

    @property
    def input_shape(self) -> Shape:
        """The shape of the vectors or fields that ``matvec`` takes."""
        return self._fields[1] if self._fields else (self.shape[1],)

    def _init_dtype(self) -> None:
        """Find a missing dtype from a product with the dtype that promotes least."""
        if self.dtype is None:
            with no_grad():
                try:
                    self.dtype = self.matvec(zeros(self.input_shape, np.int8, mesh=self.mesh)).dtype
                except (OverflowError, TypeError):  # Such as `y = x.copy(); y *= 0.5`.
                    self.dtype = self.matvec(zeros(self.input_shape, mesh=self.mesh)).dtype

    def _matvec(self, x: DTensor) -> Any:
        return self._matmat(x[..., None])

    def _matmat(self, X: DTensor) -> Any:
        return _by_columns(self.matvec, X)

    def _rmatvec(self, x: DTensor) -> Any:
        if type(self)._adjoint is not LinearOperator._adjoint:
            return self.H.matvec(x)
        if type(self)._rmatmat is not LinearOperator._rmatmat:
            return self._rmatmat(x[..., None])
        return self._from_autograd(x)

    def _rmatmat(self, X: DTensor) -> Any:
        if type(self)._adjoint is not LinearOperator._adjoint:
            return self.H.matmat(X)
        return _by_columns(self.rmatvec, X)

    def _from_autograd(self, y: DTensor) -> DTensor:
        dtype = np.result_type(y.dtype, np.float32 if self.dtype is None else self.dtype, 1.0)
        if y.shape == self.input_shape:
            spec = y.spec.replace(dtype=dtype, partial=())
        else:
            spec = DTensorSpec(y.mesh, None, self.input_shape, dtype)
        pullback = Pullback(self.matvec, spec)
        try:
            # Work on `.local` is invisible to autograd, which would then miss a part in silence.
            if not self._autograd_is_tested and pullback.mismatch(pullback) > pullback.rounding:
                raise NotImplementedError(
                    "autograd sees only a part of matvec, or it is not linear"
                )
            self._autograd_is_tested = True
            result = pullback(y)
        except NotImplementedError as error:
            raise NotImplementedError(f"rmatvec is not defined, and {error}") from None
        return result

    def _multiply(self, function: Product, x: Any, adjoint: bool, several: bool) -> DTensor:
        """Call a product with the shape that it expects. The result is flat if the operand is."""
        x = as_tensor(x, self.mesh)
        shapes = self.input_shape, self.output_shape
        takes, gives = shapes[::-1] if adjoint else shapes
        is_column = x.shape != takes and x.shape == (math.prod(takes), 1)
        given, columns = (x.shape[:-1], x.shape[-1:]) if several or is_column else (x.shape, ())
        if given not in (takes, (math.prod(takes),)):
            raise ValueError(
                f"dimension mismatch: {self!r} takes {'stacks of ' * several}shape {takes}, "
                f"not {x.shape}"
            )
        y = as_tensor(function(shaped(x, takes + columns * several)), x.mesh)
        if y.size != math.prod(gives + columns):
            raise ValueError(f"the product of {self!r} with shape {x.shape} has shape {y.shape}")
        return shaped(y, (gives if given == takes else (math.prod(gives),)) + columns)

    def matvec(self, x: Any) -> DTensor:
        """Multiply a vector, a column or a field."""
        return self._multiply(self._matvec, x, adjoint=False, several=False)

    def rmatvec(self, x: Any) -> DTensor:
        """Multiply a vector, a column or a field by the conjugate transpose."""
        return self._multiply(self._rmatvec, x, adjoint=True, several=False)

    def matmat(self, X: Any) -> DTensor:
        """Multiply a matrix, or fields that are stacked along a last dim."""
        return self._multiply(self._matmat, X, adjoint=False, several=True)

    def rmatmat(self, X: Any) -> DTensor:
        """Do what ``matmat`` does, with the conjugate transpose."""
        return self._multiply(self._rmatmat, X, adjoint=True, several=True)

    def dot(self, x: Any) -> Any:
        """Multiply by a tensor, an operator or a scalar."""
        if isinstance(x, LinearOperator):
            return _product(self, x)
        if is_scalar(x):
            return _scaled(self, x)
        x = as_tensor(x, self.mesh)
        single = x.ndim == 1 or x.shape in (self.input_shape, (self.shape[1], 1))
        return self.matvec(x) if single else self.matmat(x)

    def __call__(self, x: Any) -> Any:
        return self @ x

    def __mul__(self, x: Any) -> Any:
        return self.dot(x)

    def __rmul__(self, x: Any) -> Any:
        if is_scalar(x):
            return _scaled(self, x)
        x = as_tensor(x, self.mesh)
        return self.T.dot(x) if x.shape == self.output_shape or x.ndim != 2 else self.T.dot(x.T).T

    def __matmul__(self, x: Any) -> Any:
        if is_scalar(x):
            raise ValueError("scalar operands are not allowed: use * instead")
        return self * x

    def __rmatmul__(self, x: Any) -> Any:
        if is_scalar(x):
            raise ValueError("scalar operands are not allowed: use * instead")
        return self.__rmul__(x)

    def __truediv__(self, x: Any) -> "LinearOperator":
        if not is_scalar(x):
            raise ValueError("a linear operator can only be divided by a scalar")
        return _scaled(self, 1.0 / x)

    def __pow__(self, p: Any) -> Any:
        return _power(self, p) if is_scalar(p) else NotImplemented

    def __add__(self, x: Any) -> Any:
        return _sum(self, x) if isinstance(x, LinearOperator) else NotImplemented

    def __sub__(self, x: Any) -> Any:
        return _sum(self, -x) if isinstance(x, LinearOperator) else NotImplemented

    def __neg__(self) -> "LinearOperator":
        return _scaled(self, -1)

    def __repr__(self) -> str:
        dtype = "unspecified dtype" if self.dtype is None else f"dtype={self.dtype}"
        name = "LinearOperator" if type(self).__module__ == __name__ else type(self).__name__
        return f"<{self.shape[0]}x{self.shape[1]} {name} with {dtype}>"

    def adjoint(self) -> "LinearOperator":
        """Return the conjugate transpose, which is also ``.H``."""
        return self._adjoint()

    def transpose(self) -> "LinearOperator":
        """Return the transpose, which is also ``.T``."""
        return self._transpose()

    H = property(adjoint)
    T = property(transpose)

    def _adjoint(self) -> "LinearOperator":
        def multiply(x: DTensor, adjoint: bool, several: bool) -> DTensor:
            return _times(self, x, not adjoint, several)

        return _Formula((self.input_shape, self.output_shape), multiply, self)

    def _transpose(self) -> "LinearOperator":
        other = self.H

        def multiply(x: DTensor, adjoint: bool, several: bool) -> DTensor:
            return conjugated(_times(other, conjugated(x), adjoint, several))

        return _Formula((self.input_shape, self.output_shape), multiply, self)


def _by_columns(product: Product, X: DTensor) -> DTensor:
    return stack([product(X[..., i].copy()).copy() for i in range(X.shape[-1])], axis=-1)


def _times(A: LinearOperator, x: DTensor, adjoint: bool, several: bool) -> DTensor:
    """Take one of an operator's four products, of values in any shape that has the right size."""
    x = shaped(x, (A.output_shape if adjoint else A.input_shape) + x.shape[-1:] * several)
    if several:
        return A.rmatmat(x) if adjoint else A.matmat(x)
    return A.rmatvec(x) if adjoint else A.matvec(x)


class _Functions(LinearOperator):
    """What calling ``LinearOperator`` makes."""

    def __init__(
        self,
        shape: Any,
        matvec: Product | None,
        rmatvec: Product | None = None,
        matmat: Product | None = None,
        dtype: Any = None,
        rmatmat: Product | None = None,
        *,
        mesh: ProcessMesh | None = None,
    ) -> None:
        super().__init__(dtype, shape)
        if matvec is None and matmat is None:
            raise TypeError("LinearOperator needs matvec or matmat")
        self.args, self.mesh = (), mesh
        self._forward, self._backward = (matvec, matmat), (rmatvec, rmatmat)
        self._init_dtype()

    def _matvec(self, x: DTensor) -> Any:
        return (self._forward[0] or super()._matvec)(x)

    def _matmat(self, X: DTensor) -> Any:
        return (self._forward[1] or super()._matmat)(X)

    def _rmatvec(self, x: DTensor) -> Any:
        rmatvec, rmatmat = self._backward
        if rmatvec is None and rmatmat is not None:
            return rmatmat(x[..., None])
        return (rmatvec or self._from_autograd)(x)

    def _rmatmat(self, X: DTensor) -> Any:
        return (self._backward[1] or super()._rmatmat)(X)


class _Formula(LinearOperator):
    """An expression in ``args``, all of whose products are ``multiply(x, adjoint, several)``."""

    def __init__(
        self, shape: Any, multiply: Callable[[DTensor, bool, bool], DTensor], *args: Any
    ) -> None:
        dtypes = [getattr(x, "dtype", type(x)) for x in args]
        super().__init__(np.result_type(*dtypes), shape)
        self.args, self._formula = args, multiply
        self.mesh = next(filter(None, [getattr(x, "mesh", None) for x in args]), None)

    def _matvec(self, x: DTensor) -> DTensor:
        return self._formula(x, False, False)

    def _matmat(self, X: DTensor) -> DTensor:
        return self._formula(X, False, True)

    def _rmatvec(self, x: DTensor) -> DTensor:
        return self._formula(x, True, False)

    def _rmatmat(self, X: DTensor) -> DTensor:
        return self._formula(X, True, True)


def common_shape(first: Shape, second: Shape, what: str) -> Shape:
    """Return the shape of the fields that two operators share. A vector fits any of its size."""
    flat = len(first) == 1 or len(second) == 1
    if first != second and not (flat and math.prod(first) == math.prod(second)):
        raise ValueError(f"{what}: shape mismatch between {first} and {second}")
    return second if len(first) == 1 else first


# In these formulas a product is copied if another follows, which may write to the same buffer.
def _sum(A: LinearOperator, B: LinearOperator) -> LinearOperator:
    def multiply(x: DTensor, adjoint: bool, several: bool) -> Any:
        first = _times(A, x, adjoint, several).copy()
        return first + shaped(_times(B, x, adjoint, several), first.shape)

    rows = common_shape(A.output_shape, B.output_shape, f"cannot add {A} and {B}")
    columns = common_shape(A.input_shape, B.input_shape, f"cannot add {A} and {B}")
    return _Formula((rows, columns), multiply, A, B)


def _product(A: LinearOperator, B: LinearOperator) -> LinearOperator:
    def multiply(x: DTensor, adjoint: bool, several: bool) -> DTensor:
        first, second = (A, B) if adjoint else (B, A)
        return _times(second, _times(first, x, adjoint, several).copy(), adjoint, several)

    inner = common_shape(A.input_shape, B.output_shape, f"cannot multiply {A} and {B}")
    # A square matrix beside an operator on fields acts on those fields.
    rows = inner if A.output_shape == A.input_shape else A.output_shape
    columns = inner if B.output_shape == B.input_shape else B.input_shape
    return _Formula((rows, columns), multiply, A, B)


def _scaled(A: LinearOperator, alpha: Any) -> LinearOperator:
    def multiply(x: DTensor, adjoint: bool, several: bool) -> Any:
        return (alpha.conjugate() if adjoint else alpha) * _times(A, x, adjoint, several)

    return _Formula((A.output_shape, A.input_shape), multiply, A, alpha)


def _power(A: LinearOperator, p: Any) -> LinearOperator:
    def multiply(x: DTensor, adjoint: bool, several: bool) -> DTensor:
        for _ in range(p):
            x = _times(A, x, adjoint, several).copy()
        return x if p else x.copy()

    if A.shape[0] != A.shape[1]:
        raise ValueError(f"a power needs a square LinearOperator, not {A!r}")
    if not isinstance(p, Integral) or p < 0:
        raise ValueError(f"the power of a LinearOperator must be an integer from 0, not {p!r}")
    return _Formula((A.output_shape, A.input_shape), multiply, A)


class MatrixOperator(LinearOperator):
    """A dense or sparse matrix ``A``, or anything else that has a shape, a dtype and ``@``."""

    def __init__(self, A: Any) -> None:
        super().__init__(A.dtype, A.shape)
        self.A, self.args, self.mesh = A, (A,), getattr(A, "mesh", None)

    def _matvec(self, x: DTensor) -> Any:
        return self.A @ x

    def _matmat(self, X: DTensor) -> Any:
        return self.A @ X

    def _rmatvec(self, x: DTensor) -> Any:
        if not hasattr(self.A, "T"):
            return self._from_autograd(x) if x.ndim == 1 else _by_columns(self.rmatvec, x)
        return conjugated(as_tensor(self.A.T @ conjugated(x), x.mesh))

    def _rmatmat(self, X: DTensor) -> Any:
        return self._rmatvec(X)

    def _adjoint(self) -> LinearOperator:
        if not hasattr(self.A, "T"):
            return super()._adjoint()
        return MatrixOperator(self.A.T.conj() if self.dtype.kind == "c" else self.A.T)


def aslinearoperator(A: Any) -> LinearOperator:
    """Return a matrix as a LinearOperator. Nothing communicates.

    It may be a tensor, a NumPy array, a sparse matrix, or any object with ``shape`` and either
    ``matvec`` or ``dtype`` and ``@``. Each rank keeps its own rows of a SciPy sparse matrix.
    """
    import scipy.sparse

    if isinstance(A, LinearOperator):
        return A
    if scipy.sparse.issparse(A):
        return MatrixOperator(sparse.csr_array(A))
    if isinstance(A, DTensor | np.ndarray):
        if A.ndim > 2:
            raise ValueError(f"aslinearoperator: a matrix has 2 dims, not shape {A.shape}")
        A = np.asarray(A) if isinstance(A, np.matrix) else A
        return MatrixOperator(A if A.ndim == 2 else A.reshape(1, A.size))
    if hasattr(A, "shape") and hasattr(A, "matvec"):
        names = "rmatvec", "rmatmat", "dtype", "mesh"
        return _Functions(A.shape, A.matvec, **{name: getattr(A, name, None) for name in names})
    if all(hasattr(A, name) for name in ("shape", "dtype", "__matmul__")):
        return MatrixOperator(A)
    raise TypeError(
        f"aslinearoperator: type {type(A).__name__} is not understood"
        + ": wrap a function as LinearOperator((b.shape, b.shape), function)" * callable(A)
    )
