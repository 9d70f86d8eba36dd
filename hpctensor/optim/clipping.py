"""Clipping gradients in place, by their joint norm or by value."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from hpctensor.autograd.accumulation import synchronize
from hpctensor.autograd.row_sparse import Gradient, RowSparse
from hpctensor.autograd.transforms import leaf_of, no_grad
from hpctensor.comm.collectives import AxisGroup
from hpctensor.comm.sections import enclosing
from hpctensor.core.dispatch import apply
from hpctensor.core.op import LAUNCH, Plan, operator, with_steps
from hpctensor.core.tensor import DTensor, wrap
from hpctensor.layout.spec import DTensorSpec
from hpctensor.layout.split import Split
from hpctensor.ops.create.creation import asarray
from hpctensor.ops.elementwise.operators import clip
from hpctensor_kernels import Array, Backend
from hpctensor_kernels.dtypes import accumulator
from hpctensor_kernels.formula import Formula

_SQUARES = Formula(lambda x: x.cast(np.float64) * x.cast(np.float64), "add")
#: For other powers, blocks are widened in pieces.
_PIECE = 1 << 20


def _power_sum(backend: Backend, block: Array, power: float) -> Array:
    """Return the sum of ``|x| ** power`` in double precision, where narrower squares can't overflow."""
    if power == 2 and accumulator(block.dtype).char in "fd":
        return _SQUARES(backend, block, dims=tuple(range(block.ndim))).reshape(())
    flat, wide = block.ravel("K"), np.result_type(block.dtype, np.float64)
    pieces = (flat[start : start + _PIECE].astype(wide) for start in range(0, flat.size, _PIECE))
    return sum((abs(piece) ** power).sum() for piece in pieces)


@operator("clip_grad_norm_")
def _JOINT_NORM(*specs: DTensorSpec, power: float) -> Plan:
    """Take the norm of all elements of several tensors, whatever their layouts, with one all-reduce."""
    mesh, largest = specs[0].mesh, power == math.inf
    axes = sorted({axis for spec in specs for axis in spec.tiling.axes})
    # Of the members that hold the same block, only the first counts it.
    counted = [
        mesh.rank is not None and not mesh.part([a for a in axes if a not in spec.tiling.axes])
        for spec in specs
    ]
    combine: np.ufunc = np.maximum if largest else np.add
    reduce = AxisGroup(mesh, axes).all_reducer((), np.dtype(np.float64), combine)
    dtype = np.finfo(np.result_type(np.float32, *(spec.dtype for spec in specs))).dtype

    def kernel(*blocks: Array) -> Array:
        xp = mesh.backend.xp
        total, join = xp.zeros(()), getattr(xp, combine.__name__)
        for block, counts in zip(blocks, counted, strict=True):
            if counts and block.size:
                part = abs(block).max() if largest else _power_sum(mesh.backend, block, power)
                total = join(total, part)
        whole = reduce(xp.asarray(total, np.float64))
        return xp.asarray(whole if largest else whole ** (1 / power), dtype)

    return Plan(with_steps(kernel, LAUNCH, reduce), DTensorSpec.replicated(mesh, (), dtype))


def _block_norms(gradient: RowSparse, power: float) -> DTensor:
    """Return a tensor with the same norm: it has one element for each block, that block's norm."""
    (spec, _, values), mesh = gradient._rows(), gradient.mesh
    splits = [Split.balanced(mesh, split.axes, mesh.parts(split.axes)) for split in spec.splits]
    dtype = np.finfo(np.result_type(np.float32, spec.dtype)).dtype
    spec = spec.replace(splits=splits, dtype=dtype)
    mesh.backend.activate()
    block = mesh.backend.xp.zeros(spec.local_shape, dtype)
    if values.size and power == math.inf:
        block[...] = abs(values).max()
    elif values.size:
        block[...] = _power_sum(mesh.backend, values, power) ** (1 / power)
    return wrap(block, spec)


def _norm(given: Sequence[Gradient], power: float) -> DTensor:
    """Return the joint norm. That of a pipeline's stages is the norm of their norms."""
    gradients = [_block_norms(g, power) if isinstance(g, RowSparse) else g for g in given]
    groups: dict[Any, list[DTensor]] = {}
    for gradient in gradients:
        groups.setdefault(gradient.mesh, []).append(gradient)
    if any(enclosing(mesh) is not mesh for mesh in groups):
        norms = [apply(_JOINT_NORM, *group, power=power) for group in groups.values()]
        gradients = [norm.reshard(mesh=enclosing(norm.mesh)) for norm in norms]
    total: DTensor = apply(_JOINT_NORM, *gradients, power=power)
    return total


def _gradients(parameters: DTensor | Iterable[DTensor]) -> list[Gradient]:
    tensors = [parameters] if isinstance(parameters, DTensor) else list(parameters)
    synchronize(map(leaf_of, tensors))
    return list({id(p.grad): p.grad for p in tensors if p.grad is not None}.values())


def clip_grad_norm_(
    parameters: DTensor | Iterable[DTensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> DTensor:
    """Scale gradients down until their joint norm is ``max_norm``. One all-reduce of one number.

    Parameters
    ----------
    parameters : tensor or iterable of tensors
        On one mesh, or on a pipeline's stages. Those without a gradient are left out.
    max_norm : float
    norm_type : float, optional
        The norm's order, above 0. It may be ``inf``.
    error_if_nonfinite : bool, optional
        Raise a RuntimeError, and change nothing, if the norm is NaN or infinite.

    Returns
    -------
    DTensor
        The norm before clipping, as a replicated scalar.
    """
    max_norm, power = float(max_norm), float(norm_type)
    if not (max_norm >= 0 and power > 0):
        raise ValueError(
            f"clip_grad_norm_ needs max_norm >= 0 and norm_type > 0, not {max_norm} and {norm_type}"
        )
    gradients = _gradients(parameters)
    if not gradients:
        return asarray(0.0)
    with no_grad():
        total = _norm(gradients, power)
        norm = 0.0 if total.mesh.rank is None else float(total)
        if error_if_nonfinite and not math.isfinite(norm):
            raise RuntimeError(
                f"clip_grad_norm_: the gradients' norm is {norm}, so they can't be clipped"
            )
        if not (scale := max_norm / (norm + 1e-6)) >= 1:
            for gradient in gradients:
                gradient *= scale
    return total


def clip_grad_value_(parameters: DTensor | Iterable[DTensor], clip_value: float) -> None:
    """Limit each element of the gradients to ``[-clip_value, clip_value]``. Nothing communicates."""
    if not (limit := float(clip_value)) >= 0:
        raise ValueError(f"clip_grad_value_ needs clip_value >= 0, not {clip_value}")
    gradients = _gradients(parameters)
    if any(gradient.dtype.kind == "c" for gradient in gradients):
        raise TypeError("clip_grad_value_ can't order complex gradients: use clip_grad_norm_")
    with no_grad():
        for gradient in gradients:
            if isinstance(gradient, RowSparse):
                gradient._change(lambda values: values.clip(-limit, limit))
            else:
                clip(gradient, -limit, limit, out=gradient)
