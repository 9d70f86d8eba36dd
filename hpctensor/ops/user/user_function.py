"""Calling a user's function on blocks: its result dtypes, and one error on all ranks if it fails."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from hpctensor.comm.collectives import AxisGroup
from hpctensor.layout.spec import DTensorSpec, as_dtype
from hpctensor.ops.elementwise.ufunc import DType, sample
from hpctensor_kernels import Array, cpu, on_gpu


def name_of(function: Any, caller: str) -> str:
    """Return the name by which errors refer to a user's function."""
    if not callable(function):
        raise TypeError(f"{caller} takes a function of blocks, not a {type(function).__name__}")
    return str(getattr(function, "__name__", type(function).__name__))


def declared_dtypes(dtype: Any, kinds: Sequence[Any]) -> DType | tuple[DType, ...]:
    """Read a ``dtype=`` argument, given the operands' specs or types."""
    samples = [sample(kind) for kind in kinds if kind is not None]
    if dtype is None:
        dtype = np.result_type(*samples)
    elif callable(dtype) and not isinstance(dtype, type):
        dtype = dtype(*map(np.result_type, samples))
    return tuple(map(as_dtype, dtype)) if isinstance(dtype, tuple | list) else as_dtype(dtype)


def protected(operand: Any) -> Any:
    """Return a block as a read-only view, and a 0-d block as a number."""
    if on_gpu(operand):  # CuPy has no read-only arrays.
        return operand if operand.ndim else cpu.bring(operand)[()]
    if not isinstance(operand, np.ndarray):
        return operand
    view = operand.view()
    view.flags.writeable = False
    return view if view.ndim else view[()]


@contextmanager
def agreed(group: AxisGroup, name: str) -> Iterator[None]:
    """Make a failure everyone's. Tracebacks don't travel, so a note says where it happened."""
    with group.agreement():
        try:
            yield
        except Exception as error:
            where = "".join(traceback.format_tb(error.__traceback__)[1:])
            error.add_note(f"Raised by {name} on rank {group.mesh.me}:\n{where}".rstrip())
            raise


def result_blocks(
    name: str,
    made: Any,
    specs: Sequence[DTensorSpec],
    *,
    cast: bool,
    trim: Callable[[Array], Array] = lambda block: block,
) -> list[Array]:
    """Check what a function returned, and copy it, since the function may keep and reuse it."""
    parts = made if isinstance(made, tuple | list) else [made]
    if len(parts) != len(specs):
        raise ValueError(
            f"{name} returned {len(parts)} values, but is declared to have {len(specs)} results"
        )
    blocks = []
    for part, spec in zip(parts, specs, strict=True):
        backend = spec.mesh.backend
        if not isinstance(part, backend.xp.ndarray | np.generic | int | float | complex):
            kind = f"{type(part).__module__}.{type(part).__name__}".removeprefix("builtins.")
            wanted = "NumPy" if backend is cpu else "CuPy"
            raise TypeError(f"{name} must return {wanted} arrays, not {kind}")
        block = trim(backend.bring(part))
        if block.shape != spec.local_shape:
            raise ValueError(
                f"{name} returned a block of shape {block.shape}, but rank {spec.mesh.me}'s part "
                f"of the result, of shape {spec.shape}, has shape {spec.local_shape}"
            )
        if not np.can_cast(block.dtype, spec.dtype, "same_kind" if cast else "equiv"):
            raise TypeError(
                f"{name} returned dtype {block.dtype} for a result of dtype {spec.dtype}: "
                "declare the one that you want with dtype="
            )
        blocks.append(backend.empty(spec.local_shape, spec.dtype))
        blocks[-1][...] = block
    return blocks


def zero_blocks(specs: Sequence[DTensorSpec]) -> list[Array]:
    """Return the results of a rank with no work, which are empty or else sums of nothing."""
    return [spec.mesh.backend.xp.zeros(spec.local_shape, spec.dtype) for spec in specs]
