"""Parcels: any value on its way between stages. Its tensors go as transfers, and the rest as a letter."""

import io
import math
import pickle
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from hpctensor.autograd.tape import Edge, edge_of
from hpctensor.autograd.transforms import no_grad
from hpctensor.comm.mesh import ProcessMesh
from hpctensor.comm.messaging.stage_messages import Letters
from hpctensor.comm.transfer import Pending, Transfer
from hpctensor.core.observe.profile import attributed
from hpctensor.core.tensor import DTensor, Scalar, wrap
from hpctensor.layout.routes import Route
from hpctensor.layout.spec import DTensorSpec
from hpctensor.layout.split import Split
from hpctensor_kernels import Array

#: Keeps parcels apart from the transfers of the operators that run while they travel.
_TAG = 7


class Slip(NamedTuple):
    """What a receiver must know of a tensor. Stages' meshes have one shape, so its ranges carry over."""

    splits: list[tuple[Any, Any]]
    dtype: str
    scalar: bool
    requires_grad: bool

    def spec(self, mesh: ProcessMesh) -> DTensorSpec:
        """Return the tensor's spec on a stage's mesh."""
        return DTensorSpec.of(mesh, [Split(*split) for split in self.splits], self.dtype)


class Parcel(NamedTuple):
    """A pickled value with its tensors taken out, and this rank's block of each."""

    text: bytes
    slips: list[Slip]
    blocks: Sequence[Array] = ()

    @staticmethod
    def of(value: Any, mesh: ProcessMesh) -> "tuple[Parcel, list[Edge | None]]":
        """Pack a copy of a value, and return it with its tensors' histories. Pending sums are taken."""
        packer = _Packer(text := io.BytesIO())
        try:
            packer.dump(value)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise TypeError(f"what leaves a stage must be tensors, or picklable: {error}") from None
        tensors = [tensor for _, tensor in packer.numbered.values()]
        edges, slips, blocks = [edge_of(tensor) for tensor in tensors], [], []
        for tensor, edge in zip(tensors, edges, strict=True):
            if tensor.mesh is not mesh:
                raise ValueError(f"a stage on {mesh} can't pass on a tensor on {tensor.mesh}")
            splits = [(split.axes, split.ranges) for split in tensor.spec.splits]
            slips.append(Slip(splits, tensor.dtype.str, type(tensor) is Scalar, edge is not None))
            with no_grad():
                blocks.append(tensor.reshard(tensor.spec.replace(partial=()))._local)
        return Parcel(text.getvalue(), slips, blocks), edges

    def blank(self, mesh: ProcessMesh) -> "Parcel":
        """Return this parcel with new blocks for a stage's mesh, whose values are not set."""
        specs = [slip.spec(mesh) for slip in self.slips]
        return self._replace(blocks=[mesh.backend.empty(s.local_shape, s.dtype) for s in specs])

    def open(self, mesh: ProcessMesh, take: Callable[[DTensor, Slip], DTensor]) -> Any:
        """Return the value, with what ``take`` makes of each of its tensors."""
        tensors = [
            take(wrap(block, slip.spec(mesh), Scalar if slip.scalar else DTensor), slip)
            for slip, block in zip(self.slips, self.blocks, strict=True)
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


class Post:
    """Carries parcels between the ranks along a pipeline's axis. Sending never waits.

    A receiver starts the transfers in the order of their letters, which is that of the sends.
    """

    def __init__(self, mesh: ProcessMesh, axis: int, own: ProcessMesh) -> None:
        self._letters, self._own = Letters(mesh, [axis]), own
        self._arrived: dict[Hashable, tuple[Parcel | None, list[tuple[Transfer, Pending]]]] = {}

    def send(self, position: int, address: Hashable, label: str, parcel: Parcel | None) -> None:
        """Send a parcel, or None, to this rank's counterpart at a position on the axis."""
        peer = self._letters.ids[position]
        if peer == self._own.me:
            self._arrived[address] = parcel, []
            return

        def post() -> None:
            started = self._start(parcel, peer, sending=True)
            letter = address, label, parcel and parcel._replace(blocks=())
            self._letters.send(position, letter, [r for _, (some, *_) in started for r in some])

        attributed(label, post)

    def take(self, address: Hashable, label: str) -> Parcel | None:
        """Wait for what was sent to an address. Whatever else has been sent starts to arrive too."""
        while letter := self._letters.receive():
            self._accept(*letter)
        while address not in self._arrived:
            self._accept(*attributed("pipeline wait", self._letters.receive, math.inf))
        parcel, started = self._arrived.pop(address)
        for transfer, pending in started:
            attributed(label, transfer.wait, pending)
        return parcel

    def close(self, *, wait: bool = True) -> None:
        """Finish the sends."""
        attributed("pipeline wait", lambda: self._letters.close(wait=wait))

    def _accept(self, position: int, letter: tuple[Hashable, str, Parcel | None]) -> None:
        address, label, parcel = letter
        parcel, peer = parcel and parcel.blank(self._own), self._letters.ids[position]
        self._arrived[address] = parcel, attributed(label, self._start, parcel, peer, False)

    def _start(
        self, parcel: Parcel | None, peer: int, sending: bool
    ) -> list[tuple[Transfer, Pending]]:
        started = []
        for block in parcel.blocks if parcel else ():
            if block.size:
                whole = [(peer, tuple(slice(0, extent) for extent in block.shape))]
                transfer = Transfer(
                    self._own, Route(whole, []) if sending else Route([], whole), "send"
                )
                started.append((transfer, transfer.start(block, block, _TAG)))
        return started
