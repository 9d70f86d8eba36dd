"""Applying the user's Python functions to pieces, elements or lines of a tensor."""

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from hpctensor.autograd.custom_gradients import without_gradient
from hpctensor.comm.collectives import AxisGroup
from hpctensor.comm.mesh import ProcessMesh
from hpctensor.core.dispatch import apply
from hpctensor.core.op import Plan, operator, with_steps
from hpctensor.core.operands import as_tensor, as_tensors
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec, as_dtype
from hpctensor.layout.split import Shape, Split
from hpctensor.ops.create.creation import zeros_like
from hpctensor.ops.elementwise.operators import logical_or
from hpctensor.ops.shape.axes import expand_dims
from hpctensor.ops.user.user_function import agreed, protected
from hpctensor.sharding.planner import choose
from hpctensor.sharding.rule import Rule, broadcast_rule
from hpctensor_kernels import Array, cpu

__all__ = ["apply_along_axis", "apply_over_axes", "piecewise", "vectorize"]

#: The names of the core dims of each operand, or of each result.
Cores = tuple[tuple[str, ...], ...]


def apply_over_axes(func: Callable[..., Any], a: Any, axes: Any) -> DTensor:
    """Call ``func(x, axis)`` for each axis in turn, keeping the dims. Only that function communicates."""
    x = as_tensor(a)
    for axis in axes if np.ndim(axes) else (axes,):
        dim = normalize_axis_index(axis, x.ndim)
        result = as_tensor(func(x, dim), x.mesh)
        if result.ndim not in (x.ndim, x.ndim - 1):
            raise ValueError(
                f"apply_over_axes: the function made shape {result.shape} of shape {x.shape}, but "
                "may drop only one dim"
            )
        x = result if result.ndim == x.ndim else expand_dims(result, dim)
    return x


def piecewise(x: Any, condlist: Any, funclist: Sequence[Any], *args: Any, **kw: Any) -> DTensor:
    """Evaluate a function that is defined piece by piece. Each piece communicates as ``x[mask]`` does."""
    x = as_tensor(x)
    listed = isinstance(condlist, list | tuple) and (not x.ndim or np.ndim(condlist[0]))
    several = listed or getattr(condlist, "ndim", 0) > x.ndim
    masks = [
        mask.astype(bool) for mask in as_tensors(x, *(condlist if several else [condlist]))[1:]
    ]
    if len(funclist) == len(masks) + 1:
        masks.append(~functools.reduce(logical_or, masks))
    elif len(funclist) != len(masks):
        raise ValueError(
            f"piecewise: with {len(masks)} conditions, either {len(masks)} or {len(masks) + 1} "
            "functions are expected"
        )
    result = zeros_like(x)
    for mask, piece in zip(masks, funclist, strict=True):
        if not callable(piece):
            result[mask] = piece
        elif (values := x[mask]).size:
            result[mask] = piece(values, *args, **kw)
    return result


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    return value.numpy()[()] if isinstance(value, DTensor) else value


def _confined(function: Callable[..., Any], mesh: ProcessMesh) -> Callable[..., Any]:
    """Return a version of a function that each rank may call as often as it likes.

    Where ``np`` is this package, the function makes tensors, which must stay on its own rank.
    """

    def confined(*args: Any) -> Any:
        with mesh.alone():
            return _plain(function(*args))

    return confined


def _agreed(kernel: Callable[..., Any], mesh: ProcessMesh, name: str) -> Callable[..., Any]:
    group = AxisGroup(mesh)

    def run(*operands: Any) -> Any:
        with agreed(group, f"the function of {name}"):
            return kernel(*operands)

    return with_steps(run, group)


@operator("vectorize")
def EACH(function: type, *specs: DTensorSpec, dtypes: tuple["np.dtype[Any]", ...]) -> Plan:
    """Call a function on the Python scalars at each position."""
    operands, result = choose(broadcast_rule([spec.shape for spec in specs]), specs, dtypes[0])
    backend = result.mesh.backend

    def kernel(call: Callable[..., Any], *blocks: Array) -> list[Array]:
        items = (backend.to_host(x).astype(object) for x in blocks)
        made = np.frompyfunc(call, len(blocks), len(dtypes))(*items)
        return list(
            map(backend.bring, map(np.asarray, made if len(dtypes) > 1 else [made], dtypes))
        )

    results = tuple(result.replace(dtype=dtype) for dtype in dtypes)
    return Plan(
        _agreed(kernel, result.mesh, "vectorize"), results, operands, scalar=False, calls_user=True
    )


def _first_results(
    call: Callable[..., Any], tensors: Sequence[DTensor], loops: Sequence[int]
) -> list[Any]:
    """Call a function, on every rank, at index 0 of each tensor's first ``loops`` dims."""
    if any(0 in x.shape[:n] for x, n in zip(tensors, loops, strict=True)):
        raise ValueError(
            "cannot call vectorize on size 0 inputs unless otypes is set, and the inputs give the "
            "extents of all core dims"
        )
    firsts = [x[(0,) * n] for x, n in zip(tensors, loops, strict=True)]
    made = call(*[protected(x.numpy()) for x in firsts])
    return list(map(np.asarray, made if isinstance(made, tuple) else (made,)))


def _parse(signature: str) -> tuple[Cores, Cores]:
    """Return the names of the core dims of each input, and of each output."""
    term = r"\((\w+(,\w+)*)?\)"
    text, side = "".join(signature.split()), f"{term}(,{term})*"
    if not re.fullmatch(f"{side}->{side}", text):
        raise ValueError(f"not a valid gufunc signature, such as '(m,n),(n)->(m)': {signature!r}")
    inputs, outputs = (
        tuple(tuple(re.findall(r"\w+", core)) for core in part.split("),"))
        for part in text.split("->")
    )
    return inputs, outputs


def _core_rule(shapes: Sequence[Shape], inputs: Cores) -> tuple[Rule, dict[Any, int]]:
    """Return the rule whose result has the loop dims, and the extents of those and the core dims."""
    if any(len(shape) < len(core) for shape, core in zip(shapes, inputs, strict=True)):
        raise ValueError(f"vectorize: shapes {shapes} have too few dims for the core dims {inputs}")
    loops = broadcast_rule([s[: len(s) - len(c)] for s, c in zip(shapes, inputs, strict=True)])
    labels = tuple((*loop, *core) for loop, core in zip(loops.operands, inputs, strict=True))
    rule = Rule(labels, loops.result, frozenset(name for core in inputs for name in core))
    return rule, dict.fromkeys(loops.result, 1) | rule.extents(shapes)


@operator("vectorize")
def CORES(
    function: type,
    *specs: DTensorSpec,
    inputs: Cores,
    shapes: tuple[Shape, ...],
    dtypes: tuple["np.dtype[Any]", ...],
) -> Plan:
    """Call a function on the core dims at each position. Its results have these shapes."""
    operands, loop = choose(_core_rule([spec.shape for spec in specs], inputs)[0], specs, dtypes[0])
    backend = loop.mesh.backend
    results = tuple(
        loop.replace(splits=(*loop.splits, *map(Split.whole, shape)), dtype=dtype)
        for shape, dtype in zip(shapes, dtypes, strict=True)
    )

    def kernel(call: Callable[..., Any], *blocks: Array) -> list[Array]:
        made = [cpu.empty(result.local_shape, result.dtype) for result in results]
        stacks = [
            np.broadcast_to(backend.to_host(x), loop.local_shape + x.shape[x.ndim - len(core) :])
            for x, core in zip(blocks, inputs, strict=True)
        ]
        for at in np.ndindex(loop.local_shape):
            values = call(*[stack[at] for stack in stacks])
            values = values if isinstance(values, tuple) else (values,)
            if (found := tuple(map(np.shape, values))) != shapes:
                raise ValueError(f"vectorize: the results have shapes {found}, and not {shapes}")
            for block, value in zip(made, values, strict=True):
                block[at] = value
        return list(map(backend.bring, made))

    return Plan(
        _agreed(kernel, loop.mesh, "vectorize"), results, operands, scalar=False, calls_user=True
    )


def _over_cores(
    call: Callable[..., Any], tensors: Sequence[DTensor], inputs: Cores, outputs: Cores, dtypes: Any
) -> Any:
    if len(tensors) != len(inputs):
        raise TypeError(f"vectorize: the signature has {len(inputs)} inputs, not {len(tensors)}")
    extents = _core_rule([x.shape for x in tensors], inputs)[1]
    if dtypes is None or any(name not in extents for core in outputs for name in core):
        loops = [x.ndim - len(core) for x, core in zip(tensors, inputs, strict=True)]
        firsts = _first_results(call, tensors, loops)
        if [first.ndim for first in firsts] != list(map(len, outputs)):
            shapes = [first.shape for first in firsts]
            raise ValueError(f"vectorize: results of shapes {shapes} don't fit core dims {outputs}")
        for first, core in zip(firsts, outputs, strict=True):
            extents = dict(zip(core, first.shape, strict=True)) | extents
        dtypes = dtypes or tuple(as_dtype(first.dtype) for first in firsts)
    if len(dtypes) != len(outputs):
        raise ValueError(f"vectorize: otypes has {len(dtypes)} entries for {len(outputs)} outputs")
    known = tuple(tuple(extents[name] for name in core) for core in outputs)
    return apply(CORES, call, *tensors, inputs=inputs, shapes=known, dtypes=dtypes)


class vectorize:
    """Turn a function of scalars into one of tensors. It aligns them, and ranks agree on errors.

    Each rank calls the function on its own elements, so that must not use sharded tensors. Without
    ``otypes``, every rank first calls it on the first elements, to find the results' dtypes.

    With a ``signature`` such as ``"(m,n),(n)->(m)"``, it gets read-only NumPy arrays of those last
    dims. Mesh axes that split these move to other dims.
    """

    def __init__(
        self,
        pyfunc: Callable[..., Any] | None = None,
        otypes: Iterable[Any] | None = None,
        doc: str | None = None,
        excluded: Iterable[int | str] | None = None,
        cache: bool = False,
        signature: str | None = None,
    ) -> None:
        self.signature, self._cores = signature, signature and _parse(signature)
        self.otypes = None if otypes is None else tuple(map(as_dtype, otypes))
        self.excluded, self.pyfunc, self._doc = set(excluded or ()), None, doc
        if pyfunc is not None:
            self(pyfunc)

    pyfunc: Callable[..., Any] | None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Apply the function. If there is none yet, as for a decorator with options, take it."""
        if (function := self.pyfunc) is None:
            if kwargs or len(args) != 1 or not callable(args[0]):
                raise TypeError("vectorize takes one callable")
            functools.update_wrapper(self, args[0], updated=())
            self.pyfunc, self.__doc__ = args[0], self._doc or args[0].__doc__
            return self
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        keys = [key for key in given if key not in self.excluded]
        if not keys:
            return function(*args, **kwargs)

        def on_scalars(*scalars: Any) -> Any:
            values = given | dict(zip(keys, scalars, strict=True))
            return function(*[values.pop(i) for i in range(len(args))], **values)

        tensors = as_tensors(*(given[key] for key in keys))
        call, dtypes = _confined(on_scalars, tensors[0].mesh), self.otypes
        if self._cores:
            results = _over_cores(call, tensors, *self._cores, dtypes)
        else:
            if dtypes is None:
                firsts = _first_results(call, tensors, [x.ndim for x in tensors])
                dtypes = tuple(as_dtype(first.dtype) for first in firsts)
            results = apply(EACH, call, *tensors, dtypes=dtypes)
        results = tuple(without_gradient("vectorize has no gradient", y, given) for y in results)
        return results if len(results) > 1 else results[0]


@operator("apply_along_axis")
def LINES(function: type, x: DTensorSpec, *, axis: int, shape: Shape, dtype: Any) -> Plan:
    """Replace each line along a dim by a function's result, which has this shape."""
    labels, new = tuple(range(x.ndim)), {-1 - dim: extent for dim, extent in enumerate(shape)}
    rule = Rule((labels,), (*labels[:axis], *new, *labels[axis + 1 :]), frozenset([axis, *new]))
    operands, result = choose(rule, [x], dtype, extents=dict(new.items()))

    def kernel(call: Callable[[Array], Any], block: Array) -> Array:
        made = cpu.empty(result.local_shape, dtype)
        # A write could reach either the tensor or a moved copy, so none is allowed.
        lines = protected(np.moveaxis(x.mesh.backend.to_host(block), axis, -1))
        for at in np.ndindex(lines.shape[:-1]):
            made[(*at[:axis], ..., *at[axis:])] = call(lines[at])
        return x.mesh.backend.bring(made)

    return Plan(
        _agreed(kernel, x.mesh, "apply_along_axis"), result, operands, scalar=False, calls_user=True
    )


def apply_along_axis(
    func1d: Callable[..., Any], axis: int, arr: Any, *args: Any, **kwargs: Any
) -> DTensor:
    """Apply a function to each line along a dim. If that is sharded, the mesh axes move to another.

    The function gets read-only NumPy arrays, each rank its own, so it must not use sharded tensors.
    Every rank first calls it on the first line, to find the result's shape and dtype.
    """
    x = as_tensor(arr)
    axis = normalize_axis_index(axis, x.ndim)
    if 0 in x.shape[:axis] + x.shape[axis + 1 :]:
        raise ValueError("cannot apply_along_axis when any iteration dimensions are 0")
    call = _confined(lambda line: func1d(line, *args, **kwargs), x.mesh)
    line = x[tuple(slice(None) if dim == axis else 0 for dim in range(x.ndim))].numpy()
    first = np.asarray(call(line))
    result: DTensor = apply(
        LINES, call, x, axis=axis, shape=first.shape, dtype=as_dtype(first.dtype)
    )
    return without_gradient("apply_along_axis has no gradient", result, args, kwargs)
