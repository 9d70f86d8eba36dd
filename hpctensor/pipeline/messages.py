"""A value on its way between stages. Its tensors go as transfers, and the rest as a pickled header."""

import io
import math
import pickle
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from hpctensor.autograd.graph import Edge, edge_of
from hpctensor.autograd.transforms import no_grad
from hpctensor.comm.mesh import ProcessMesh
from hpctensor.comm.messaging.stage_messages import MessageQueue
from hpctensor.comm.transfer import Pending, Transfer
from hpctensor.core.observe.profile import attributed
from hpctensor.core.tensor import DTensor, Scalar, wrap
from hpctensor.layout.routes import Route
from hpctensor.layout.spec import DTensorSpec
from hpctensor.layout.split import Split
from hpctensor_kernels import Array
from hpctensor_kernels.dtypes import dtype_text

#: Keeps messages apart from the transfers of the operators that run while they travel.
_TAG = 7


class TensorMeta(NamedTuple):
    """What a receiver must know of a tensor. Stages' meshes have one shape, so its ranges carry over."""

    splits: list[tuple[Any, Any]]
    dtype: str
    scalar: bool
    requires_grad: bool

    def spec(self, mesh: ProcessMesh) -> DTensorSpec:
        """Return the tensor's spec on a stage's mesh."""
        return DTensorSpec.of(mesh, [Split(*split) for split in self.splits], self.dtype)


class Message(NamedTuple):
    """A pickled value with its tensors taken out, and this rank's block of each."""

    text: bytes
    metas: list[TensorMeta]
    blocks: Sequence[Array] = ()

    @staticmethod
    def of(value: Any, mesh: ProcessMesh) -> "tuple[Message, list[Edge | None]]":
        """Pack a copy of a value, and return it with its tensors' histories. Pending sums are taken."""
        packer = _Packer(text := io.BytesIO())
        try:
            packer.dump(value)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise TypeError(f"what leaves a stage must be tensors, or picklable: {error}") from None
        tensors = [tensor for _, tensor in packer.numbered.values()]
        edges, metas, blocks = [edge_of(tensor) for tensor in tensors], [], []
        for tensor, edge in zip(tensors, edges, strict=True):
            if tensor.mesh is not mesh:
                raise ValueError(f"a stage on {mesh} can't pass on a tensor on {tensor.mesh}")
            splits = [(split.axes, split.ranges) for split in tensor.spec.splits]
            metas.append(
                TensorMeta(
                    splits, dtype_text(tensor.dtype), type(tensor) is Scalar, edge is not None
                )
            )
            with no_grad():
                blocks.append(tensor.reshard(tensor.spec.replace(partial=()))._local)
        return Message(text.getvalue(), metas, blocks), edges

    def blank(self, mesh: ProcessMesh) -> "Message":
        """Return this message with new blocks for a stage's mesh, whose values are not set."""
        specs = [meta.spec(mesh) for meta in self.metas]
        return self._replace(blocks=[mesh.backend.empty(s.local_shape, s.dtype) for s in specs])

    def open(self, mesh: ProcessMesh, take: Callable[[DTensor, TensorMeta], DTensor]) -> Any:
        """Return the value, with what ``take`` makes of each of its tensors."""
        tensors = [
            take(wrap(block, meta.spec(mesh), Scalar if meta.scalar else DTensor), meta)
            for meta, block in zip(self.metas, self.blocks, strict=True)
        ]
        return _Unpacker(self.text, tensors).load()


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.numbered: dict[int, tuple[int, DTensor]] = {}

    def persistent_id(self, item: Any) -> int | None:
        if not isinstance(item, DTensor):
            return None
        return self.numbered.setdefault(id(item), (len(self.numbered), item))[0]


class _Unpacker(pickle.Unpickler):
    def __init__(self, text: bytes, tensors: list[DTensor]) -> None:
        super().__init__(io.BytesIO(text))
        self._tensors = tensors

    def persistent_load(self, number: int) -> DTensor:
        return self._tensors[number]


class Channel:
    """Carries messages between the ranks along a pipeline's axis. Sending never waits.

    A receiver starts the transfers in the order of their headers, which is that of the sends.
    """

    def __init__(self, mesh: ProcessMesh, axis: int, own: ProcessMesh) -> None:
        self._queue, self._own = MessageQueue(mesh, [axis]), own
        self._arrived: dict[Hashable, tuple[Message | None, list[tuple[Transfer, Pending]]]] = {}

    def send(self, position: int, address: Hashable, label: str, message: Message | None) -> None:
        """Send a message, or None, to this rank's counterpart at a position on the axis."""
        peer = self._queue.ids[position]
        if peer == self._own.me:
            self._arrived[address] = message, []
            return

        def start() -> None:
            started = self._start(message, peer, sending=True)
            header = address, label, message and message._replace(blocks=())
            self._queue.send(position, header, [r for _, (some, *_) in started for r in some])

        attributed(label, start)

    def take(self, address: Hashable, label: str) -> Message | None:
        """Wait for what was sent to an address. Whatever else has been sent starts to arrive too."""
        while header := self._queue.receive():
            self._accept(*header)
        while address not in self._arrived:
            self._accept(*attributed("pipeline wait", self._queue.receive, math.inf))
        message, started = self._arrived.pop(address)
        for transfer, pending in started:
            attributed(label, transfer.wait, pending)
        return message

    def close(self, *, wait: bool = True) -> None:
        """Finish the sends."""
        attributed("pipeline wait", lambda: self._queue.close(wait=wait))

    def _accept(self, position: int, header: tuple[Hashable, str, Message | None]) -> None:
        address, label, message = header
        message, peer = message and message.blank(self._own), self._queue.ids[position]
        self._arrived[address] = message, attributed(label, self._start, message, peer, False)

    def _start(
        self, message: Message | None, peer: int, sending: bool
    ) -> list[tuple[Transfer, Pending]]:
        started = []
        for block in message.blocks if message else ():
            if block.size:
                whole = [(peer, tuple(slice(0, extent) for extent in block.shape))]
                transfer = Transfer(
                    self._own, Route(whole, []) if sending else Route([], whole), "send"
                )
                started.append((transfer, transfer.start(block, block, _TAG)))
        return started
