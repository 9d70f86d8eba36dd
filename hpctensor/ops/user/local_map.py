"""The user's own kernel on local blocks, with halos."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hpctensor.comm.collectives import AxisGroup
from hpctensor.comm.halo import MODES, Halo
from hpctensor.core.dispatch import apply, kind_of
from hpctensor.core.op import Plan, operator, with_steps
from hpctensor.core.operands import SCALARS, as_operands
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec, as_ints
from hpctensor.layout.split import Range
from hpctensor.ops.elementwise.ufunc import DType
from hpctensor.ops.shape.axes import broadcast_to
from hpctensor.ops.user import user_function as user
from hpctensor.ops.user.probing import Reach, probed
from hpctensor.ops.user.user_gradient import checked_gradient, gradients
from hpctensor.sharding.planner import choose
from hpctensor.sharding.rule import broadcast_rule, broadcast_shape
from hpctensor_kernels import Array

__all__ = ["local_map"]


@operator("local_map")
def LOCAL_MAP(
    mapped: type,
    fill: Any,
    *kinds: Any,
    halo: tuple[Range, ...],
    periodic: tuple[bool, ...],
    mode: str | None,
    dtype: DType | tuple[DType, ...],
) -> Plan:
    """Run a LocalMap. It is an operand, so only its type is in the key, and lambdas share a plan."""
    specs = [kind for kind in kinds if isinstance(kind, DTensorSpec)]
    fields = [isinstance(kind, DTensorSpec) and kind.ndim > 0 for kind in kinds]
    operands, layout = choose(broadcast_rule([s.shape for s in specs]), specs, specs[0].dtype)
    several = isinstance(dtype, tuple)
    results = tuple(
        layout.replace(dtype=d) for d in (dtype if isinstance(dtype, tuple) else [dtype])
    )
    # A mirror reads as far inside the boundary as the halo reaches outside it.
    mirrors, wrapped = mode in ("reflect", "symmetric"), [d for d, p in enumerate(periodic) if p]
    reach = [(max(h),) * 2 if mirrors and not p else h for h, p in zip(halo, periodic, strict=True)]
    splits = [split.widened(*by) for split, by in zip(layout.splits, reach, strict=True)]
    padding = Halo(layout, splits, wrapped, mode) if any(map(any, halo)) else None
    dims, group = list(zip(halo, reach, layout.local_shape, strict=True)), AxisGroup(layout.mesh)
    asked = tuple(slice(r[0] - h[0], r[0] + n + h[1]) for h, r, n in dims)
    own = tuple(slice(h[0], h[0] + n) for h, _, n in dims)
    padded = tuple(n + sum(h) for h, _, n in dims)

    def trim(block: Array) -> Array:
        return block[own] if padding and block.shape == padded else block

    def kernel(mapped: "LocalMap", fill: Any, *blocks: Any) -> Any:
        given = [
            padding(x) if padding and field else user.protected(x)
            for x, field in zip(blocks, fields, strict=True)
        ]
        with user.agreed(group, mapped.name):
            if 0 in layout.local_shape:
                made = user.zero_blocks(results)
            else:
                given = [
                    padding.complete(x, fill)[asked] if padding and field else x
                    for x, field in zip(given, fields, strict=True)
                ]
                value, cast = mapped.function(*given), mapped.dtype is not None
                made = user.result_blocks(mapped.name, value, results, cast=cast, trim=trim)
        return made if several else made[0]

    with_steps(kernel, *(padding.carry.step(x.dtype) for x in specs if padding and x.ndim), group)
    return Plan(kernel, results if several else results[0], operands, trusted=True, calls_user=True)


LOCAL_MAP.differentiate_jointly(
    lambda g, out, mapped, kinds: [
        None,
        None,
        *gradients(mapped.name, mapped.gradient, g, out, kinds, {}),
    ]
)


def _probed(backward: Any, specs: Any, given: Any, static: dict[str, Any]) -> Any:
    pairs = zip(static["halo"], static["periodic"], strict=True)
    reaches = [Reach(max(halo), periodic or static["mode"] == "wrap") for halo, periodic in pairs]
    return probed(backward, specs, given, reaches)


LOCAL_MAP.last_resort = _probed


class LocalMap:
    """A function of blocks, made a function of tensors by :func:`local_map`."""

    op = LOCAL_MAP

    def __init__(
        self, function: Any, halo: Any, periodic: Any, boundary: Any, dtype: Any, gradient: Any
    ) -> None:
        name = user.name_of(function, "local_map")
        if not (boundary in MODES if isinstance(boundary, str) else isinstance(boundary, SCALARS)):
            raise ValueError(
                f"local_map: boundary must be a number or one of {list(MODES)}, not {boundary!r}"
            )
        functools.update_wrapper(self, function, updated=())
        self.name, self.function = f"local_map({name})", function
        self.halo, self.periodic, self.boundary, self.dtype = halo, periodic, boundary, dtype
        self.gradient = checked_gradient(gradient, "local_map")

    def __call__(self, *args: Any) -> Any:
        """Run the function on the operands' blocks."""
        operands = as_operands(*args)
        shapes = [x.shape for x in operands if isinstance(x, DTensor)]
        if not shapes:
            raise TypeError(f"{self.name} needs a tensor among its operands")
        shape = broadcast_shape(shapes)
        operands = [
            broadcast_to(x, shape) if isinstance(x, DTensor) and x.shape not in (shape, ()) else x
            for x in operands
        ]
        mode, fill = (
            (self.boundary, None) if isinstance(self.boundary, str) else (None, self.boundary)
        )
        return apply(
            self.op,
            self,
            fill,
            *operands,
            halo=tuple(map(_widths, _per_dim("halo", self.halo, len(shape)))),
            periodic=tuple(map(_flag, _per_dim("periodic", self.periodic, len(shape)))),
            mode=mode,
            dtype=user.declared_dtypes(self.dtype, [kind_of(x) for x in operands]),
        )

    def __repr__(self) -> str:
        return f"<hpctensor {self.name}>"


def _per_dim(name: str, value: Any, ndim: int) -> Sequence[Any]:
    if not isinstance(value, tuple | list):
        return [value] * ndim
    if len(value) != ndim:
        hint = ". A one-sided halo is a pair inside that list, as in [(1, 0)]" * (name == "halo")
        raise ValueError(
            f"local_map: {name} must be one value, or a list with one for each of the {ndim} "
            f"dims, not {value!r}{hint}"
        )
    return value


def _widths(entry: Any) -> Range:
    widths = as_ints(entry if isinstance(entry, tuple | list) else (entry, entry))
    if len(widths) != 2 or min(widths) < 0:
        raise ValueError(
            f"local_map: a halo is a width or a pair (before, after), none negative, not {entry!r}"
        )
    return widths[0], widths[1]


def _flag(entry: Any) -> bool:
    if not isinstance(entry, bool | np.bool_):  # An integer might be meant as a dim.
        raise TypeError(f"local_map: periodic takes True or False for each dim, not {entry!r}")
    return bool(entry)


def local_map(
    function: Callable[..., Any] | None = None,
    /,
    *operands: Any,
    halo: int | Sequence[int | Sequence[int]] = 0,
    periodic: bool | Sequence[bool] = False,
    boundary: complex | str = 0,
    dtype: Any = None,
    gradient: Callable[..., Any] | None = None,
) -> Any:
    """Run a NumPy or Numba function on each rank's blocks. One halo exchange for each tensor, after
    aligning their layouts, and one exchange of status.

    Without operands it returns the function of tensors, so it also serves as a decorator. If the
    function fails on any rank, all raise that error.

    Parameters
    ----------
    function : callable
        Takes the blocks with their halos, corners included, and returns this rank's block of the
        result, with or without halos. It must not communicate, and is not called on empty blocks.
    *operands : tensors, arrays or scalars
        They are broadcast together. Scalars and 0-d tensors arrive as numbers.
    halo : int, or for each dim an int or a pair (before, after)
    periodic : bool, or one for each dim
    boundary : number, "edge", "reflect" or "symmetric"
        What lies beyond the ends of the other dims, as in ``numpy.pad``.
    dtype : dtype, tuple of dtypes, or function of the operands' dtypes, optional
        The result's. A tuple declares several results. By default the function must return the
        dtype that the operands promote to.
    gradient : callable, optional
        ``gradient(g, out, *operands)`` takes whole tensors, where ``g`` is the gradient of
        the result ``out``, and returns a gradient or None for each operand. Without it, backward raises.
    """
    if function is None and not operands:
        return lambda later: LocalMap(later, halo, periodic, boundary, dtype, gradient)
    mapped = LocalMap(function, halo, periodic, boundary, dtype, gradient)
    return mapped(*operands) if operands else mapped
