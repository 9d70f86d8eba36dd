"""A sparse matrix's operators and methods, with SciPy's meanings. All that compute are collective."""

import operator
from collections.abc import Callable
from typing import Any, NoReturn, Self

import numpy as np
import scipy.sparse

from hpctensor.core.operands import SCALARS, as_tensor, is_operand
from hpctensor.core.table import FUNCTIONS
from hpctensor.core.tensor import DTensor
from hpctensor.ops.create.creation import ones
from hpctensor.scipy.parameters import is_scalar
from hpctensor.scipy.sparse import algebra, indexing, lists, product
from hpctensor.scipy.sparse.algebra import Csr
from hpctensor.scipy.sparse.formats import CLASSES, Storage, canonical, converted, sparray, spmatrix
from hpctensor.scipy.sparse.reading import Stored
from hpctensor.scipy.unsupported import refuse

_DENSE = "it would fill every entry: use .toarray()"


def issparse(x: object) -> bool:
    """Tell whether a value is a sparse matrix, ours or SciPy's. Nothing communicates."""
    return isinstance(x, sparray | spmatrix) or bool(scipy.sparse.issparse(x))


class Matrix(Storage):
    """What the formats share."""

    #: NumPy's arrays and scalars leave their operators to those of a higher priority.
    __array_priority__ = 10.1

    def _sparse(self, other: Any) -> "Matrix":
        if isinstance(other, Matrix) and other.mesh is self.mesh:
            return other
        if getattr(other, "mesh", self.mesh) is not self.mesh:
            raise ValueError(f"the matrices are on different meshes, {self.mesh} and {other.mesh}")
        made: Matrix = CLASSES["csr", False](other, mesh=self.mesh)
        return made

    def _combined(self, function: Callable[..., Any], other: Any) -> Any:
        if self.shape != other.shape:
            raise ValueError(f"matrices of the shapes {self.shape} and {other.shape} don't fit")
        made = algebra.combined(function, self._csr(), self._sparse(other)._csr())
        return self._from(made, other)

    def _elementwise(self, function: Callable[..., Any], other: Any) -> Any:
        """Apply a function whose result is sparse only if it gives zero for a zero."""
        if issparse(other):
            if function(0, 0):
                refuse(function.__name__, "a comparison that is true for two zeros", _DENSE)
            return self._combined(function, other)
        if not is_operand(other):
            return NotImplemented
        if not is_scalar(other):
            return self._dense(function(self.toarray(), as_tensor(other, self.mesh)))
        if function(0, other):
            refuse(function.__name__, f"the scalar {other} beside a sparse matrix", _DENSE)
        pattern, data = self._csr()
        return self._from(algebra.pruned(Csr(pattern, function(data, other))))

    def __add__(self, other: Any) -> Any:
        return self._elementwise(np.add, other)

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        return self._elementwise(np.subtract, other)

    def __rsub__(self, other: Any) -> Any:
        return (-self)._elementwise(np.add, other)

    def maximum(self, other: Any) -> Any:
        """Return the elementwise maximum."""
        return self._elementwise(np.maximum, other)

    def minimum(self, other: Any) -> Any:
        """Return the elementwise minimum."""
        return self._elementwise(np.minimum, other)

    def multiply(self, other: Any) -> Any:
        """Return the elementwise product with a scalar, a sparse matrix, or a dense one that broadcasts."""
        return self._scaled(np.multiply, other)

    def _scaled(self, function: np.ufunc, other: Any) -> Any:
        if is_scalar(other):
            return self._with(function(self._stored.data, other))
        if issparse(other):
            if other.shape == self.shape or 1 not in other.shape:
                return self._combined(function, other)
            other = self._sparse(other).toarray()
        if not is_operand(other):
            return NotImplemented
        dense = FUNCTIONS["atleast_2d"](as_tensor(other, self.mesh))
        if np.broadcast_shapes(dense.shape, self.shape) != self.shape:
            refuse("multiply", "broadcasting a sparse matrix", "use kron")
        triplets, data = self._triplets()
        places = zip((triplets.row, triplets.col), dense.shape, strict=True)
        at = (lists.listed(self.mesh, triplets.entries, x if n != 1 else 0 * x) for x, n in places)
        return self._new(Stored("coo", triplets, function(data, dense[tuple(at)])))

    def __mul__(self, other: Any) -> Any:
        if isinstance(self, spmatrix) and not is_scalar(other):
            return self.__matmul__(other)
        return self.multiply(other)

    def __rmul__(self, other: Any) -> Any:
        if isinstance(self, spmatrix) and not is_scalar(other):
            return self.__rmatmul__(other)
        return self.multiply(other)

    def __truediv__(self, other: Any) -> Any:
        if issparse(other):
            refuse("divide", "dividing by a sparse matrix", _DENSE)
        wide = float if self.dtype.kind != "c" and is_scalar(other) else self.dtype
        return self._with(self._stored.data.astype(wide, copy=False))._scaled(np.divide, other)

    def __imul__(self, other: Any) -> Any:
        if not is_scalar(other):
            return NotImplemented
        self.data *= other
        return self

    def __itruediv__(self, other: Any) -> Any:
        if not is_scalar(other):
            return NotImplemented
        self.data /= other
        return self

    def __neg__(self) -> Self:
        return self._with(-self._stored.data)

    def __abs__(self) -> Self:
        return self._mapped(abs)

    def _mapped(self, function: Callable[[DTensor], Any]) -> Self:
        summed = self._summed()
        return summed._with(function(summed._stored.data))

    def conjugate(self, copy: bool = True) -> Self:
        """Return the complex conjugate."""
        if self.dtype.kind == "c":
            return self._with(self._stored.data.conj())
        return self.copy() if copy else self

    conj = conjugate

    @property
    def real(self) -> Self:
        """The real part."""
        return self._with(self._stored.data.real)

    @property
    def imag(self) -> Self:
        """The imaginary part."""
        return self._with(self._stored.data.imag)

    def power(self, n: Any, dtype: Any = None) -> Self:
        """Return the elementwise power, for a scalar exponent that is not 0."""
        if not is_scalar(n) or not n:
            refuse("power", "an exponent that is 0 or no scalar", _DENSE)
        return self._mapped(lambda data: data.astype(dtype or data.dtype, copy=False) ** n)

    def __pow__(self, n: Any) -> Any:
        if not isinstance(self, spmatrix):
            return self.power(n)
        if self.shape[0] != self.shape[1] or n != int(n) or n < 0:
            raise ValueError(f"a matrix of shape {self.shape} has no power {n}")
        if n > 1:
            half = self ** (n // 2)
            return half @ half @ self if n % 2 else half @ half
        if n:
            return self.copy()
        at = lists.numbers(self.mesh, rows := lists.balanced(self.mesh, self.shape[0]))
        values = lists.laid(ones(self.shape[0], self.dtype, mesh=self.mesh), rows)
        return self._from(algebra.from_parts(self.mesh, self.shape, [(at, at, values)], self.dtype))

    def __matmul__(self, other: Any) -> Any:
        if issparse(other):
            self._require_inner(other.shape)
            return self._from(algebra.product(self._csr(), self._sparse(other)._csr()), other)
        if not is_operand(other):
            return NotImplemented
        x = as_tensor(other, self.mesh)
        self._require_inner(x.shape)
        format, pattern, data = self._stored
        if format == "coo":  # Repeats add up in the result's dtype, in which they may not wrap.
            wide = data.astype(np.result_type(data.dtype, x.dtype), copy=False)
            format, pattern, data = converted(Stored(format, pattern, wide), "csr")
        return product.multiply(pattern, lists.laid(data, pattern.entries), x, format == "csc")

    def _require_inner(self, shape: tuple[int, ...]) -> None:
        if not 1 <= len(shape) <= 2 or shape[0] != self.shape[1]:
            raise ValueError(
                f"matmul: a sparse matrix of shape {self.shape} takes a vector or a matrix with "
                f"{self.shape[1]} rows, not the shape {shape}"
            )

    def __rmatmul__(self, other: Any) -> Any:
        if issparse(other):
            return self._new(self._sparse(other)._stored) @ self
        return (self.T @ as_tensor(other, self.mesh).T).T if is_operand(other) else NotImplemented

    def dot(self, other: Any) -> Any:
        """Return the matrix product, or that with a scalar."""
        return self * other if is_scalar(other) else self @ other

    def sum(self, axis: int | None = None, dtype: Any = None, out: None = None) -> Any:
        """Return the sum of all entries, or of each column or row."""
        if out is not None:
            refuse("sum", "out=", "assign the result")
        if axis is None:
            return self._stored.data.sum(dtype=dtype)
        axis = np.lib.array_utils.normalize_axis_index(axis, 2)
        dtype = np.zeros(0, self.dtype).sum(dtype=dtype).dtype
        matrix = self._with(self._stored.data.astype(dtype, copy=False))
        sums = (matrix if axis else matrix.T) @ ones(self.shape[axis], dtype, mesh=self.mesh)
        return self._dense(sums[:, None] if axis and isinstance(self, spmatrix) else sums)

    def mean(self, axis: int | None = None, dtype: Any = None, out: None = None) -> Any:
        """Return the mean of all elements, or of each column or row."""
        count = self.shape[0] * self.shape[1] if axis is None else self.shape[axis]
        return self._with(self._stored.data / count).sum(axis, dtype, out)

    def max(self, axis: None = None) -> DTensor:
        """Return the largest element."""
        return self._extreme("max", axis)

    def min(self, axis: None = None) -> DTensor:
        """Return the smallest element."""
        return self._extreme("min", axis)

    def _extreme(self, name: str, axis: None) -> DTensor:
        if axis is not None:
            refuse(name, "an axis, which gives a sparse vector,", "use .toarray()")
        data = self._summed()._stored.data
        zeros = {"initial": self.dtype.type(0)} if data.size < self.shape[0] * self.shape[1] else {}
        found: DTensor = getattr(data, name)(**zeros)
        return found

    def count_nonzero(self, axis: int | None = None) -> Any:
        """Return how many elements are not zero, in all or in each column or row."""
        counts = CLASSES["csr", False](self._mapped(lambda data: data != 0)).sum(axis)
        return int(counts) if axis is None else counts

    def nonzero(self) -> tuple[DTensor, DTensor]:
        """Return the rows and the columns of the stored entries that are not zero."""
        matrix = self._new(converted(self._stored, "csr" if self.format == "csc" else self.format))
        matrix = matrix.tocoo()
        keep = matrix.data != 0
        return matrix.row[keep], matrix.col[keep]

    def diagonal(self, k: int = 0) -> DTensor:
        """Return a diagonal."""
        k = operator.index(k)
        return (
            algebra.diagonal(self.T._csr(), -k)
            if self.format == "csc"
            else algebra.diagonal(self._csr(), k)
        )

    def trace(self, offset: int = 0) -> Any:
        """Return the sum of a diagonal."""
        return self.diagonal(offset).sum()

    def setdiag(self, values: Any, k: int = 0) -> None:
        """Write a diagonal, as far as the values reach. A scalar fills it."""
        (m, n), values = self.shape, as_tensor(values, self.mesh)
        if not -m < k < n:
            raise ValueError(f"a matrix of shape {self.shape} has no diagonal {k}")
        count = min(m + k, n - k, m, n, *values.shape[:1])
        at = FUNCTIONS["arange"](count, mesh=self.mesh)
        self[at - min(k, 0), at + max(k, 0)] = values[:count] if values.ndim else values

    def __getitem__(self, index: Any) -> Any:
        key = indexing.parse(index, self.shape, self.mesh)
        integers = [getattr(x, "ndim", 1) == 0 for x in key[:2]]
        if sum(integers) == 1:
            if not isinstance(self, spmatrix):
                refuse("indexing", "a sparse array with one dim", "index with a list, as A[[i], :]")
            key = key._replace(outer=True)
        if key.outer:
            return self._from(indexing.submatrix(self._csr(), key))
        if self.format == "csc":
            found = indexing.elements(self.T._csr(), indexing.Key(key.col, key.row, False))
        else:
            found = indexing.elements(self._csr(), key)
        return type(self)(found) if found.ndim == 2 else self._dense(found)

    def __setitem__(self, index: Any, value: Any) -> None:
        key, mesh, flip = (
            indexing.parse(index, self.shape, self.mesh),
            self.mesh,
            self.format == "csc",
        )
        sparse = issparse(value) and key.outer and value.shape == key.shape
        # All that can fail comes before the first write.
        if sparse:
            triplets, values = self._sparse(value)._summed()._triplets()
            row, col = indexing.mapped(
                key, self.shape, mesh, (triplets.row, triplets.col), triplets.entries
            )
            values = values.astype(self.dtype)
        elif not (key.outer and isinstance(value, SCALARS) and value == 0):
            value = self._sparse(value).toarray() if issparse(value) else value
            row, col, split = indexing.pairs(key, self.shape, mesh)
            values = lists.laid(indexing.spread(value, key, mesh, self.dtype), split)
        else:
            values = None
        format, pattern, data = (
            self._stored if self.format != "coo" else converted(self._stored, "csr")
        )
        # The values stay in the tensor that holds them, unless the pattern has to change.
        a = Csr(pattern, data) if pattern.canonical else canonical(pattern, data)
        if sparse or values is None:
            a.data[
                indexing.cleared(a.pattern, indexing.Key(key.col, key.row, True) if flip else key)
            ] = 0
        if values is not None:
            a = indexing.assigned(a, *((col, row) if flip else (row, col)), values)
        self._stored = converted(Stored(format, *a), self.format)

    def __bool__(self) -> bool:
        if self.shape != (1, 1):
            raise ValueError("the truth value of a matrix with more than one element is ambiguous")
        return self.nnz != 0

    def __len__(self) -> NoReturn:
        raise TypeError("the length of a sparse matrix is ambiguous: use .nnz or .shape[0]")

    def __iter__(self) -> Any:
        return (self[row] for row in range(self.shape[0]))

    def __getattr__(self, name: str) -> NoReturn:
        message = f"{type(self).__name__!r} object has no attribute {name!r}"
        if name[0] != "_" and hasattr(getattr(scipy.sparse, type(self).__name__, None), name):
            message += (
                ". It is SciPy's, but is not supported on distributed matrices: use A.scipy()"
            )
        raise AttributeError(message)


def _comparison(function: np.ufunc) -> Callable[[Matrix, Any], Any]:
    return lambda self, other: self._elementwise(function, other)


def _unary(name: str) -> Callable[[Matrix], Any]:
    return lambda self: self._mapped(getattr(np, name))


for _name, _function in {
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal,
    "gt": np.greater, "ge": np.greater_equal,
}.items():  # fmt: skip
    setattr(Matrix, f"__{_name}__", _comparison(_function))
# The functions that give zero for zero.
for _name in (
    "arcsin", "arcsinh", "arctan", "arctanh", "ceil", "deg2rad", "expm1", "floor", "log1p",
    "rad2deg", "rint", "sign", "sin", "sinh", "sqrt", "tan", "tanh", "trunc",
):  # fmt: skip
    setattr(Matrix, _name, _unary(_name))
