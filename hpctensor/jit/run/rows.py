"""Running a row run, through the row formulas that the library's own softmax and norms use."""

import math
from collections.abc import Callable
from typing import Any

from hpctensor.comm.steps import LAUNCH, Steps
from hpctensor.core.views import selector
from hpctensor.jit.run.fused import Scalars
from hpctensor.jit.schedule.fusion import numbered
from hpctensor.jit.schedule.rows import RowRun, in_pass
from hpctensor.jit.schedule.steps import Access, Slots
from hpctensor_kernels import Array
from hpctensor_kernels.expr import APPROXIMATE, Expr, nodes
from hpctensor_kernels.folds import parked
from hpctensor_kernels.rows import RowFormula


class FusedRows:
    """The action that does a row run. ``needed`` are the slots that anything after it uses."""

    steps: Steps = (LAUNCH,)

    def __init__(self, run: RowRun, needed: set[int]) -> None:
        stores, self._space, self._lead = run.kept(needed), run.space, run.lead
        self._targets = [target for target, _ in stores]
        loads, params, values = numbered([value for _, value in stores])
        wide = [
            v for t, v in zip(self._targets, values, strict=True) if t.spec.shape == run.space.shape
        ]
        parks = wide == values[-1:] and wide[0].dtype == run.dense.spec.dtype
        dear = _worth_parking(values) if parks else None

        def fused_rows(first: Expr, /, *operands: Expr) -> tuple[Expr, ...]:
            new: dict[Expr, Expr] = {}
            for node in nodes(values):
                if node.op in ("load", "param"):
                    new[node] = operands[node.value + len(loads) * (node.op == "param")]
                else:
                    made = Expr(node.op, node.dtype, tuple(map(new.get, node.args)), node.value)  # type: ignore[arg-type]
                    new[node] = parked(made) if node is dear else made
            # Each result is a node of its own, and a value is parked in the first.
            return tuple(Expr("cast", x.dtype, (new[x],)) for x in reversed(values))

        # The operands after the first are named "operands", "0", "1" and so on.
        moving = [*map(run.varies, loads), *[False] * len(params)]
        names = ["operands", *map(str, range(len(moving)))]
        per_row = (name for name, moves in zip(names, moving, strict=False) if not moves)
        self._formula = RowFormula(fused_rows, *per_row)
        self._views = [(x.slot, self._viewer(x, run.varies(x))) for x in (run.dense, *loads)]
        self._scalars, self._dtypes = Scalars(params), [param.dtype for param in params]

    def _viewer(self, access: Access, varies: bool) -> Callable[[Array], Array]:
        """Return the function that gives a load's part for my rows, with the dims of the space."""
        lead, view = self._lead, selector(access.base.spec, access.mapping)
        pairs = zip(self._space.box[:lead], access.spec.box, strict=False)
        index: list[Any] = [
            slice(low - origin, high - origin) for (low, high), (origin, _) in pairs
        ]
        if not varies:
            index += [0] * (access.spec.ndim - lead) + [None] * (self._space.ndim - lead)
        return lambda block: view(block)[tuple(index)]

    def __call__(self, slots: Slots) -> None:
        """Compute the rows of this rank."""
        space, backend = self._space, self._space.mesh.backend
        made = [None] * len(self._targets)
        if 0 not in space.local_shape:
            blocks = [view(slots[slot]) for slot, view in self._views]
            for value, dtype in zip(self._scalars.read(slots), self._dtypes, strict=True):
                blocks.append(backend.xp.full((1,) * space.ndim, value, dtype))
            found = self._formula(backend, *blocks, dims=tuple(range(self._lead, space.ndim)))
            made = [*map(backend.xp.asarray, found[::-1] if isinstance(found, list) else [found])]
        for target, block in zip(self._targets, made, strict=True):
            shape = target.spec.local_shape
            if block is None or block.size != math.prod(shape):
                block, same = backend.empty(shape, target.spec.dtype), block
                if same is not None:  # It is the same all along a row, or in all rows.
                    block.reshape(*shape[: self._lead], -1)[...] = same.reshape(
                        *same.shape[: self._lead], -1
                    )
            slots[target.slot] = block.reshape(shape)


def _worth_parking(values: list[Expr]) -> Expr | None:
    """Return a long formula that a fold needs and the last value needs again, if there is one."""
    folded = {x for node in nodes(values) if node.op == "fold" for x in in_pass(node.args[0])}
    last = values[-1]
    again = (x for x in in_pass(last) if x in folded and x.dtype == last.dtype)
    return next((x for x in again if x.op in APPROXIMATE), None)
