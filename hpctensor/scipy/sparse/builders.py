"""The formats for filling a matrix one element at a time. Every rank holds all of SciPy's own.

A Python loop over elements is serial anyway, and this way it sends nothing. Whatever else is asked
of such a matrix is done by its ``tocsr()``, which shards it.
"""

import operator
from collections.abc import Callable
from typing import Any, ClassVar

import scipy.sparse

from hpctensor.autograd.tape import wanted
from hpctensor.comm.mesh import ProcessMesh, default_mesh
from hpctensor.core.operands import SCALARS, as_tensor, first_tensor
from hpctensor.core.tensor import DTensor
from hpctensor.scipy.sparse.formats import (
    CLASSES,
    Storage,
    register,
    sparray,
    spmatrix,
    warn_if_large,
)
from hpctensor.scipy.sparse.matrix import Matrix
from hpctensor.scipy.unsupported import refuse

#: What is left to SciPy's matrix, since it only describes it or changes it in place.
_SERIAL = frozenset({
    "data", "dtype", "get", "items", "keys", "ndim", "nnz", "resize", "rows", "shape", "size", "values",
})  # fmt: skip
#: With a scalar these keep the format, since a loop often goes on to fill their result.
_SCALINGS = "__mul__", "__rmul__", "__truediv__"


class _Builder:
    format: ClassVar[str]
    __array_priority__ = Matrix.__array_priority__

    def __init__(
        self,
        arg1: Any,
        shape: Any = None,
        dtype: Any = None,
        copy: bool = False,
        *,
        mesh: ProcessMesh | None = None,
    ) -> None:
        self.mesh = mesh or getattr(arg1, "mesh", None) or default_mesh()
        kind = getattr(scipy.sparse, type(self).__name__)
        self._serial = kind(self._whole(arg1), shape, dtype, copy)

    def _whole(self, value: Any) -> Any:
        """Return a value as SciPy takes it, gathering what is sharded."""
        if isinstance(value, tuple):
            return tuple(map(self._whole, value))
        if isinstance(value, _Builder):
            return value._serial
        if isinstance(value, Storage):
            data = value._stored.data
        elif first_tensor(value) is not None:
            data = value = as_tensor(value)
        else:
            return value
        if wanted(data):
            refuse(type(self).__name__, "a gradient", "assemble a coo_array from triplets")
        if not data.spec.is_replicated:
            warn_if_large(
                type(self).__name__, data.nbytes, data.mesh, "assign to a csr_array instead"
            )
        return value.numpy()[()] if isinstance(value, DTensor) else value.scipy()

    def _wrapped(self, result: Any) -> Any:
        if not scipy.sparse.issparse(result) or result.ndim != 2:
            return result
        return CLASSES[result.format, isinstance(self, spmatrix)](result, mesh=self.mesh)

    def __getitem__(self, key: Any) -> Any:
        return self._wrapped(self._serial[self._whole(key)])

    def __setitem__(self, key: Any, value: Any) -> None:
        self._serial[self._whole(key)] = self._whole(value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SERIAL:
            setattr(self._serial, name, value)
        else:
            super().__setattr__(name, value)

    def __neg__(self) -> Any:
        return self._wrapped(-self._serial)

    def __iadd__(self, other: Any) -> Any:
        return self._updated(operator.iadd, other)

    def __isub__(self, other: Any) -> Any:
        return self._updated(operator.isub, other)

    def _updated(self, update: Callable[[Any, Any], Any], other: Any) -> Any:
        """SciPy adds to a "lil" matrix in place, and makes a new one for "dok"."""
        if self.format != "lil":
            return NotImplemented
        update(self._serial, self._whole(other))
        return self

    def __imul__(self, other: Any) -> Any:
        if not isinstance(factor := self._whole(other), SCALARS):
            return NotImplemented
        self._serial *= factor
        return self

    def __itruediv__(self, other: Any) -> Any:
        self._serial /= self._whole(other)
        return self

    def setdiag(self, values: Any, k: int = 0) -> None:
        """Write a diagonal."""
        self._serial.setdiag(self._whole(values), k)

    def copy(self) -> Any:
        """Return a copy."""
        return self._wrapped(self._serial.copy())

    def asformat(self, format: str | None, copy: bool = False) -> Any:
        """Return the matrix in a format."""
        if format in (None, self.format):
            return self.copy() if copy else self
        return self.tocsr().asformat(format)

    def tocsr(self, copy: bool = False) -> Any:
        """Return the matrix with its rows sharded. Collective."""
        return self._wrapped(self._serial.tocsr())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        if name == f"to{self.format}":
            return lambda copy=False: self.asformat(None, copy)
        return getattr(self._serial if name in _SERIAL else self.tocsr(), name)

    def __repr__(self) -> str:
        return (
            f"<{type(self).__name__} of dtype {self.dtype} and shape {self.shape}, on every rank>"
        )


def _is_constant(x: Any) -> bool:
    return isinstance(x, SCALARS) or (isinstance(x, DTensor) and not x.ndim and not wanted(x))


def _sharded(name: str) -> Callable[..., Any]:
    def method(self: _Builder, *others: Any) -> Any:
        if name in _SCALINGS and _is_constant(others[0]):
            return self._wrapped(getattr(self._serial, name)(self._whole(others[0])))
        return getattr(self.tocsr(), name)(*others)

    return method


for _name in (
    "abs", "add", "eq", "ge", "gt", "le", "len", "lt", "matmul", "mul", "ne", "pow", "radd",
    "rmatmul", "rmul", "rsub", "sub", "truediv",
):  # fmt: skip
    setattr(_Builder, f"__{_name}__", _sharded(f"__{_name}__"))


@register
class lil_array(_Builder, sparray):
    """SciPy's list of lists, whole on every rank, for loops over elements. ``tocsr()`` shards it."""

    format = "lil"


@register
class dok_array(_Builder, sparray):
    """The same for SciPy's dictionary of keys."""

    format = "dok"


@register
class lil_matrix(_Builder, spmatrix):
    """As ``lil_array``, but ``*`` is the matrix product."""

    format = "lil"


@register
class dok_matrix(_Builder, spmatrix):
    """The same for ``dok_array``."""

    format = "dok"
