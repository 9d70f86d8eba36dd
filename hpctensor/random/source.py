"""A generator's state, and how a call becomes a draw, eagerly or under jit."""

import operator
import secrets
import threading
from collections.abc import Mapping
from functools import cache
from typing import Any, Self

import numpy as np

from hpctensor.autograd.replay import on_each_call
from hpctensor.comm.collectives import AxisGroup
from hpctensor.comm.job.runtime import mpi
from hpctensor.comm.mesh import ProcessMesh, default_mesh, known_default, world_ranks
from hpctensor.core.dispatch import apply
from hpctensor.core.distribute import layout_for, reshard
from hpctensor.core.operands import as_tensor, first_tensor, mesh_of
from hpctensor.core.state import need_values
from hpctensor.core.tensor import DTensor
from hpctensor.layout.dist_attr import DistAttr
from hpctensor.layout.spec import DTensorSpec, as_shape
from hpctensor.random.stream import DRAW, DRAW_BITS, Bits, Sampler, Ticket
from hpctensor.sharding.rule import broadcast_shape

_ALGORITHM = "Philox4x32-10"
#: One for all generators, so that they can be copied and pickled.
_lock = threading.RLock()


class Source:
    """A key, and the number of the next draw. Every rank holds the same."""

    def __init__(self) -> None:
        self._next: Ticket | None = None
        #: The world's ranks that hold this state, unless all do. Others had no part in choosing the
        #: key, or have missed a draw.
        self._agreed: frozenset[int] | None = None

    def _serving(self, mesh: ProcessMesh | None = None) -> "Source":
        """Return what holds the state for a mesh, by default the default one."""
        return self

    def _seed(self, seed: Any) -> None:
        if seed is None or isinstance(seed, np.random.BitGenerator):
            # Nothing tells whether a bit generator was seeded, so the first rank's gives the key.
            key = None if seed is None else int(np.random.Generator(seed).integers(2**63))
            mesh = default_mesh()
            on_each_call(lambda: self._agree(mesh, key))
        else:
            seed = seed.tolist() if isinstance(seed, DTensor) else seed
            if not isinstance(seed, np.random.SeedSequence):
                seed = np.random.SeedSequence(seed)
            self._restart(Ticket(int(seed.generate_state(1, np.uint64)[0]), 0))

    def _restart(self, ticket: Ticket) -> None:
        on_each_call(lambda: vars(self).update(_next=ticket, _agreed=None))

    def _agree(self, mesh: ProcessMesh, key: int | None = None) -> None:
        self._next = Ticket(
            AxisGroup(mesh).share(secrets.randbits(64) if key is None else key)[0], 0
        )
        self._agreed = world_ranks(mesh) if mesh.rank is not None else frozenset()

    def _advance(self, mesh: ProcessMesh | None) -> Ticket:
        if self._next is None:
            self._agree(mesh or default_mesh())
        shared = mesh is not None and mesh.rank is not None and mesh.size > 1
        if mesh and shared and self._agreed is not None and not world_ranks(mesh) <= self._agreed:
            raise ValueError(
                f"not all ranks of {mesh} hold this generator's state, since it has no seed and "
                "fewer ranks chose its key, or since it has drawn on a smaller communicator or on "
                "one rank alone: seed it on all of them, or give each mesh a generator of its own"
            )
        with _lock:
            if (mesh := mesh or known_default()) and (callers := _callers(mesh)) is not None:
                self._agreed = callers if self._agreed is None else self._agreed & callers
            ticket = self._next
            assert ticket is not None
            self._next = Ticket(ticket.key, (ticket.draw + 1) % (1 << DRAW_BITS))
        return ticket

    @property
    def state(self) -> dict[str, Any]:
        """The key and the number of the next draw, as plain values. It can be set, on any ranks."""
        need_values("reading a generator's state")
        if (source := self._serving())._next is None:
            source._agree(default_mesh())
        assert source._next is not None
        return {"bit_generator": _ALGORITHM, **source._next._asdict()}

    @state.setter
    def state(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping):
            raise TypeError(f"state must be a dict, not {type(state).__name__}")
        if state.get("bit_generator") != _ALGORITHM or not {"key", "draw"} <= set(state):
            raise ValueError(f"state must be that of a {_ALGORITHM} generator, not {state}")
        key, draw = operator.index(state["key"]), operator.index(state["draw"])
        if key >> 64 or draw >> DRAW_BITS:
            raise ValueError(
                f"the key must fit 64 bits and the draw {DRAW_BITS}, unsigned: {state}"
            )
        self._serving()._restart(Ticket(key, draw))

    def spawn(self, n_children: int) -> list[Self]:
        """Return independent generators, whose keys are the words of one draw. Nothing communicates."""
        if operator.index(n_children) < 0:
            raise ValueError(f"spawn: n_children must be non-negative, not {n_children}")
        children = [object.__new__(type(self)) for _ in range(n_children)]

        def start() -> None:
            bits = Bits(self._advance(None), np.zeros(1, np.int64), len(children))
            keys = bits.lane(0, "word").tolist()
            for child, key in zip(children, keys, strict=True):
                child._next, child._agreed = Ticket(key, 0), self._agreed

        on_each_call(start)
        return children

    def _draw(
        self,
        sampler: Sampler,
        parameters: tuple[Any, ...],
        size: Any,
        dtype: Any,
        mesh: Any,
        placements: Any,
    ) -> DTensor:
        """Sample a tensor. The parameters are tensors on its mesh, or scalars."""
        tensors = [x for x in parameters if isinstance(x, DTensor)]
        natural = broadcast_shape([x.shape for x in tensors])
        given = placements.shape if isinstance(placements, DTensorSpec) else natural
        shape = given if size is None else as_shape(size)
        if broadcast_shape([natural, shape]) != shape:
            raise ValueError(f"parameters of shape {natural} do not broadcast to the size {shape}")
        if placements is None:
            models = (x.spec for x in tensors if x.shape == shape and x.spec.tiling.axes)
            placements = next((model.replace(partial=()) for model in models), None)
        spec = layout_for(mesh, placements, shape, dtype, tensors[0].mesh if tensors else None)
        if tensors and tensors[0].mesh is not spec.mesh:
            raise ValueError(f"the parameters are on {tensors[0].mesh}, not on {spec.mesh}")
        ticket, whole = next_ticket(self, spec.mesh), spec.replace(partial=())
        made: DTensor = apply(DRAW, ticket, *parameters, sampler=sampler, spec=whole)
        if spec.partial:
            return reshard(made, spec, None)
        return made[()] if size is None and not shape else made


def next_ticket(source: Source, mesh: ProcessMesh) -> Ticket:
    """Take a generator's next draw for a tensor on a mesh."""
    ticket: Ticket = on_each_call(lambda: source._serving(mesh)._advance(mesh), Ticket(0, 0))
    return ticket


@cache
def _callers(mesh: ProcessMesh) -> frozenset[int] | None:
    """Return the world's ranks that make each call on a mesh, unless all do."""
    ranks = world_ranks(mesh) if mesh.is_alone else frozenset(mesh.context.world_ranks)
    return ranks if len(ranks) < mpi().COMM_WORLD.size else None


def home(mesh: Any, placements: Any, *values: Any) -> ProcessMesh:
    """Return the mesh that a call's arguments point to."""
    for named in (mesh, placements):
        if isinstance(named, DistAttr | DTensorSpec):
            mesh = named.mesh
            break
    found: ProcessMesh = mesh_of(*values) if mesh is None else mesh
    return found


def parameter(value: Any, dtype: Any, mesh: ProcessMesh) -> Any:
    """Read a parameter as a Python scalar or a tensor. None means any integer dtype."""
    if dtype is None and isinstance(value, int | np.integer | float):
        return int(value)
    if first_tensor(value) is None and not np.ndim(value):
        return np.asarray(value).astype(dtype or int, casting="same_kind").item()
    tensor = as_tensor(value, mesh)
    if dtype is None and tensor.dtype.kind in "iu":
        return tensor
    return tensor.astype(dtype or int, casting="same_kind", copy=False)


def count(value: Any, mesh: ProcessMesh) -> Any:
    """Read a number of trials or items. As in NumPy, a Python float is cut short."""
    return parameter(int(value) if isinstance(value, float) else value, int, mesh)
