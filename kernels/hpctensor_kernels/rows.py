"""Row formulas: functions of whole rows, such as softmax, run as one kernel or pass by pass."""

import inspect
import math
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, cast

import numpy as np

from hpctensor_kernels import Array, Backend
from hpctensor_kernels.expr import Expr
from hpctensor_kernels.folds import COLUMN, LENGTH, Kind, RowProgram, RowStrides, substituted
from hpctensor_kernels.formula import (
    LOOPS,
    Formula,
    dense,
    evaluated,
    is_block,
    joined,
    steps_along,
    viewer,
)

_Shape = tuple[int, ...]


class Share(NamedTuple):
    """The part that a rank holds of rows that are cut."""

    #: Its first column, and the length of a whole row.
    start: int
    length: int
    #: Combines an array with those of the rows' other holders, by "add" or "maximum".
    pool: Callable[[Array, str], Array]


class RowFormula:
    """A function from expressions to one or several, which may fold their rows: see ``folds``.

    The parameters named in ``per_row`` take one value for each row.
    """

    def __init__(self, build: Callable[..., Any], *per_row: str) -> None:
        self.build, self.per_row = build, per_row

    def __call__(
        self, backend: Backend, *operands: Any, dims: _Shape, share: Share | None = None
    ) -> Any:
        """Return new C-ordered blocks. Rows run along ``dims``, where a per-row result has extent 1.

        The first operand is a float32 or float64 block, and the others broadcast to it, or are
        scalars or None. Without ``share``, rows are whole, and those that run along the last dims
        take one kernel.
        """
        kinds = [
            (x.shape, x.strides, x.dtype) if is_block(x) else None if x is None else float
            for x in operands
        ]
        run = _prepare(self, cast(Hashable, backend), dims, share is None, *kinds)
        results = run(operands, share)
        return results[0] if len(results) == 1 else results


_Runner = Callable[[Sequence[Any], Share | None], list[Array]]


@lru_cache(maxsize=256)
def traced(formula: RowFormula, *kinds: Kind) -> RowProgram:
    """Return a formula's program for operands of these kinds."""
    code = inspect.signature(formula.build).parameters
    names = [*code, *map(str, range(len(kinds)))]  # The numbers are for ``*args``.
    return RowProgram(formula.build, dict(zip(names, kinds, strict=False)), formula.per_row)


@lru_cache(maxsize=1024)
def _prepare(
    formula: RowFormula, backend: Backend, dims: _Shape, whole: bool, *kinds: Any
) -> _Runner:
    # A dtype equals ``float`` and None, so its character stands for it in the key.
    program = traced(formula, *(k[2].char if isinstance(k, tuple) else k for k in kinds))
    shape, where = kinds[0][0], [k for k, kind in enumerate(kinds) if isinstance(kind, tuple)]
    scalars, lead = [k for k, kind in enumerate(kinds) if kind is float], len(shape) - len(dims)
    kept = tuple(1 if dim in dims else n for dim, n in enumerate(shape))

    def in_passes(operands: Sequence[Any], share: Share | None) -> list[Array]:
        values = dict(zip(program.loads, (operands[k] for k in where), strict=True))
        values.update(zip(program.params, (np.float64(operands[k]) for k in scalars), strict=True))
        return _run_passes(program, backend, values, dims, share)

    if not whole or 0 in shape or not dims or dims != tuple(range(lead, len(shape))):
        return in_passes

    steps = [steps_along(shape, *kinds[k][:2]) for k in where]
    varies = [load in program.varying for load in program.loads]
    loops, outer = joined(shape[:lead], [by[:lead] for by in steps])
    copies = {}
    for k, by, along, load in zip(where, steps, varies, program.loads, strict=True):
        row = shape[lead:] if along else kept[lead:]
        if len(loops) > LOOPS:
            copies[k] = shape[:lead] + row
        elif by[lead:] != steps_along(row, row, dense(row, load.dtype.itemsize)):
            copies[k] = ((1,) * len(shape) + kinds[k][0])[-len(shape) :][:lead] + row

    def on_copies(operands: Sequence[Any], share: Share | None) -> list[Array]:
        given = list(operands)
        for k, extents in copies.items():
            given[k] = backend.empty(extents, operands[k].dtype)
            given[k][...] = operands[k]
        made = formula(backend, *given, dims=dims)
        return made if isinstance(made, list) else [made]

    if copies:
        return on_copies
    length = math.prod(shape[lead:])
    launch = backend.bind_rows(program, RowStrides(loops, length, tuple(outer)))
    if launch is None:
        return in_passes
    views = [
        (k, viewer(kinds[k][1], (*loops, length), (*by, along)))
        for k, by, along in zip(where, outer, varies, strict=True)
    ]
    made = [(shape if x in program.varying else kept, x.dtype) for x in program.results]

    def fused(operands: Sequence[Any], share: Share | None) -> list[Array]:
        results = [backend.empty(extents, dtype) for extents, dtype in made]
        launch(
            *[view(operands[k]) for k, view in views],
            *[result.reshape(-1) for result in results],
            *[np.float64(operands[k]) for k in scalars],
        )
        return results

    return fused


def _run_passes(
    program: RowProgram,
    backend: Backend,
    values: dict[Expr, Any],
    dims: _Shape,
    share: Share | None,
) -> list[Array]:
    """Run a generated kernel for each pass, and between them array functions on the rows' values."""
    xp, shape = backend.xp, values[program.loads[0]].shape
    length = math.prod(shape[dim] for dim in dims) if share is None else share.length
    values[LENGTH] = np.float64(max(length, 1))
    if COLUMN in program.nodes:
        (dim,), start = dims, 0 if share is None else share.start
        columns = xp.arange(start, start + shape[dim], dtype=np.int64)
        values[COLUMN] = columns.reshape(shape[dim], *[1] * (len(shape) - dim - 1))

    stores = [x for x in program.results if x in program.varying]
    for nodes in filter(None, [*program.passes, stores]):
        formula, inputs = _pass(program, *nodes)
        made = formula(backend, *evaluated(xp, inputs, values), dims=dims)
        if share is not None and nodes is not stores:
            made = share.pool(xp.stack(made) if len(nodes) > 1 else made, nodes[0].value)
        values.update(zip(nodes, made if len(nodes) > 1 else [made], strict=True))
    return evaluated(xp, program.results, values)


@lru_cache(maxsize=1024)
def _pass(program: RowProgram, *nodes: Expr) -> tuple[Formula, list[Expr]]:
    """Return the formula that gives some folds, or some results, and the nodes that it takes."""
    roots = [node.args[0] if node.op == "fold" else node for node in nodes]
    inputs = program.inputs(roots)

    def build(*leaves: Expr) -> tuple[Expr, ...]:
        new = {old: leaf.cast(old.dtype) for old, leaf in zip(inputs, leaves, strict=True)}
        return substituted(roots, new)

    return Formula(build, *(node.value if node.op == "fold" else None for node in nodes)), inputs
