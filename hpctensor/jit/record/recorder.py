"""The recorder: which of a thread's operators are put off, and when their logs are flushed.

A flush of sharded work communicates. So it happens only in calls that all ranks of its mesh make, and
for reasons that they all see. Work on replicated tensors has a local log, which any rank may flush.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

import numpy as np

from hpctensor.autograd.saved import shield
from hpctensor.comm.debug.counters import LISTENERS
from hpctensor.comm.debug.source import Line
from hpctensor.comm.job.runtime import DEBUG
from hpctensor.comm.mesh import ProcessMesh, world_ranks
from hpctensor.core.assign import as_element
from hpctensor.core.dispatch import ordered
from hpctensor.core.observe.profile import open_profiles
from hpctensor.core.op import Op, Plan
from hpctensor.core.state import ALONE, STATE, WATCHERS
from hpctensor.core.tensor import DTensor
from hpctensor.jit.record import cuts
from hpctensor.jit.record.eligibility import Eligibility, eligibility
from hpctensor.jit.record.log import Log
from hpctensor.jit.record.masked_statements import statement_at
from hpctensor.jit.record.rematerialization import rematerialize
from hpctensor.jit.record.shortcut import Script, UnrepeatableError
from hpctensor.jit.record.windows import THINNESS
from hpctensor.jit.run.errstate import ERRSTATE, LENIENT, is_strict
from hpctensor.layout.geometry import result_order
from hpctensor.layout.spec import DTensorSpec
from hpctensor_kernels.dtypes import is_float

#: A log is flushed once it may be all that keeps this many bytes a rank alive.
HELD_BYTES = 64 << 20


class Call:
    """One call of a jitted function.

    It is ``sealed`` if its code proves that all ranks keep the same tensors: see ``purity``.
    """

    #: What it has run, while it may still get a shortcut.
    script: Script | None = None

    def __init__(self, name: str, flush_subnormals: bool, sealed: bool = False) -> None:
        self.name, self.flush_subnormals, self.sealed = name, flush_subnormals, sealed
        #: The meshes on which it has used the values of sharded tensors.
        self.interrupted: set[ProcessMesh] = set()
        #: By a log's key: its poor flushes in a row, and how many slight operators are to run at once.
        self.poor: dict[Any, int] = {}
        self.unrecorded: dict[Any, int] = {}

    def note_flush(self, log: Log) -> None:
        """Stop recording for a while where products or the like keep cutting a log short."""
        # A sealed call may be repeated without its Python, and only kernels flush subnormals.
        poor = log.node.poor and not (self.sealed or self.flush_subnormals)
        self.poor[log.key] = count = self.poor.get(log.key, 0) + 1 if poor else 0
        self.unrecorded[log.key] = cuts.UNRECORDED * (count >= cuts.POOR_FLUSHES)

    @contextmanager
    def backward(self) -> Iterator[None]:
        """Record the backward pass of this call's operators, unless that is in a jitted call itself."""
        if STATE.recorder is not None and STATE.recorder.call is not None:
            yield
            return
        recorder, ended = enter(call := Call(self.name, self.flush_subnormals)), None
        try:
            yield
            ended = "its backward pass ends"
        finally:
            recorder.leave(call, ended)


class Recorder:
    """One thread's logs. See ``core.state.Recorder`` for the methods that the library calls."""

    dry = saving = False

    def __init__(self) -> None:
        self.logs: dict[Any, Log] = {}
        self.call: Call | None = None
        self.postponing = self.depth = 0
        self._owed: list[Log] = []
        #: Whether the left side of the latest ``a[m] += ...`` was put off.
        self._updating = False

    def adopt(self, tensor: Any) -> Any:
        """Return a tensor as it is."""
        return tensor

    def record(self, op: Op, plan: Plan, operands: Sequence[Any], static: dict[str, Any]) -> Any:
        """Return an operator's pending result, or None once its operands are ready for it to run."""
        terms = plan.memo or eligibility(plan, operands)
        if (key := terms.log) is None or self.call is None:
            if self._owed and _continues(self._owed[-1], plan, operands):
                made = self._owed[-1].append(op, plan, operands, static, ERRSTATE.get())
                self._appended(self._owed[-1])
                return made
            return self._at_once(op, plan, operands)
        if terms.slight and self.call.unrecorded.get(key) and key not in self.logs:
            self.call.unrecorded[key] -= 1
            return self._at_once(op, plan, operands)
        errstate = ERRSTATE.get()
        if (errstate is not LENIENT[0] and is_strict()) or (
            terms.picky and not self._admits(terms, operands)
        ):
            return self._at_once(op, plan, operands)
        if plan.check is not None and not self.dry:
            plan.check(operands)
        log = self.logs.get(key)
        if plan.result is None and self._writes_at_once(log, operands):
            return self._at_once(op, plan, operands)
        if log is not None and (log.due or log.held > HELD_BYTES or log.call is not self.call):
            self._flush(log, log.due or "the log holds too much memory")
            log = None
        if log is None:
            log = self.logs[key] = Log(key, self.call)
        if plan.result is None and log.local and (main := self.logs.get(log.mesh)):
            main.copy_replicas(operands[0]._shared().family)
        made = log.append(op, plan, operands, static, errstate)
        if made is None:
            self._flush(log, f"{op.name} reads a reshaped or detached result")
            for x in operands:
                if isinstance(x, DTensor):
                    self._ready(x, op.name)
            return self.record(op, plan, operands, static)
        if self.dry:
            self._appended(log)
        if not log.plain:
            ordered(made, plan, operands)
        if terms.gathers:
            log.due = f"{op.name} makes a replicated result"
            self._owed.append(log)
            self.resume()
        return made

    def defers(self, frame: FrameType, possible: bool) -> bool:
        """Tell whether the ``a[m]`` that a frame is at may be put off, if that is ``possible``."""
        if self.call is None or (found := statement_at(frame)) is None:
            return False
        statement, updated = found
        lenient = ERRSTATE.get() is LENIENT[0] or not is_strict()
        defers = possible and lenient and statement.is_closed(frame)
        if updated:
            self._updating = defers
        return defers and (self._updating or not statement.in_place)

    def _writes_at_once(self, log: Log | None, operands: Sequence[Any]) -> bool:
        """Tell whether a write that could be recorded should not be."""
        target = operands[0]
        buffer, view = target._buffer, target._view
        if buffer.parent is not None and buffer.family.foreign:  # The host's array follows at once.
            self.flush(
                "a write to a tied copy", ALONE if target._spec.is_replicated else target.mesh
            )
            return True
        # An entry in a table of results has nothing to fuse with, and would make each log a new one.
        # Unlike a boundary's, its value has been read from the mesh earlier in this call.
        thin = view and view.selection and target._spec.size * THINNESS <= target._base._spec.size
        if not thin or self.call is None or target.mesh not in self.call.interrupted:
            return False
        if log is None:
            return True
        tensors = (x._buffer for x in operands if isinstance(x, DTensor))
        return buffer not in log.buffers and all(x.log is not log for x in tensors)

    def _admits(self, terms: Eligibility, operands: Sequence[Any]) -> bool:
        """Tell whether a plan that can be recorded should be, given its operands."""
        for place, dtype in terms.ints:
            if not 0 <= operands[place] < 128:
                if abs(operands[place]) >> 53:  # It may round twice on its way to a kernel.
                    return False
                try:
                    with np.errstate(over="ignore"):
                        as_element(operands[place], dtype)
                except OverflowError:  # NumPy decides: it may raise, or, in a comparison, not.
                    return False
        local = type(terms.log) is tuple
        for place in terms.replicas:
            buffer = (x := operands[place])._buffer
            foreign = (buffer if buffer.parent is None else buffer.family).foreign
            if foreign and (local or x._spec.nbytes > HELD_BYTES):
                return False  # The host code may change it at any time, and a copy would not pay.
            if not local and buffer.log is not None:
                self._complete(x, "sharded work")
        if terms.follows:
            log = self.logs.get(terms.log)
            return bool(log) and any(
                isinstance(x, DTensor) and x._buffer.log is log for x in operands
            )
        return True

    def _at_once(self, op: Op, plan: Plan, operands: Sequence[Any]) -> Any:
        call = self.call
        for place, x in enumerate(operands):
            if not isinstance(x, DTensor):
                continue
            if call is not None and not x._spec.is_replicated:
                call.interrupted.add(x._spec.mesh)
                if plan.calls_user:
                    self.flush(op.name, x.mesh)
            if self.logs or x._buffer.log:
                self._ready(x, op.name, plan.result is None and not place)
        if self.logs:
            for spec in (
                plan.result if isinstance(plan.result, tuple) else filter(None, [plan.result])
            ):
                self.hold(spec)
        if call is not None and (script := call.script) is not None:
            # An error in a repetition must not lose work that was recorded before it.
            floating = plan.order is result_order and is_float(plan.result.dtype)  # type: ignore[union-attr]
            if plan.pointwise or plan.reduction or floating or not self.logs:
                with suppress(UnrepeatableError):
                    return script.run_operator(plan, operands)
            call.script = None
        return None

    def _ready(self, tensor: DTensor, action: str, write: bool = False) -> None:
        self._complete(tensor, action, write)
        if (log := tensor._buffer.log) is not None:
            log.wait(tensor._buffer, action)

    def _appended(self, log: Log) -> None:
        """Only a dry recorder is told this."""

    def hold(self, spec: DTensorSpec) -> None:
        """Count a new array, which later operators in the log may be all that keeps alive."""
        if log := self.logs.get((spec.mesh,) if spec.is_replicated else spec.mesh):
            if log.held > HELD_BYTES:
                self._flush(log, "the log holds too much memory")
            else:
                log.held += spec.largest_block * spec.dtype.itemsize

    def require(self, tensor: DTensor, action: str, write: bool, alone: bool) -> None:
        """Finish what must precede a use of a tensor's block. If ``alone``, don't communicate."""
        if self.call is not None:
            self.call.script = None
        if self.logs:
            self._complete(tensor, action, write, alone)

    def _complete(
        self, tensor: DTensor, action: str, write: bool = False, alone: bool = False
    ) -> None:
        buffer, spec = tensor._buffer, tensor._spec
        main, marked = self.logs.get(spec.mesh), buffer.log
        if spec.is_replicated:
            log = self.logs.get((spec.mesh,))
            if write and main is not None:
                main.copy_replicas(buffer.family)
            if marked is not None and marked is main:  # A reduction is still to return it.
                log = main
        else:
            log = main
        if log is not None and (
            marked is log
            or buffer in (log.buffers if write else log.written)
            or (not alone and log.due)
            or (not alone and (buffer.foreign or log.foreign) and (write or log.written))
        ):
            if alone and not log.local:
                raise RuntimeError(
                    f"{action}: {log.call.name} has pending work on this tensor, and finishing that "
                    "communicates: call ht.flush() on every rank first"
                )
            self._flush(log, log.due or f"{action} needs values")
        if buffer.log is not None:  # It is another thread's, which may be waiting for this one.
            self.flush(action, ALONE)

    def before_write(self, target: DTensor) -> None:
        """Settle what backward keeps, while an input that a write will change can still be kept."""
        for log in self.logs.values():
            if log.temporaries and target._buffer in log.buffers:
                rematerialize(log)

    def before_copies(self, tensor: DTensor) -> None:
        """Finish what must precede copying the values that autograd has saved from a tensor.

        Which of those are alive differs between ranks, so this asks only whether any was pending.
        """
        family, mesh = tensor._buffer.family, tensor.mesh
        log = self.logs.get((mesh,) if tensor._spec.is_replicated else mesh)
        if log is not None and family in log.saved:
            self._flush(log, "a write would change values that backward needs")

    def flush(self, action: str, within: Any = None) -> None:
        """Finish the work on every mesh, or on those whose ranks are all in the mesh ``within``."""
        for log in list(self.logs.values()):
            if (
                log.local or log.mesh.size == 1
                if within is ALONE
                else within is None or world_ranks(log.mesh) <= world_ranks(within)
            ):
                self._flush(log, f"{action} needs values")

    def resume(self, failed: bool = False) -> None:
        """Do the flushes that were postponed. If the caller ``failed``, they are left due."""
        if failed and not self.postponing:
            self._owed.clear()
        while self._owed and not self.postponing:
            log = self._owed.pop(0)
            if self.logs.get(log.mesh) is log:
                self._flush(log, log.due or "")

    def pretend(self, name: str, tensor: Any, result: Any, move: Any) -> None:
        """Only a dry recorder is asked this."""
        raise NotImplementedError

    def need_values(self, action: str) -> None:
        """Note something that is done outside the log."""
        if self.call is not None:
            self.call.script = None

    def _flush(self, log: Log, reason: str) -> None:
        del self.logs[log.key]
        log.call.note_flush(log)
        if not log.local:
            log.call.interrupted.add(log.mesh)
        try:
            if log.temporaries:
                rematerialize(log)
            if log.node.length:
                self._run(log, reason)
            for buffer in log.exposed:
                shield(buffer)
        except BaseException:
            for buffer in log.made:
                buffer.plain = False  # So that using a result without values is noticed.
            raise
        finally:
            log.close()
            if not self.depth:
                self._retire()

    def _run(self, log: Log, reason: str) -> None:
        call, values, mesh = log.call, log.values, log.mesh
        if DEBUG and not log.local and mesh.size > 1 and mesh.rank is not None:
            mesh.context.divergence.check(mesh.ids, f"a flush of {call.name}")
        if LISTENERS:
            for profile in open_profiles():
                profile.flushes[call.name, Line.current(), reason] += 1
        segment, windows = log.node.lowered or log.node.lower()
        live, waiting = log.waiting()
        given = call.script and values.copy()
        for slot, window in windows:
            values[slot] = window(values[slot])
        segment.run(values, live, call.name, call.sealed)
        if call.script is not None and given:
            try:
                call.script.add_segment(log, given, live, [s for _, s, view in waiting if not view])
            except UnrepeatableError:
                call.script = None
        for tensor, slot, block in waiting:
            tensor._local = values[slot] if block is None else block(values[slot])
            if tensor._view and not tensor._view.writeable and type(tensor._local) is np.ndarray:
                tensor._local = tensor._local.view()
                tensor._local.flags.writeable = False

    def leave(self, call: Call, ended: str | None) -> None:
        """End a call, for a reason or else with an exception, which may be this rank's alone.

        That sends nothing: what it leaves pending is done in its mesh's next collective call.
        """
        self.call = None
        try:
            for log in list(self.logs.values()):
                if log.call is call and (ended or log.local or log.mesh.size == 1):
                    self._flush(log, ended or "the function raises")
        finally:
            for log in self.logs.values():
                if log.call is call:
                    log.due = log.due or "an exception left it pending"
                    call.sealed = False  # The traceback keeps the function's variables.
            self.depth -= 1
            if not self.depth:
                self._retire()

    def _retire(self) -> None:
        """Give the thread its fast paths back, unless work is left."""
        if not self.logs and STATE.recorder is self:
            STATE.recorder = None
            WATCHERS.remove(self)


def enter(call: Call) -> Recorder:
    """Begin a call on this thread's recorder, which is made if there is none."""
    recorder: Recorder = STATE.recorder  # type: ignore[assignment]
    if recorder is None:
        recorder = STATE.recorder = Recorder()
        WATCHERS.append(recorder)
    recorder.call = call
    recorder.depth += 1
    return recorder


def _continues(log: Log, plan: Plan, operands: Sequence[Any]) -> bool:
    """Tell whether a plan is arithmetic on a log's pending totals, such as a mean's division."""
    tensors = [x for x in operands if isinstance(x, DTensor)]
    totals = all(x._buffer.log is log and x._view is None and not x.ndim for x in tensors)
    return bool(plan.pointwise and plan.result and totals) and not is_strict()
