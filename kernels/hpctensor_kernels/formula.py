"""Formulas: scalar expressions that run as one generated kernel over blocks that broadcast."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import methodcaller
from typing import Any

import numpy as np

from hpctensor_kernels import Array, Backend
from hpctensor_kernels.dtypes import accumulator
from hpctensor_kernels.expr import Expr, Kernel, Store, nodes, operands_first
from hpctensor_kernels.loops import Nest, Place

#: Every nest is padded to this many loops, so that a formula compiles once for most shapes.
LOOPS = 3
_IDENTITIES = {"add": 0, "maximum": -math.inf}
#: The array functions for the primitives that go by another name.
_FUNCTIONS = {
    "sub": "subtract", "mul": "multiply", "div": "divide", "neg": "negative", "lt": "less",
    "le": "less_equal", "eq": "equal", "ne": "not_equal", "or": "bitwise_or", "and": "bitwise_and",
    "xor": "bitwise_xor", "not": "logical_not", "shl": "left_shift", "shr": "right_shift",
    "popcount": "bitwise_count", "integer_power": "power",
}  # fmt: skip

_Shape = tuple[int, ...]
#: The shape, strides and dtype of a block, or None for a scalar.
_Kind = tuple[_Shape, _Shape, "np.dtype[Any]"] | None


class Formula:
    """A function from expressions to one expression, or to a tuple with one for each of ``folds``.

    A fold is None for a value at each point, and "add" or "maximum" for a reduction.
    """

    def __init__(self, build: Callable[..., Any], *folds: str | None) -> None:
        self.build, self.folds = build, folds or (None,)

    def __call__(self, backend: Backend, *operands: Any, dims: _Shape = ()) -> Any:
        """Return new C-ordered blocks. Reductions are over ``dims``, which they keep with extent 1.

        The first operand is a block, whose dtype the scalars take. Half precision is read as single.
        """
        kinds = [(x.shape, x.strides, x.dtype) if is_block(x) else None for x in operands]
        key: Any = backend
        results = _prepare(self, key, dims, *kinds)(operands)
        return results[0] if len(results) == 1 else results


@lru_cache(maxsize=1024)
def _prepare(
    formula: Formula, backend: Backend, dims: _Shape, *kinds: _Kind
) -> Callable[[Sequence[Any]], list[Array]]:
    blocks = [kind for kind in kinds if kind is not None]
    dtypes = [dtype for *_, dtype in blocks]
    loads = (Expr("load", dtype, value=k).widened() for k, dtype in enumerate(dtypes))
    params = [
        Expr("param", accumulator(dtypes[0]), value=k) for k in range(len(kinds) - len(blocks))
    ]
    unused = iter(params)
    built = formula.build(*(next(unused if kind is None else loads) for kind in kinds))
    values = built if isinstance(built, tuple) else (built,)

    shape = np.broadcast_shapes(*(block[0] for block in blocks))
    kept = tuple(1 if dim in dims else n for dim, n in enumerate(shape))
    made = [(kept if f else shape, v.dtype, f) for v, f in zip(values, formula.folds, strict=True)]

    identities = [(k, _IDENTITIES[fold]) for k, fold in enumerate(formula.folds) if fold]

    def allocate() -> list[Array]:
        results = [backend.empty(extents, dtype) for extents, dtype, _ in made]
        for k, identity in identities:
            results[k].fill(identity)
        return results

    if 0 in shape:
        return lambda operands: allocate()

    blocks += [(extents, dense(extents, dtype.itemsize), dtype) for extents, dtype, _ in made]
    loops, steps = joined(shape, [steps_along(shape, *block[:2]) for block in blocks])
    views = [viewer(block[1], loops, row) for block, row in zip(blocks, steps, strict=True)]
    arrays = tuple(dtype for *_, dtype in blocks)
    stores = (Store(len(dtypes) + k, v, formula.folds[k]) for k, v in enumerate(values))
    kernel = Kernel(arrays, tuple(param.dtype for param in params), arrays, tuple(stores))
    launch = backend.bind(kernel, [whole_nest(loops, len(blocks))], steps)
    where = [k for k, kind in enumerate(kinds) if kind is not None]
    others, scalar = (
        [k for k, kind in enumerate(kinds) if kind is None],
        accumulator(dtypes[0]).type,
    )

    def run(operands: Sequence[Any]) -> list[Array]:
        results = allocate()
        given = zip([operands[k] for k in where] + results, views, strict=True)
        launch(*[view(x) for x, view in given], *[scalar(operands[k]) for k in others])
        return results

    return run


def can_evaluate(node: Expr) -> bool:
    """Tell whether a node is a leaf, or has an array function for ``evaluated`` to call."""
    plain = node.op in ("const", "load", "param", "cast")
    return plain or hasattr(np, _FUNCTIONS.get(node.op, node.op))


def evaluated(xp: Any, roots: Sequence[Expr], values: dict[Expr, Any]) -> list[Any]:
    """Compute nodes by array functions, from ``values`` for their leaves, which gains the rest."""
    with np.errstate(all="ignore"):
        for node in operands_first([x for x in roots if x not in values], values):
            args = [values[arg] for arg in node.args]
            if node.op in ("const", "cast"):
                values[node] = args[0].astype(node.dtype) if args else node.value
            else:
                values[node] = getattr(xp, _FUNCTIONS.get(node.op, node.op))(*args)
    return [values[node] for node in roots]


def interpret(kernel: Kernel, accesses: Sequence[Array], params: Sequence[Any]) -> None:
    """Do a kernel without reductions by NumPy, given a host array for each access."""
    roots, values = [item.value for item in kernel.stores], dict[Expr, Any]()
    for node in nodes(roots):
        if node.op == "load":
            values[node] = accesses[node.value].copy()
        elif node.op == "param":
            values[node] = node.dtype.type(params[node.value])
    for item, new in zip(kernel.stores, evaluated(np, roots, values), strict=True):
        accesses[item.access][...] = new


def is_block(value: Any) -> bool:
    """Tell an array, of any device, from a scalar."""
    return hasattr(value, "strides") and not isinstance(value, np.generic)


def dense(shape: _Shape, itemsize: int) -> _Shape:
    """Return the strides of a C-ordered block."""
    return tuple(itemsize * math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def steps_along(shape: _Shape, extents: _Shape, strides: _Shape) -> _Shape:
    """Return a block's strides along the dims of the shape that it is broadcast to."""
    own = (by if n > 1 else 0 for n, by in zip(extents, strides, strict=True))
    return (*[0] * (len(shape) - len(extents)), *own)


def joined(shape: _Shape, steps: Sequence[_Shape]) -> tuple[_Shape, list[_Shape]]:
    """Join neighbouring dims that are one run of memory in every block. Return extents and strides."""
    loops: list[tuple[int, list[int]]] = []
    for n, *by in zip(shape, *steps, strict=True):
        if n > 1 and loops and loops[-1][1] == [n * stride for stride in by]:
            loops[-1] = loops[-1][0] * n, by
        elif n > 1:
            loops.append((n, by))
    loops = [(1, [0] * len(steps))] * (LOOPS - len(loops)) + loops
    return tuple(n for n, _ in loops), list(zip(*(by for _, by in loops), strict=True))


def viewer(strides: _Shape, loops: _Shape, steps: _Shape) -> Callable[[Array], Array]:
    """Return the function that gives a block with these strides one dim for each joined loop."""
    shape = tuple(n if by else 1 for n, by in zip(loops, steps, strict=True))
    if 0 not in strides:
        return methodcaller("reshape", shape)
    # A block that repeats its elements with a zero stride has to be cut before it is reshaped.
    cut = (*(slice(None if by else 1) for by in strides), ...)
    return lambda block: block[cut].reshape(shape)


def whole_nest(loops: _Shape, count: int) -> Nest:
    """Return the nest in which each of so many accesses goes over all of its own array."""
    axes = tuple(tuple(row) for row in np.eye(len(loops), dtype=int).tolist())
    return Nest(loops, tuple(Place(k, (0,) * len(loops), axes) for k in range(count)))
