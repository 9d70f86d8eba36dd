"""Reading what users pass as operands: arrays and lists beside a tensor count as replicated."""

from typing import Any

import numpy as np

from hpctensor.comm.mesh import ProcessMesh, default_mesh
from hpctensor.core.buffer import Buffer
from hpctensor.core.table import FUNCTIONS
from hpctensor.core.tensor import DTensor, View, wrap
from hpctensor.layout.geometry import Geometry
from hpctensor.layout.spec import DTensorSpec, as_dtype
from hpctensor_kernels import cuda, on_gpu
from hpctensor_kernels.dtypes import parse_dtype

#: NumPy's bfloat16 scalars are no ``np.number``.
SCALARS: tuple[Any, ...] = (int, float, complex, np.generic)
_OPERANDS = (DTensor, np.ndarray, list, tuple, range, *SCALARS)
_PYTHON = (bool, int, float, complex)


def is_operand(value: object) -> bool:
    """Tell whether a value is of a type that operators take."""
    return isinstance(value, _OPERANDS) or on_gpu(value)


def first_tensor(value: Any) -> DTensor | None:
    """Return the first tensor in a value or in nested lists, if there is one."""
    if isinstance(value, DTensor):
        return value
    if isinstance(value, list | tuple) and not set(map(type, value)).issubset(_PYTHON):
        for item in value:
            if (found := first_tensor(item)) is not None:
                return found
    return None


def mesh_of(*values: Any) -> ProcessMesh:
    """Return the mesh of the first tensor among some values, or else the default mesh."""
    tensor = first_tensor(values)
    return default_mesh() if tensor is None else tensor.mesh


def replicated(value: Any, mesh: ProcessMesh, dtype: Any = None) -> DTensor:
    """View a value that every rank has as a replicated tensor, without a copy where possible.

    An array on another device than the mesh's is copied there.
    """
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(
            "masked arrays are not supported: pass its .filled(value), or the mask apart"
        )
    array = (
        cuda.bring(value)
        if on_gpu(value)
        else np.asarray(value, None if dtype is None else parse_dtype(dtype))
    )
    if array.dtype.hasobject and hasattr(value, "tocsr"):
        raise TypeError(
            f"a {type(value).__name__} is sparse, and this function takes dense tensors: use its "
            "own operators and methods, such as abs(A), A @ x and A.sum(), or A.toarray()"
        )
    dtype = array.dtype if dtype is None else dtype
    array = array.astype(as_dtype(dtype), copy=False)
    spec = DTensorSpec.replicated(mesh, array.shape, array.dtype)
    view = (
        None
        if getattr(array.flags, "writeable", True)
        else View(Geometry.dense(spec.shape, array.itemsize), writeable=False)
    )
    backend = mesh.backend
    block = (
        backend.empty(spec.local_shape, spec.dtype) if mesh.rank is None else backend.bring(array)
    )
    # The array's layout may differ between ranks, so it must decide nothing.
    return wrap(block, spec, DTensor, Buffer(foreign=True, dense=False), view)


def as_tensor(value: Any, mesh: ProcessMesh | None = None) -> DTensor:
    """Return a tensor as it is, and anything else as replicated on a mesh, by default the default."""
    if isinstance(value, DTensor):
        return value
    if first_tensor(value) is not None:
        tensor: DTensor = FUNCTIONS["asarray"](value, mesh=mesh)
        return tensor
    return replicated(value, mesh or default_mesh())


def as_tensors(*values: Any) -> list[DTensor]:
    """Return values as tensors, on the mesh of the first that is one."""
    for value in values:
        if not isinstance(value, DTensor):
            break
    else:
        return list(values)
    mesh = mesh_of(*values)
    return [as_tensor(value, mesh) for value in values]


def as_operands(*values: Any) -> list[Any]:
    """Like ``as_tensors``, but scalars and None stay as they are, so that they promote as in NumPy."""
    operands, mesh = list(values), None
    for i, value in enumerate(values):
        if isinstance(value, DTensor) or value is None or type(value) in _PYTHON:
            continue
        if isinstance(value, SCALARS):
            if not isinstance(value, np.generic):  # A subclass, such as an IntEnum.
                operands[i] = np.asarray(value)[()]
        else:
            mesh = mesh or mesh_of(*values)
            operands[i] = as_tensor(value, mesh)
    return operands
