"""Erosion and dilation of masks, as rank filters of booleans."""

import operator
from typing import Any

import numpy as np
from scipy.ndimage import generate_binary_structure

from hpctensor.core.operands import as_tensor, mesh_of
from hpctensor.core.tensor import DTensor
from hpctensor.ops.elementwise.operators import where
from hpctensor.scipy.ndimage.arguments import Output, read_axes
from hpctensor.scipy.ndimage.rank import grey_dilation, grey_erosion
from hpctensor.scipy.unsupported import refuse


def _repeated(
    name: str,
    input: Any,
    structure: Any,
    iterations: int,
    mask: Any,
    output: Any,
    border_value: Any,
    origin: Any,
    axes: Any,
) -> Any:
    x, iterations = as_tensor(input, mesh_of(input, mask, output)), operator.index(iterations)
    if x.dtype.kind == "c":
        raise TypeError(f"{name}: complex values are not supported")
    if mask is not None and (mask := as_tensor(mask, x.mesh) != 0).shape != x.shape:
        raise RuntimeError(f"{name}: the mask has shape {mask.shape}, but the input has {x.shape}")
    dims = read_axes(name, axes, x.ndim)
    if list(dims) != sorted(dims):
        refuse(name, f"axes out of order, {axes},", "sort them, and transpose the structure")
    # As in SciPy, a dtype as the output has no effect.
    out = Output.read(name, output if isinstance(output, DTensor | np.ndarray) else bool, x)
    step = grey_dilation if name == "binary_dilation" else grey_erosion
    footprint = generate_binary_structure(len(dims), 1) if structure is None else structure
    options = {"mode": "constant", "cval": bool(border_value), "origin": origin, "axes": dims}
    made, done = x != 0, 0
    while True:
        last, made, done = made, step(made, footprint=footprint, **options), done + 1
        made = made if mask is None else where(mask, made, last)
        if done == iterations or (iterations < 1 and not (made != last).any()):
            return out.give(made)


def binary_erosion(
    input: Any,
    structure: Any = None,
    iterations: int = 1,
    mask: Any = None,
    output: Any = None,
    border_value: int = 0,
    origin: Any = 0,
    brute_force: bool = False,
    *,
    axes: Any = None,
) -> Any:
    """Shrink a mask. An iteration sends a halo, and an all-reduce if their number is left open."""
    arguments = structure, iterations, mask, output, border_value, origin, axes
    return _repeated("binary_erosion", input, *arguments)


def binary_dilation(
    input: Any,
    structure: Any = None,
    iterations: int = 1,
    mask: Any = None,
    output: Any = None,
    border_value: int = 0,
    origin: Any = 0,
    brute_force: bool = False,
    *,
    axes: Any = None,
) -> Any:
    """Grow a mask. An iteration sends a halo, and an all-reduce if their number is left open."""
    arguments = structure, iterations, mask, output, border_value, origin, axes
    return _repeated("binary_dilation", input, *arguments)
