"""Kernels that are written by hand, in Numba's Python. They share the generated kernels' cache."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from hpctensor_kernels.cpu import compiler, trampoline
from hpctensor_kernels.cpu.code import SCALAR_BYTES, VOID, Code
from hpctensor_kernels.cpu.lanes import Lanes

_Dtypes = list["np.dtype[Any]"]


def build(source: str, arrays: Sequence[Any], params: Sequence[Any]) -> Callable[..., None]:
    """Return the function ``kernel`` that a module's source defines, for arguments of these dtypes.

    It gets a pointer for each array, which must be dense, and then the scalars. It can't allocate,
    raise or return anything.
    """
    parts = source, list(map(np.dtype, arrays)), list(map(np.dtype, params))
    address = compiler.address(parts, partial(_printed, *parts))
    return trampoline.function(len(arrays), parts[2], trampoline.entry(address))


def _printed(source: str, arrays: _Dtypes, params: _Dtypes, name: str) -> list[str]:
    import numba

    scope: dict[str, Any] = {"__name__": __name__}
    exec(compile(source, f"<{name}>", "exec"), scope)
    types = [numba.from_dtype(dtype) for dtype in (*arrays, *params)]
    pointers = map(numba.types.CPointer, types[: len(arrays)])
    signature = numba.void(*pointers, *types[len(arrays) :])
    native = numba.cfunc(signature, error_model="numpy")(scope["kernel"])
    code = Code(name)
    (_, bases, scalars), lane = code.args, Lanes(code, 0)
    values = (lane.load(scalars + k * SCALAR_BYTES, dtype) for k, dtype in enumerate(params))
    code.call(native.native_name, VOID, *(bases[k].pointer() for k in range(len(arrays))), *values)
    return [code.finish(), native.inspect_llvm()]
