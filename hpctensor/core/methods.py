"""NumPy's operators and methods on a tensor. Each only forwards to the table of functions."""

import operator
from collections.abc import Callable, Sequence
from types import GenericAlias
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from hpctensor.core.state import consuming
from hpctensor.core.table import FUNCTIONS, SPECIALS

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

Axes = int | Sequence[int] | None


class Flags(NamedTuple):
    """The flags that NumPy's global array would have. They are equal on all ranks."""

    c_contiguous: bool
    f_contiguous: bool
    owndata: bool
    writeable: bool

    @property
    def contiguous(self) -> bool:
        """The same as ``c_contiguous``."""
        return self.c_contiguous

    def __getitem__(self, name: Any) -> Any:
        short = {"C": "c_contiguous", "F": "f_contiguous", "O": "owndata", "W": "writeable"}
        if (field := short.get(name, str(name).lower())) not in (*self._fields, "contiguous"):
            raise KeyError(f"unknown flag {name!r}")
        return getattr(self, field)


class _BoundFlags(Flags):
    """A tensor's flags, of which ``writeable`` can be set."""

    tensor: Any

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "writeable":
            raise AttributeError(f"of a tensor's flags only writeable can be set, not {name}")
        self.tensor.setflags(write=value)

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self, "writeable" if name == "W" else name.lower(), value)

    def __reduce__(self) -> Any:
        return Flags, tuple(self)

    def __repr__(self) -> str:
        return repr(Flags(*self))


def _binary(name: str) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        return SPECIALS[name](self, other)

    method.__name__ = f"__{name}__"
    return method


def _arithmetic(name: str) -> tuple[Callable[[Any, Any], Any], ...]:
    """Return the plain, the reflected and the in-place form of an operator."""

    def reflected(self: Any, other: Any) -> Any:
        return SPECIALS[name](other, self)

    return _binary(name), reflected, _binary(f"i{name}")


def _method(name: str) -> Callable[..., Any]:
    """Return a method that takes the arguments of the function ``name``."""

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return FUNCTIONS[name](self, *args, **kwargs)

    method.__name__, method.__doc__ = name, f"See :func:`hpctensor.{name}`."
    return method


def _reduction(name: str) -> Callable[..., Any]:
    """Like ``_method``, for a function that is ``consuming``."""

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return FUNCTIONS[name].__wrapped__(self, *args, **kwargs)

    method.__name__, method.__doc__ = name, f"See :func:`hpctensor.{name}`."
    return consuming(method)


class ArrayMethods:
    """The part of DTensor that has NumPy's names."""

    __slots__ = ()

    def __class_getitem__(cls, item: Any) -> GenericAlias:
        """Let annotations such as ``np.ndarray[Any, np.dtype[np.float64]]`` be evaluated."""
        return GenericAlias(cls, item)

    __add__, __radd__, __iadd__ = _arithmetic("add")
    __sub__, __rsub__, __isub__ = _arithmetic("sub")
    __mul__, __rmul__, __imul__ = _arithmetic("mul")
    __truediv__, __rtruediv__, __itruediv__ = _arithmetic("truediv")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _arithmetic("floordiv")
    __mod__, __rmod__, __imod__ = _arithmetic("mod")
    __pow__, __rpow__, __ipow__ = _arithmetic("pow")
    __matmul__, __rmatmul__, __imatmul__ = _arithmetic("matmul")
    __and__, __rand__, __iand__ = _arithmetic("and")
    __or__, __ror__, __ior__ = _arithmetic("or")
    __xor__, __rxor__, __ixor__ = _arithmetic("xor")
    __lshift__, __rlshift__, __ilshift__ = _arithmetic("lshift")
    __rshift__, __rrshift__, __irshift__ = _arithmetic("rshift")
    __divmod__, __rdivmod__ = _arithmetic("divmod")[:2]
    __lt__, __le__, __gt__, __ge__ = map(_binary, ("lt", "le", "gt", "ge"))
    __eq__, __ne__ = _binary("eq"), _binary("ne")
    __neg__, __pos__ = _method("negative"), _method("positive")
    __abs__, __invert__ = _method("absolute"), _method("invert")
    __getitem__ = _binary("getitem")

    all, any = _reduction("all"), _reduction("any")
    argmax, argmin = _method("argmax"), _method("argmin")
    max, min, prod = _reduction("max"), _reduction("min"), _reduction("prod")
    sum = _method("sum")  # The reductions put their fast path here.
    mean, std, var = _reduction("mean"), _method("std"), _method("var")
    clip, round = _method("clip"), _method("round")
    conj, conjugate = _method("conj"), _method("conjugate")
    dot, ravel = _method("dot"), _method("ravel")
    squeeze, swapaxes = _method("squeeze"), _method("swapaxes")
    take, put, choose = _method("take"), _method("put"), _method("choose")
    nonzero, repeat = _method("nonzero"), _method("repeat")
    argsort, argpartition = _method("argsort"), _method("argpartition")
    cumsum, cumprod = _method("cumsum"), _method("cumprod")
    searchsorted = _method("searchsorted")
    diagonal, trace = _method("diagonal"), _method("trace")

    def __setitem__(self, index: Any, value: Any) -> None:
        SPECIALS["setitem"](self, index, value)

    def astype(
        self,
        dtype: "DTypeLike",
        order: str = "K",
        casting: str = "unsafe",
        subok: bool = True,
        copy: bool = True,
    ) -> Self:
        """Return the values as another dtype. Nothing communicates."""
        result: Self = SPECIALS["astype"](self, dtype, order, casting, copy)
        return result

    def compress(self, condition: Any, axis: int | None = None, out: Any = None) -> Any:
        """See :func:`hpctensor.compress`."""
        return FUNCTIONS["compress"](condition, self, axis, out)

    def sort(self, axis: int = -1, *args: Any, **kwargs: Any) -> None:
        """Sort in place. See :func:`hpctensor.sort`."""
        SPECIALS["sort in place"](self, axis, *args, **kwargs)

    def partition(self, kth: Any, axis: int = -1, *args: Any, **kwargs: Any) -> None:
        """Partition in place. See :func:`hpctensor.partition`."""
        self[...] = FUNCTIONS["partition"](self, kth, operator.index(axis), *args, **kwargs)

    def copy(self, order: str = "C") -> Self:
        """Return a copy with the same spec. Nothing communicates."""
        return self.astype(self.dtype, order)  # type: ignore[attr-defined]

    def fill(self, value: Any) -> None:
        """Set every element to a scalar."""
        if getattr(value, "ndim", 0) or isinstance(value, Sequence):
            raise ValueError("setting an array element with a sequence: fill takes a scalar")
        self[...] = value

    def flatten(self, order: str = "C") -> Any:
        """Return a 1-D copy."""
        return SPECIALS["flatten"](self, order)

    def reshape(self, *shape: Any, order: str = "C", copy: bool | None = None) -> Any:
        """See :func:`hpctensor.reshape`."""
        return FUNCTIONS["reshape"](self, shape[0] if len(shape) == 1 else shape, order, copy=copy)

    def resize(self, *shape: Any, refcheck: bool = True) -> None:
        """Change the shape and size in place, adding zeros. It communicates as ``reshape`` does."""
        if shape and shape[0] is not None:
            SPECIALS["resize"](self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Any:
        """See :func:`hpctensor.transpose`."""
        return FUNCTIONS["transpose"](self, axes[0] if len(axes) == 1 else axes or None)

    def view(self, dtype: Any = None) -> Any:
        """Return a view of the same bytes, as a dtype of the same size. Nothing communicates."""
        return SPECIALS["view"](self, dtype)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        return SPECIALS["namespace"](self, api_version)

    def __dlpack__(
        self: Any,
        /,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: Any = None,
        copy: bool | None = None,
    ) -> Any:
        if not self.spec.is_replicated:
            raise BufferError(
                f"a tensor with placements {list(self.placements)} is not whole on any one rank, so "
                "DLPack can't describe it: export its .local, or call .numpy() on every rank"
            )
        self.mesh.require_member("exporting through DLPack")
        return self.local.__dlpack__(
            stream=stream, max_version=max_version, dl_device=dl_device, copy=copy
        )

    def __dlpack_device__(self: Any) -> Any:
        return self.mesh.backend.empty((0,), self.dtype).__dlpack_device__()

    @property
    def flags(self: Any) -> Flags:
        """Whether the global array is contiguous, owns its memory, and can be written."""
        layout = self._geometry.phantom().flags
        owns = self.base is None
        flags = _BoundFlags(layout.c_contiguous, layout.f_contiguous, owns, self._writeable)
        vars(flags)["tensor"] = self
        return flags

    def setflags(self, write: bool | None = None, align: Any = None, uic: Any = None) -> None:
        """Forbid writes through this tensor and its later views, or allow them again."""
        if uic or (align is not None and not align):
            raise ValueError("setflags: a tensor is always aligned, and never a write-back copy")
        if write is not None:
            SPECIALS["set writeable"](self, bool(write))

    @property
    def flat(self) -> Any:
        """The elements in row-major order, to index, assign to or iterate over."""
        return SPECIALS["flat"](self)

    @flat.setter
    def flat(self, value: Any) -> None:
        self.flat[:] = value

    @property
    def T(self) -> Any:
        """The view with all dims reversed."""
        return FUNCTIONS["transpose"](self)

    @property
    def mT(self) -> Any:
        """The view with the last two dims exchanged."""
        return FUNCTIONS["matrix_transpose"](self)

    @property
    def real(self) -> Any:
        """The real parts, as a view."""
        return FUNCTIONS["real"](self)

    @real.setter
    def real(self, value: Any) -> None:
        self.real[...] = value

    @property
    def imag(self) -> Any:
        """The imaginary parts, as a view."""
        return FUNCTIONS["imag"](self)

    @imag.setter
    def imag(self, value: Any) -> None:
        self.imag[...] = value
