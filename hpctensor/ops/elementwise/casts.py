"""Copies, casts, the real and imaginary parts, and questions about a tensor's type."""

from typing import Any

import numpy as np

from hpctensor.core.assign import assign, castable
from hpctensor.core.dispatch import apply, lay_out
from hpctensor.core.op import Plan, Pointwise, operator
from hpctensor.core.operands import SCALARS, as_operands, as_tensor, first_tensor
from hpctensor.core.table import FUNCTIONS, SPECIALS
from hpctensor.core.tensor import DTensor, Scalar
from hpctensor.core.views import Alias, alias, read_only, viewable
from hpctensor.layout.spec import DTensorSpec, as_dtype
from hpctensor.ops.elementwise.ufunc import compiles, output
from hpctensor_kernels import Array
from hpctensor_kernels.dtypes import FLOAT32, is_bfloat16, parse_dtype
from hpctensor_kernels.mixed_precision import cast_block, has_quick_cast

__all__ = [
    "astype", "can_cast", "common_type", "copy", "copyto", "finfo", "iinfo", "imag", "iscomplexobj",
    "isdtype", "isrealobj", "isscalar", "issubdtype", "min_scalar_type", "real", "result_type",
]  # fmt: skip


def memory_order(tensor: DTensor, order: str | None) -> tuple[int, ...]:
    """Return the dims, slowest first, that an ``order=`` argument asks for in a copy."""
    letter = "K" if order is None else str(order).upper()
    if letter not in ("C", "F", "A", "K"):
        raise ValueError(f"order must be one of 'C', 'F', 'A', or 'K' (got {order!r})")
    dims = tuple(range(tensor.ndim))
    if letter in "AK" and tensor._view is not None:
        if letter == "K":
            return tensor._geometry.order
        flags = tensor._geometry.phantom().flags
        letter = "F" if flags.f_contiguous and not flags.c_contiguous else "C"
    return dims[::-1] if letter == "F" else dims


@operator("astype")
def CAST(
    x: DTensorSpec, *, dtype: "np.dtype[Any]", order: tuple[int, ...] = (), scalar: bool = False
) -> Plan:
    """Copy a tensor into a dtype and a memory order, by default C."""
    order = order or tuple(range(x.ndim))
    result, empty = x.replace(dtype=dtype), x.mesh.backend.empty
    shape, back = tuple(result.local_shape[dim] for dim in order), np.argsort(order).tolist()

    def kernel(block: Array) -> Array:
        made = empty(shape, dtype).transpose(back)
        made[...] = block
        return made

    def quick(block: Array) -> Array:
        made = cast_block(block.transpose(order), dtype)
        return made.transpose(back) if made.flags.c_contiguous else kernel(made.transpose(back))

    fuses = compiles(x.dtype) and compiles(dtype)
    pointwise = Pointwise((dtype,), lambda value: value) if fuses else None
    run = quick if x.ndim and has_quick_cast(x.dtype, dtype) else kernel
    return Plan(run, result, scalar=scalar, trusted=True, pointwise=pointwise)


CAST.differentiate(x=lambda g: g)
CAST.elementwise = True
CAST.linear_in("x")


def _astype(x: DTensor, dtype: Any, order: str | None, casting: Any, copy: bool) -> DTensor:
    dtype, dims = as_dtype(dtype), memory_order(x, order)
    if casting != "unsafe" and not np.can_cast(x.dtype, dtype, casting):
        raise TypeError(
            f"astype: cannot cast from {x.dtype} to {dtype} according to the rule {casting!r}"
        )
    if not copy and dtype == x.dtype:  # noqa: SIM102
        if order in (None, "K", "A") or x._geometry.phantom().transpose(dims).flags.c_contiguous:
            return x
    scalar = isinstance(x, Scalar)
    if dims == tuple(range(len(dims))) and not scalar:  # The usual case has the shortest key.
        return apply(CAST, castable(x, dtype), dtype=dtype)  # type: ignore[no-any-return]
    return lay_out(apply(CAST, castable(x, dtype), dtype=dtype, order=dims, scalar=scalar), dims)


def astype(x: Any, dtype: Any, /, *, copy: bool = True, device: Any = None) -> DTensor:
    """Return the values as another dtype. Communicates only to move to another ``device``."""
    tensor = as_tensor(x).astype(dtype, copy=copy)
    return tensor if device is None else tensor.to_device(device)


def copy(a: Any, order: str = "K", subok: bool = False) -> DTensor:
    """Return a copy with the same spec. Nothing communicates."""
    result: DTensor = FUNCTIONS["array"](a, order=order)
    return result


def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    """Copy values into a tensor, where a mask holds. The values move to the destination's layout."""
    dst, src = as_operands(output(dst, "copyto"), src)
    probe = (
        np.empty(0, src.dtype) if isinstance(src, DTensor) else getattr(src, "kind", type(src))(1)
    )
    np.copyto(np.empty(0, dst.dtype), probe, casting)
    if where is not True:
        src = FUNCTIONS["where"](
            where, src.astype(dst.dtype) if isinstance(src, DTensor) else src, dst
        )
    assign(dst, src)


def _part(x: DTensor, index: int) -> DTensor:
    x = viewable(x)
    dtype = np.empty(0, x.dtype).real.dtype
    geometry = x._geometry._replace(
        itemsize=dtype.itemsize, offset=x._geometry.offset + index * dtype.itemsize
    )
    part = alias(
        x,
        Alias(
            x.spec.replace(dtype=dtype),
            geometry,
            lambda z: z.imag if index else z.real,
            (_part, index),
        ),
    )
    return part[()] if isinstance(x, Scalar) else part


def real(val: Any) -> Any:
    """Return the real parts, as a view. Nothing communicates."""
    if isinstance(val, SCALARS):
        return val.real
    x = as_tensor(val)
    return _part(x, 0) if x.dtype.kind == "c" else x


def imag(val: Any) -> Any:
    """Return the imaginary parts, as a view. Nothing communicates."""
    if isinstance(val, SCALARS):
        return val.imag
    x = as_tensor(val)
    return _part(x, 1) if x.dtype.kind == "c" else read_only(FUNCTIONS["zeros_like"](x))


SPECIALS["astype"] = _astype


def _type_of(value: Any) -> Any:
    """Return what stands for a value in NumPy's rules of promotion."""
    if isinstance(value, str):
        return parse_dtype(value)
    return value.dtype if isinstance(value, DTensor | np.ndarray) else value


def result_type(*arrays_and_dtypes: Any) -> "np.dtype[Any]":
    """Return the dtype that tensors, dtypes and scalars promote to. Nothing communicates."""
    return np.result_type(*map(_type_of, arrays_and_dtypes))


def common_type(*arrays: Any) -> Any:
    """Return the inexact scalar type that tensors have in common. Nothing communicates."""
    dtypes = [x.dtype for x in arrays]
    if dtypes and all(map(is_bfloat16, dtypes)):
        return dtypes[0].type
    return np.common_type(*(np.empty(0, FLOAT32 if is_bfloat16(d) else d) for d in dtypes))


def min_scalar_type(a: Any, /) -> "np.dtype[Any]":
    """Return the smallest dtype that holds a scalar, or an array's own. Nothing communicates."""
    if isinstance(a, DTensor):
        return a.dtype if a.ndim else np.min_scalar_type(a.numpy())
    return np.min_scalar_type(a)


def can_cast(from_: Any, to: Any, casting: Any = "safe") -> bool:
    """Tell whether a dtype, or a tensor's, casts to another by a rule. Nothing communicates."""
    return np.can_cast(_type_of(from_), parse_dtype(to), casting)


def finfo(dtype: Any) -> Any:
    """Return the limits of a floating-point dtype, or of a tensor's. Nothing communicates."""
    return np.finfo(_type_of(dtype))


def iinfo(int_type: Any) -> Any:
    """Return the limits of an integer dtype, or of a tensor's. Nothing communicates."""
    return np.iinfo(_type_of(int_type))


def isdtype(dtype: Any, kind: Any) -> bool:
    """Tell whether a dtype is of a kind, or of one of several. bfloat16 is "real floating"."""
    if isinstance(kind, tuple):
        return any(isdtype(dtype, one) for one in kind)
    if isinstance(kind, str):
        return np.isdtype(FLOAT32 if _names_bfloat16(dtype) else dtype, kind)
    if _names_bfloat16(dtype) or _names_bfloat16(kind):
        return _names_bfloat16(dtype) and _names_bfloat16(kind)
    return np.isdtype(dtype, kind)


def issubdtype(arg1: Any, arg2: Any) -> bool:
    """Tell whether a dtype is below another in NumPy's hierarchy. bfloat16 is below ``floating``."""
    arg1, arg2 = (parse_dtype(x) if isinstance(x, str) else x for x in (arg1, arg2))
    if _names_bfloat16(arg1) and any(arg2 is x for x in (np.floating, np.inexact, np.number)):
        return True
    return np.issubdtype(arg1, arg2)


def _names_bfloat16(value: Any) -> bool:
    if isinstance(value, np.dtype):
        return is_bfloat16(value)
    return (
        isinstance(value, type) and issubclass(value, np.generic) and value.__name__ == "bfloat16"
    )


def isscalar(element: Any) -> bool:
    """Tell whether a value is a scalar, as the result of a full reduction is. Nothing communicates."""
    return isinstance(element, Scalar) or np.isscalar(element)


def iscomplexobj(x: Any) -> bool:
    """Tell whether the dtype is complex. Nothing communicates."""
    if isinstance(x, list | tuple) and first_tensor(x) is not None:
        return any(map(iscomplexobj, x))
    return result_type(x).kind == "c" if isinstance(x, DTensor) else np.iscomplexobj(x)


def isrealobj(x: Any) -> bool:
    """Tell whether the dtype is not complex. Nothing communicates."""
    return not iscomplexobj(x)
