"""Turning a run into one kernel, its halo exchanges, and the tensors that it leaves behind."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from hpctensor.comm.debug.counters import Event
from hpctensor.comm.moves import mover
from hpctensor.comm.steps import with_steps
from hpctensor.comm.transfer import Transfer
from hpctensor.core.assign import assign
from hpctensor.core.buffer import Buffer
from hpctensor.core.dispatch import lay_out, plan_for, refresh
from hpctensor.core.tensor import DTensor, wrap
from hpctensor.jit.schedule.fusion import Run, Statement, numbered
from hpctensor.jit.schedule.halos import Halos
from hpctensor.jit.schedule.steps import Access, Slots, fetcher
from hpctensor.jit.symbols import TracedScalar
from hpctensor.layout.spec import DTensorSpec
from hpctensor.layout.split import Shape, box_shape
from hpctensor_kernels import Array
from hpctensor_kernels.cpu.pool import POOLED_BYTES
from hpctensor_kernels.expr import Kernel, Store
from hpctensor_kernels.loops import Nest, Place

_BOUND_LAYOUTS = 16


class _Output(NamedTuple):
    """An array that each launch makes: how to start it, and what to do with it afterwards."""

    shape: Shape
    dtype: "np.dtype[Any]"
    make: Callable[[], Array]
    finish: Callable[[Slots, Array], None]


def like_stand_in(tensor: DTensor, model: DTensor) -> DTensor:
    """Give a step's real result what its stand-in was given after it was recorded."""
    tensor.__class__ = type(model)
    if model._view is not None and model._view.base is None and tensor._view is None:
        lay_out(tensor, model._geometry.order)
    return tensor


def allocator(spec: DTensorSpec, order: tuple[int, ...]) -> Callable[[], Array]:
    """Return a function that makes a block whose dims lie in ``order``, slowest first."""
    shape, dtype, empty = spec.local_shape, spec.dtype, spec.mesh.backend.empty
    if list(order) == sorted(order):
        return lambda: empty(shape, dtype)
    turned, back = tuple(shape[dim] for dim in order), tuple(np.argsort(order))
    return lambda: empty(turned, dtype).transpose(back)


class FusedRun:
    """The action that does a run. ``escaping`` are the buffers that anything outside it touches."""

    def __init__(self, run: Run, escaping: set[Buffer]) -> None:
        fresh = {result.buffer: result for result in run.results}
        stores = run.kept(escaping)
        reductions = [(s, value) for s, value in run.reductions if s.target.buffer in escaping]
        last = (
            reductions[-1][0].space
            if reductions
            else stores[-1][0].spec
            if stores
            else run.statements[0].space
        )
        self._tiling = run.pinned or last.tiling
        self._mesh = last.mesh
        self.idle = not stores and not reductions

        loads, params, values = numbered([value for _, value in stores + reductions])
        self._outputs: list[_Output] = []
        targets: list[Access | int] = []
        for target, value in stores:
            if target.buffer in fresh:
                targets.append(self._new_tensor(fresh[target.buffer]))
            elif any(load.key != target.key and load.overlaps(target) for load in loads):
                targets.append(self._deferred(target, value.dtype))
            else:
                targets.append(target)
        kernel_stores = [
            Store(len(loads) + i, value) for i, value in enumerate(values[: len(stores)])
        ]
        for (statement, _), value in zip(reductions, values[len(stores) :], strict=True):
            index, combine = self._total(statement)
            kernel_stores.append(
                Store(len(loads) + len(targets), value.cast(self._outputs[index].dtype), combine)
            )
            targets.append(index)

        in_place = [target for target in targets if isinstance(target, Access)]
        tensors = {access.slot: access for access in (*loads, *in_place)}
        self._slots = list(tensors)
        self._written = list(dict.fromkeys(target.slot for target in in_place))
        self._tied = [slot for slot, access in tensors.items() if access.buffer.tied]
        arrays = {slot: i for i, slot in enumerate(tensors)}
        halos = Halos(self._tiling, loads, arrays, len(arrays) + len(self._outputs))
        self._exchanges = [
            (Transfer(self._mesh, route, "halo"), arrays[slot], (size,), tensors[slot].spec.dtype)
            for slot, route, size in halos.exchanges
        ]
        self._spare_ghosts: list[tuple[list[Array], list[Any]]] = []
        self._keeps_ghosts = all(
            n * dtype.itemsize < POOLED_BYTES for *_, (n,), dtype in self._exchanges
        )
        self._kernel = Kernel(
            arrays=(
                *(a.spec.dtype for a in tensors.values()),
                *(o.dtype for o in self._outputs),
                *(e[3] for e in self._exchanges),
            ),
            params=tuple(param.dtype for param in params),
            accesses=(
                *(load.spec.dtype for load in loads),
                *(store.value.dtype for store in kernel_stores),
            ),
            stores=tuple(kernel_stores),
        )
        self._nests: tuple[list[Nest], list[Nest]] = [], []
        for cell, places, on_rim in halos.cells():
            corner = tuple(low for low, _ in cell)
            places += [
                halos.place(t, corner) if isinstance(t, Access) else self._place(t, corner)
                for t in targets
            ]
            self._nests[on_rim].append(Nest(box_shape(cell), tuple(places)))
        self._scalars = [None if isinstance(p.value, TracedScalar) else p.value for p in params]
        self._traced = [
            (i, p.value.slot)
            for i, p in enumerate(params, len(self._kernel.arrays))
            if isinstance(p.value, TracedScalar)
        ]
        self._bound: dict[tuple[Any, ...], list[Any]] = {}

    def __call__(self, slots: Slots) -> None:
        """Start the exchanges, compute the interior, then the rim."""
        for slot in self._tied:
            refresh(slots[slot])
        # Plain loops: at small sizes a comprehension's or a zip's set-up shows.
        arrays, layout = [], []
        for slot in self._slots:
            arrays.append(block := slots[slot]._local)
            layout.append(block.strides)
        for output in self._outputs:
            arrays.append(output.make())
        try:
            ghosts, exchanges = prepared = self._spare_ghosts.pop()
        except IndexError:
            ghosts, exchanges = prepared = self._new_ghosts()
        arrays += ghosts  # These and the outputs are always laid out alike.
        interior, rim = self._bound.get(tuple(layout)) or self._bind(tuple(layout), arrays)
        args = arrays + self._scalars
        for i, slot in self._traced:
            args[i] = slots[slot]

        pending = []
        for source, start, wait in exchanges:
            pending.append((wait, start(arrays[source])))
        if interior is not None:
            interior(*args)
        for wait, started in pending:
            wait(started)
        if rim is not None:
            rim(*args)

        if self._keeps_ghosts:
            self._spare_ghosts.append(prepared)
        for slot in self._written:
            slots[slot]._shared().written()
        if self._outputs:
            for output, array in zip(self._outputs, arrays[len(self._slots) :], strict=False):
                output.finish(slots, array)

    def tensors(self, slots: Slots) -> list[DTensor]:
        """Return the existing tensors that the run reads or writes."""
        return [slots[slot] for slot in self._slots]

    @property
    def finishers(self) -> list[Callable[..., Any]]:
        """What runs after the kernel, to reduce or move each of its outputs."""
        return [output.finish for output in self._outputs]

    @property
    def halos(self) -> list[Event]:
        """This rank's part in each exchange."""
        return [carry.event(dtype.itemsize) for carry, _, _, dtype in self._exchanges]

    def _new_ghosts(self) -> tuple[list[Array], list[Any]]:
        """Return ghost buffers, and for each its source's number and how to start and end filling it."""
        ghosts = [self._mesh.backend.empty(shape, dtype) for *_, shape, dtype in self._exchanges]
        pairs = zip(self._exchanges, ghosts, strict=True)
        return ghosts, [(source, *carry.into(ghost)) for (carry, source, _, _), ghost in pairs]

    def _bind(self, layout: tuple[Any, ...], arrays: list[Array]) -> list[Any]:
        if len(self._bound) >= _BOUND_LAYOUTS:
            self._bound.clear()
        bind, strides = self._mesh.backend.bind, tuple(array.strides for array in arrays)
        bound = self._bound[layout] = [
            bind(self._kernel, nests, strides) if nests else None for nests in self._nests
        ]
        return bound

    def _space(self, dtype: Any) -> DTensorSpec:
        return DTensorSpec.of(self._mesh, self._tiling.splits, dtype)

    def _place(self, output: int, corner: tuple[int, ...]) -> Place:
        """Return where a cell lies in an output, which does not move along its dims of extent 1."""
        moving = [int(n > 1) for n in self._outputs[output].shape]
        steps = (tuple(m * (d == k) for d, m in enumerate(moving)) for k in range(len(moving)))
        return Place(
            len(self._slots) + output,
            tuple(i * m for i, m in zip(corner, moving, strict=True)),
            tuple(steps),
        )

    def _add(self, output: _Output) -> int:
        self._outputs.append(output)
        return len(self._outputs) - 1

    def _block(
        self, spec: DTensorSpec, order: tuple[int, ...], finish: Callable[[Slots, Array], None]
    ) -> int:
        return self._add(_Output(spec.local_shape, spec.dtype, allocator(spec, order), finish))

    def _new_tensor(self, result: Access) -> int:
        computed = self._space(result.spec.dtype)
        return self._block(
            computed, result.base._geometry.order, _keeper(result, computed, lambda block: block)
        )

    def _deferred(self, target: Access, dtype: Any) -> int:
        """Write to scratch first, because other points still have to read the target."""
        spec, fetch = self._space(dtype), fetcher(target)
        return self._block(
            spec,
            tuple(range(spec.ndim)),
            lambda slots, block: assign(fetch(slots), wrap(block, spec)),
        )

    def _total(self, statement: Statement) -> tuple[int, str]:
        step, space = statement.step, self._space(statement.space.dtype)
        plan = plan_for(step.args[0], [space], step.static)
        reduction, computed = plan.reduction, plan.result
        assert reduction is not None and isinstance(computed, DTensorSpec)
        dtype = reduction.dtype
        if reduction.combine == "add" and dtype.kind in "fc":
            dtype = np.result_type(
                dtype, np.float64
            )  # A running total needs more digits than NumPy's pairwise one.
        shape = tuple(1 if dim in reduction.dims else n for dim, n in enumerate(space.local_shape))
        start, empty, inside = (
            reduction.identity,
            self._mesh.backend.empty,
            self._mesh.rank is not None,
        )

        def make() -> Array:
            total = empty(shape, dtype)
            total.fill(start)
            return total

        finish = (
            reduction.finish if inside else lambda _: empty(computed.local_shape, computed.dtype)
        )
        return self._add(
            _Output(shape, dtype, make, _keeper(statement.target, computed, finish))
        ), reduction.combine


def _keeper(
    result: Access, computed: DTensorSpec, finish: Callable[[Array], Array]
) -> Callable[[Slots, Array], None]:
    """Return the action that makes a step's result of an array, in the spec that the trace gave it."""
    slot, spec, model = result.slot, result.spec, result.base
    move = None if computed is spec else mover(computed, spec, copy=True)

    def keep(slots: Slots, array: Array) -> None:
        block = finish(array)
        slots[slot] = like_stand_in(wrap(block if move is None else move(block), spec), model)

    return with_steps(keep, finish, *filter(None, [move]))
