"""Ufuncs on large blocks, whose time is that of their passes over memory.

The result comes from the pool, or overwrites a temporary. An operand that is only shifted, as the
slices of a stencil are, is read where it lies, so that only its edges are copied.
"""

import sys
from collections.abc import Callable
from typing import Any

from hpctensor.comm.moves import kind_of, mover
from hpctensor.comm.transfer import Transfer
from hpctensor.core.op import Op, Plan, gathers
from hpctensor.layout.routes import Route, route
from hpctensor.layout.spec import DTensorSpec
from hpctensor.ops import temporaries
from hpctensor.sharding.schema import OpSchema
from hpctensor_kernels import Array

#: Parts of an operand: the index of each in the result's block, and its values.
Parts = list[tuple[Any, Array]]
#: A stencil's result gets up to this many spare rows at each end, and one for so many of its own.
#: The next term may be cut a row away, and can then still overwrite it.
_MARGIN, _ROWS_A_MARGIN = 2, 64


class Streamed:
    """The kernel of a ufunc with a large block of ``result``."""

    def __init__(self, function: Callable[..., Array], result: DTensorSpec) -> None:
        self.function, self.shape, self.dtype = function, result.local_shape, result.dtype
        self.backend = result.mesh.backend

    def __call__(self, *blocks: Array, out: Array = None) -> Array:
        """Apply the ufunc to aligned blocks."""
        if any(
            getattr(x, "ndim", 0) > 1 and 0 < abs(x.strides[0]) < abs(x.strides[-1]) for x in blocks
        ):
            return self.function(*blocks)  # NumPy keeps the order of transposed operands.
        return self.function(*blocks, out=self._new() if out is None else out)

    def _new(self, margin: int = 0) -> Array:
        return self.backend.empty((self.shape[0] + 2 * margin, *self.shape[1:]), self.dtype)

    def after(self, moves: dict[int, tuple[DTensorSpec, DTensorSpec]]) -> Callable[..., Array]:
        """Return the kernel with its operands' moves, which send what they would in any plan."""
        shifted = next(
            (
                place
                for place, (have, want) in moves.items()
                if want.local_shape == self.shape and kind_of(have.tiling, want.tiling) == "halo"
            ),
            None,
        )
        steps = {i: _in_parts(*pair) if i == shifted else mover(*pair) for i, pair in moves.items()}

        # By operand, how many rows after its block the result's begins, if that is all that differs.
        shifts = {
            i: want.box[0][0] - have.box[0][0]
            if i == shifted and have.box[1:] == want.box[1:]
            else None
            for i, (have, want) in moves.items()
        }

        def run(*operands: Any) -> Array:
            temporaries.require_intact(operands)
            blocks = [steps[i](x) if i in steps else x for i, x in enumerate(operands)]
            frame, out, margin = temporaries.expression(sys._getframe(1)), None, 0
            for i, x in enumerate(operands):
                if frame and out is None and (shift := shifts.get(i, 0)) is not None:
                    whole = i == shifted or getattr(x, "shape", None) == self.shape
                    out = (
                        temporaries.spare(frame, x, self.shape, self.dtype, shift)
                        if whole
                        else None
                    )
            if shifted is None:
                out = self(*blocks, out=out)
            else:
                if out is None:
                    margin = min(_MARGIN, self.shape[0] // _ROWS_A_MARGIN) if frame else 0
                    out = self._new(margin)
                self._by_part(blocks, shifted, out[margin : len(out) - margin])
            return (
                temporaries.noted(frame, out, margin) if frame and out.flags.c_contiguous else out
            )

        return run

    def _by_part(self, blocks: list[Any], shifted: int, out: Array) -> None:
        parts = blocks.pop(shifted)
        spread = self.backend.xp.broadcast_to
        for index, part in parts:
            others = [spread(x, self.shape)[index] if getattr(x, "ndim", 0) else x for x in blocks]
            self.function(*others[:shifted], part, *others[shifted:], out=out[index])


def _in_parts(have: DTensorSpec, want: DTensorSpec) -> Callable[[Array], Parts]:
    """Plan a move that leaves this rank's own part where it is."""
    mesh, whole = have.mesh, route(have.tiling, want.tiling)
    kept = [[index for peer, index in side if peer == mesh.me] for side in whole]
    remote = Route(*([piece for piece in side if piece[0] != mesh.me] for side in whole))
    carry = Transfer(mesh, remote, "halo")
    carry.itemsize = have.dtype.itemsize

    def fetch(block: Array) -> Parts:
        # Only the edges of this are ever touched.
        landed = carry(block, mesh.backend.empty(want.local_shape, want.dtype))
        own = [(taken, block[given]) for given, taken in zip(*kept, strict=True)]
        return own + [(index, landed[index]) for _, index in remote.receives]

    return fetch


class UfuncOp(Op):
    """An operator that leaves the moves of its operands to a ``Streamed`` kernel."""

    def plan(self, schema: OpSchema) -> Plan:
        """Make the plan for a schema, ready to run."""
        plan = super().plan(schema)
        if isinstance(plan.kernel, Streamed) and plan.run is not None:
            specs = {i: x for i, x in enumerate(schema.args_schema) if isinstance(x, DTensorSpec)}
            pairs = zip(specs.items(), plan.operands or (), strict=True)
            moves = {i: (have, want) for (i, have), want in pairs if have is not want}
            if not any(gathers(*pair) for pair in moves.values()):
                plan.run = plan.kernel.backend.on_device(plan.kernel.after(moves))
        return plan
