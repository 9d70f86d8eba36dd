"""A log: the operators that one thread has put off on one mesh, and the tensors that wait for them.

Only operators enter it. Views, references and reads don't, since one rank may take them alone.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from weakref import ref

from hpctensor.comm.mesh import ProcessMesh
from hpctensor.core.buffer import Buffer
from hpctensor.core.op import Op, Plan
from hpctensor.core.tensor import DTensor, Scalar
from hpctensor.jit.record.trie import TRIE, Entry, Operand, Reorder
from hpctensor.jit.schedule.steps import Base, Param, Slots
from hpctensor.layout.geometry import Geometry
from hpctensor_kernels import Array

#: How long a thread waits for another to flush a tensor that it needs.
PATIENCE_SECONDS = 10.0

_new = object.__new__


class Log:
    """Pending work. A ``local`` log has only replicated tensors, so a rank may flush it alone."""

    #: Why it must be flushed before its mesh does anything else, if it must.
    due: str | None = None
    #: Whether it has an input that the host code owns, which any other may alias.
    foreign = False
    #: The bytes a rank of new arrays, which it may be all that keeps alive.
    held = 0
    #: Whether all its operands so far were plain and C-ordered, and so its results too.
    plain = True

    def __init__(self, key: Any, call: Any) -> None:
        """The ``key`` is the mesh, or for a local log a tuple of that."""
        self.key, self.local, self.call = key, type(key) is tuple, call
        self.mesh: ProcessMesh = key[0] if self.local else key
        # Ranks may cut a local log differently, which must change no bits.
        self.node = TRIE.root.flushing() if call.flush_subnormals and not self.local else TRIE.root
        self.values: Slots = []
        #: The slot of each input, by its id, and the input, which keeps that id in use.
        self.inputs: dict[int, tuple[int, DTensor]] = {}
        #: The first slot of each buffer among the inputs, and the buffers that it writes to.
        self.buffers: dict[Buffer, int] = {}
        self.written: set[Buffer] = set()
        #: The replicated operands of sharded work, with their slots, by their buffers' families.
        self.replicas: dict[Buffer, list[tuple[int, DTensor]]] = {}
        #: The families that autograd saved values of while those were pending.
        self.saved: set[Buffer] = set()
        #: The pending results among those values: each ``Saved``, its slot, and the selection of that.
        self.temporaries: list[tuple[Any, int, Any]] = []
        #: The buffers to copy saved values of after the flush, since this rank's user has their blocks.
        self.exposed: list[Buffer] = []
        self.made: list[Buffer] = []
        #: Views of pending results, by id: each, its buffer, and its block given the result's.
        self._views: dict[int, tuple[ref[DTensor], Buffer, Callable[[Array], Array]]] = {}

    def append(
        self, op: Op, plan: Plan, operands: Sequence[Any], static: dict[str, Any], errstate: Any
    ) -> DTensor | None:
        """Record an operator, and return its result or target. None means that it takes a flush first."""
        values = self.values
        key: list[Any] = [plan]
        first = len(values)
        for x in operands:
            if not isinstance(x, DTensor):
                values.append(x)
                continue
            buffer, view = x._buffer, x._view
            if buffer.log is not self and buffer.log is not None:
                return None
            if not buffer.plain or (view is not None and view.permuted):
                self.plain = False
            if x._spec.is_replicated and not self.local and buffer.result is None:
                key.append(self._replica(x))
                continue
            selection = view and view.selection
            if selection:
                x = x._base
            if buffer.result is not None:
                if buffer.result() is not x:  # A reshape, say, whose block takes the result's.
                    return None
                slot = buffer.slot
            else:
                slot = known[0] if (known := self.inputs.get(id(x))) else self._input(x)
            key.append((slot, selection) if selection else slot)
        node = self.node.children.get(found := tuple(key))
        if node is None:
            described = tuple(_described(operands, key[1:], first, self.local))
            node = self.node.extend(found, Entry(op, plan, static, described, len(values)))
        self.node = node
        if node.length >= node.limit:
            self.due = "the log is full"
        values.append(errstate)
        if plan.result is None:
            target: DTensor = operands[0]
            if (buffer := target._buffer).result is None:
                buffer.log = self
                self.written.add(buffer)
            return target
        result, buffer = _new(plan.kind), _new(Buffer)
        buffer.plain, buffer.log, buffer.result, buffer.slot = (
            True,
            self,
            ref(result),
            len(values) - 1,
        )
        result._spec, result._buffer = plan.result, buffer  # type: ignore[assignment]
        result._local = result._view = result._base = result._track = None
        self.made.append(buffer)
        return result

    def _input(self, x: DTensor) -> Any:
        """Give a tensor a slot, and return all that the log must know of it."""
        slot, buffer = len(self.values), x._shared()
        self.values.append(x._local)
        self.inputs[id(x)] = slot, x
        if buffer.foreign:
            self.foreign = True
        geometry = x._view and x._view.geometry
        return x._spec, geometry, self.buffers.setdefault(buffer, slot), buffer.foreign

    def _replica(self, x: DTensor) -> int | None:
        """Give a replicated operand a slot. If it is a scalar that has one, return that instead.

        One rank may write to it alone, which can't flush. So it is copied then, or if the host code
        could write to it unseen, now. Every use takes a slot, so that all ranks number them alike.
        """
        slot, block = len(self.values), x._local
        if type(x) is Scalar:  # Its block never changes, but a write gives it another.
            self.values.append(block)
            if (known := self.inputs.get(id(x))) and self.values[known[0]] is block:
                return known[0]
            self.inputs[id(x)] = slot, x
            return None
        self.held += x._spec.nbytes
        family = x._shared().family
        self.values.append(block.copy() if family.foreign and block is not None else block)
        self.replicas.setdefault(family, []).append((slot, x))
        return None

    def copy_replicas(self, family: Buffer) -> None:
        """Keep the present values of the replicated operands in some buffers, which are about to change."""
        for slot, x in self.replicas.pop(family, ()):
            if x._local is not None:
                self.values[slot] = self.values[slot].copy()

    def reorder(self, slot: int, geometry: Geometry) -> None:
        """Note that the latest result is not C-ordered."""
        entry = Reorder(slot, geometry)
        self.node = self.node.children.get(entry) or self.node.extend(entry, entry)

    def derive(self, view: DTensor, source: DTensor, block: Callable[[Array], Array]) -> None:
        """Note that a tensor's block will be ``block`` of that of the pending ``source``."""
        buffer = source._buffer
        if buffer.result() is not source:
            outer, inner = block, self._views[id(source)][2]
            block = lambda whole: outer(inner(whole))  # noqa: E731
        self._views[id(view)] = ref(view), buffer, block

    def waiting(self) -> tuple[int, list[tuple[DTensor, int, Any]]]:
        """Return the results that this rank still refers to, as a bit for each slot, and who does.

        Each of those comes with its slot, and unless it is the result itself, its function of that.
        """
        found: list[tuple[DTensor, int, Any]] = []
        live = 0
        for buffer in self.made:
            if (tensor := buffer.result()) is not None:
                found.append((tensor, buffer.slot, None))
                live |= 1 << buffer.slot
        for reference, buffer, block in self._views.values():
            if (tensor := reference()) is not None:
                found.append((tensor, buffer.slot, block))
                live |= 1 << buffer.slot
        return live, found

    def close(self) -> None:
        """Take the log's marks off its buffers."""
        for buffer in self.made:
            buffer.log = buffer.result = None
        for buffer in self.written:
            if buffer.log is self:
                buffer.log = None
        self.made, self._views = [], {}

    def wait(self, buffer: Buffer, action: str) -> None:
        """Wait, on another thread, until a buffer has its values."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while buffer.log is self:
            if time.monotonic() > deadline:
                raise RuntimeError(
                    f"{action}: another thread has yet to compute this tensor, in {self.call.name}: "
                    "call ht.flush() there before handing it over"
                )
            time.sleep(1e-4)


def _described(
    operands: Sequence[Any], keys: list[Any], slot: int, local: bool
) -> Iterator[Operand | Param]:
    """Spell out the keys that ``append`` gave the tensors. New slots begin at ``slot``."""
    remaining = iter(keys)
    for x in operands:
        if not isinstance(x, DTensor):
            yield Param(slot, type(x))
            slot += 1
            continue
        key, selection = next(remaining), x._view and x._view.selection
        if x._spec.is_replicated and not local and x._buffer.result is None:
            slot += key is not None
            key, selection = (x._spec, None, slot, False) if key is None else key, None
        elif selection:
            key = key[0]
        if isinstance(key, int):
            yield Operand(key, selection)
            continue
        spec, geometry, buffer, foreign = key
        geometry = geometry or Geometry.dense(spec.shape, spec.dtype.itemsize)
        yield Operand(slot, selection, Base(slot, spec, geometry, buffer, foreign))
        slot += 1
