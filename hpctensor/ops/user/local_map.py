"""The user's own kernel on local blocks, with halos."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hpctensor.comm.collectives import AxisGroup
from hpctensor.comm.steps import with_steps
from hpctensor.comm.transfer import Transfer
from hpctensor.core.dispatch import apply, kind_of
from hpctensor.core.op import Plan, operator
from hpctensor.core.operands import SCALARS, as_operands
from hpctensor.core.tensor import DTensor
from hpctensor.layout.routes import route
from hpctensor.layout.spec import DTensorSpec, as_ints
from hpctensor.layout.split import Range, Tiling, box_shape
from hpctensor.ops.elementwise.ufunc import DType
from hpctensor.ops.shape.axes import broadcast_to
from hpctensor.ops.user import user_function as user
from hpctensor.sharding.planner import choose
from hpctensor.sharding.rule import broadcast_rule, broadcast_shape
from hpctensor_kernels import Array

__all__ = ["local_map"]


def _folded(index: Array, period: int, mirror: int) -> Array:
    return np.minimum(index % period, mirror - index % period)


#: For each of ``numpy.pad``'s modes, where indices outside a dim of extent ``n`` read from.
_MODES: dict[str, Callable[[Array, int], Array]] = {
    "edge": lambda index, n: np.clip(index, 0, n - 1),
    "reflect": lambda index, n: _folded(index, max(2 * n - 2, 1), 2 * n - 2),
    "symmetric": lambda index, n: _folded(index, 2 * n, 2 * n - 1),
}


class _Padding:
    """Surrounds the blocks of one tiling with halos."""

    def __init__(
        self, spec: DTensorSpec, halo: Sequence[Range], periodic: Sequence[bool], mode: str | None
    ) -> None:
        mesh, dims = spec.mesh, range(spec.ndim)
        # A mirror reads as far inside the boundary as the halo reaches outside it.
        reach = [
            (max(halo[d]),) * 2 if mode in ("reflect", "symmetric") and not periodic[d] else halo[d]
            for d in dims
        ]
        want = Tiling(mesh, tuple(spec.splits[d].widened(*reach[d]) for d in dims))
        periods = {d: spec.shape[d] for d in dims if periodic[d]}
        remote = any(any(halo[d]) and mesh.parts(spec.splits[d].axes) > 1 for d in dims)
        self.carry = Transfer(
            mesh, route(spec.tiling, want, periods=periods), "halo" if remote else None
        )
        self._empty, self._fetched = mesh.backend.empty, box_shape(want.box)
        self._shape = tuple(spec.local_shape[d] + sum(halo[d]) for d in dims)
        self._asked = tuple(
            slice(reach[d][0] - halo[d][0], reach[d][0] - halo[d][0] + self._shape[d]) for d in dims
        )
        self._own = tuple(slice(halo[d][0], halo[d][0] + spec.local_shape[d]) for d in dims)
        #: Indices of the parts beyond open boundaries, and of those that a mode copies into them.
        self._rims: list[tuple[Any, Any]] = []
        for d, (start, stop) in enumerate(want.box):
            n, lead = spec.shape[d], (slice(None),) * d
            outside = np.r_[start : min(stop, 0), max(start, n) : stop]
            if outside.size and not periodic[d]:
                source = mode and (*lead, _MODES[mode](outside, n) - start)
                self._rims.append(((*lead, outside - start), source))

    def exchange(self, block: Array) -> Array:
        """Return a larger copy of a block, with all that other ranks hold of its halos. Collective."""
        return self.carry(block, self._empty(self._fetched, block.dtype))

    def complete(self, block: Array, fill: Any) -> Array:
        """Fill what lies beyond open boundaries, dim by dim, so that the corners come out right."""
        for rim, source in self._rims:
            block[rim] = fill if source is None else block[source]
        return block[self._asked]

    def trim(self, block: Array) -> Array:
        """Cut the halos off a result that still has them."""
        return block[self._own] if block.shape == self._shape else block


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
    padding = _Padding(layout, halo, periodic, mode) if any(map(any, halo)) else None
    trim = padding.trim if padding else lambda block: block
    group = AxisGroup(layout.mesh)

    def kernel(mapped: "LocalMap", fill: Any, *blocks: Any) -> Any:
        given = [
            padding.exchange(x) if padding and field else user.protected(x)
            for x, field in zip(blocks, fields, strict=True)
        ]
        with user.agreed(group, mapped.name):
            if 0 in layout.local_shape:
                made = user.zero_blocks(results)
            else:
                given = [
                    padding.complete(x, fill) if padding and field else x
                    for x, field in zip(given, fields, strict=True)
                ]
                value, cast = mapped.function(*given), mapped.dtype is not None
                made = user.result_blocks(mapped.name, value, results, cast=cast, trim=trim)
        return made if several else made[0]

    with_steps(kernel, *(padding.carry.step(x.dtype) for x in specs if padding and x.ndim), group)
    return Plan(kernel, results if several else results[0], operands, trusted=True)


LOCAL_MAP.differentiate_jointly(
    lambda g, out, mapped, kinds: [
        None,
        None,
        *user.gradients(mapped.name, mapped.gradient, g, out, kinds, {}),
    ]
)


class LocalMap:
    """A function of blocks, made a function of tensors by :func:`local_map`."""

    op = LOCAL_MAP

    def __init__(
        self, function: Any, halo: Any, periodic: Any, boundary: Any, dtype: Any, gradient: Any
    ) -> None:
        name = user.name_of(function, "local_map")
        if not (boundary in _MODES if isinstance(boundary, str) else isinstance(boundary, SCALARS)):
            raise ValueError(
                f"local_map: boundary must be a number or one of {list(_MODES)}, not {boundary!r}"
            )
        functools.update_wrapper(self, function, updated=())
        self.name, self.function = f"local_map({name})", function
        self.halo, self.periodic, self.boundary, self.dtype = halo, periodic, boundary, dtype
        self.gradient = user.checked_gradient(gradient, "local_map")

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
