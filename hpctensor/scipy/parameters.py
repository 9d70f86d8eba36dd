"""Reading arguments: their mesh, scalars, and the small ones that SciPy needs whole and on the host."""

from typing import Any

from hpctensor.comm.mesh import ProcessMesh
from hpctensor.core.op import gathers, warn_of_gather
from hpctensor.core.operands import SCALARS, first_tensor, is_operand, mesh_of
from hpctensor.core.state import STATE
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec
from hpctensor.scipy.unsupported import refuse
from hpctensor_kernels import cpu, on_gpu


def is_scalar(value: Any) -> bool:
    """Tell whether a value is a number, or an array or a tensor without dims."""
    return isinstance(value, SCALARS) or (is_operand(value) and getattr(value, "ndim", 1) == 0)


def mesh_for(*values: Any) -> ProcessMesh:
    """Return the mesh of the first tensor, matrix or operator that has one, or else the default."""
    meshes = (getattr(x, "mesh", None) for x in values)
    return next((mesh for mesh in meshes if isinstance(mesh, ProcessMesh)), None) or mesh_of(
        *values
    )


def host_value(function: str, name: str, value: Any) -> Any:
    """Return an argument with NumPy's arrays in place of its tensors. Collective if any is sharded.

    Gathering a large tensor warns. One that needs a gradient raises, since it would get none.
    """
    if isinstance(value, list | tuple) and first_tensor(value) is not None:
        items = [host_value(function, name, item) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    if not isinstance(value, DTensor):
        return cpu.bring(value) if on_gpu(value) else value
    if value.requires_grad and STATE.recording:
        refuse(function, f"a gradient with respect to {name}", "pass its .detach()")
    if gathers(value.spec, DTensorSpec.replicated(value.mesh, value.shape, value.dtype)):
        warn_of_gather(function, value.spec)
    return value.numpy()[()]
