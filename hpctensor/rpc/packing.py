"""Values as messages: a pickle, with arrays as raw buffers and claims in a list beside it.

Claims stay outside the pickle so that they are counted even if it is never read.
"""

import pickle
import threading
from functools import partial
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np

from hpctensor.autograd.graph import edge_of, taped
from hpctensor.comm.mesh import ProcessMesh
from hpctensor.comm.messaging.rpc_transport import INLINE_BYTES
from hpctensor.core.dispatch import readable
from hpctensor.core.state import STATE
from hpctensor.core.table import FUNCTIONS
from hpctensor.core.tensor import DTensor, wrap
from hpctensor.layout.spec import DTensorSpec
from hpctensor.ops.elementwise.ufunc import Ufunc
from hpctensor.random.legacy import GLOBAL
from hpctensor.rpc.grad_edges import Arrival, Departure, cut_off
from hpctensor.rpc.refcounts import Claim, RefCounts
from hpctensor.rpc.scope import SCOPE
from hpctensor_kernels import cpu

_LEAF, _CUT_OFF = "leaf", "cut off"
#: What stands for its namesake on the other rank. Ufuncs and tensors' methods don't pickle, and
#: ``ht.random.normal`` would take along a copy of its generator, which would draw the same numbers
#: on every call.
_NAMED: dict[str, Any] = {"random": GLOBAL}
_NAMED |= {name: f for name, f in FUNCTIONS.items() if isinstance(f, Ufunc)}
_NAMED |= {f".{name}": f for name, f in vars(DTensor).items() if type(f) is FunctionType}
_NAMES = {id(value): name for name, value in _NAMED.items()}


#: The pickle and then its buffers, and the claims that it refers to by position.
Payload = tuple[list[Any], list[Claim]]


class _Packer(pickle.Pickler):
    """Packs one value at a time. Making one costs more than packing a small call."""

    def __init__(self, mesh: ProcessMesh, refcounts: RefCounts) -> None:
        self.mesh, self.refcounts = mesh, refcounts
        self.pieces: list[bytes] = []
        self.buffers: list[Any] = []
        self.claims: list[Claim] = []
        file = SimpleNamespace(write=self.pieces.append)
        super().__init__(file, 5, buffer_callback=partial(_in_band, self.buffers))

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is Claim:
            if value.refcounts is not self.refcounts:
                raise RuntimeError("this RRef's object was freed by rpc.shutdown()")
            self.claims.append(value)
            return _claim, (len(self.claims) - 1,)
        if kind is np.ndarray and not (value.flags.forc and value.flags.writeable):
            return value.copy().__reduce_ex__(5)
        if isinstance(value, DTensor):
            return self._reduce_tensor(value)
        if kind is ProcessMesh:
            if value is not self.mesh:
                raise ValueError(
                    f"rpc can't send {value}: the only mesh that travels is rpc.local_mesh()"
                )
            return _mesh, ()
        return (_named, (_NAMES[id(value)],)) if id(value) in _NAMES else NotImplemented

    def _reduce_tensor(self, tensor: DTensor) -> Any:
        if tensor.mesh is not self.mesh:
            raise ValueError(
                f"rpc can't send a tensor on {tensor.mesh}: make it on rpc.local_mesh(), or send "
                "t.local, or t.numpy() after calling that on every rank"
            )
        values = readable(tensor, "sending a tensor")
        history: Claim | str | None = None
        if (edge := edge_of(tensor)) is not None and edge.tangents and STATE.recording:
            raise NotImplementedError("ht.jvp can't follow a tensor that rpc sends: .detach() it")
        if (edge := taped(edge)) is not None:
            if STATE.recording and SCOPE.context is not None:
                history = self.refcounts.keep(Departure(edge))
            elif tensor.is_leaf:
                history = _LEAF
            elif STATE.recording:
                history = _CUT_OFF
        block = np.asarray(self.mesh.backend.to_host(values), order="C")
        return _tensor, (type(tensor), block, tensor.placements[0], history)


def _in_band(buffers: list[Any], buffer: pickle.PickleBuffer) -> bool:
    raw = buffer.raw()
    if raw.nbytes > INLINE_BYTES:
        buffers.append(cpu.empty((raw.nbytes,), np.uint8))
        buffers[-1][...] = np.frombuffer(raw, np.uint8)
    return raw.nbytes <= INLINE_BYTES


class Packing:
    """Turns values into payloads and back, in any thread."""

    def __init__(self, mesh: ProcessMesh, refcounts: RefCounts) -> None:
        self._mesh, self._refcounts = mesh, refcounts
        self._idle: list[_Packer] = []

    def pack(self, value: Any) -> Payload:
        """Copy a value into a payload, which later changes to it don't reach."""
        try:
            packer = self._idle.pop()
        except IndexError:
            packer = _Packer(self._mesh, self._refcounts)
        packer.dump(value)
        payload = [b"".join(packer.pieces), *packer.buffers], packer.claims
        packer.memo, packer.claims = {}, []  # clear_memo would keep a large table to clear again.
        packer.pieces.clear()
        packer.buffers.clear()
        self._idle.append(packer)
        return payload

    def unpack(self, payload: Payload) -> Any:
        """Return the value in a payload, whose arrays take over its buffers."""
        (data, *buffers), claims = payload
        outer, _UNPACKING.now = _UNPACKING.now, (claims, self._mesh)
        try:
            return pickle.loads(data, buffers=buffers)
        except (AttributeError, ImportError) as error:
            error.add_note(
                f"Functions and classes travel by name, so rank {self._mesh.me} must be able to "
                "import them. Define those of the main script on every rank, before rpc.init()."
            )
            raise
        finally:
            _UNPACKING.now = outer


class _Unpacking(threading.local):
    now: Any = None


_UNPACKING = _Unpacking()


def _named(name: str) -> Any:
    return _NAMED[name]


def _claim(position: int) -> Any:
    return _UNPACKING.now[0][position]


def _mesh() -> Any:
    return _UNPACKING.now[1]


def _tensor(kind: type[DTensor], block: Any, placement: Any, history: Any) -> DTensor:
    mesh = _mesh()
    spec = DTensorSpec(mesh, [placement], block.shape, block.dtype)
    tensor = wrap(mesh.backend.bring(block), spec, kind)
    if isinstance(history, Claim):
        Arrival(tensor, history)
    elif history == _LEAF:
        tensor.requires_grad_()
    elif history == _CUT_OFF:
        cut_off(tensor)
    return tensor
