"""The library's private communicators over one of the user's.

MPICH has 2,048 communicators in all, and freeing one is collective, so none can be freed when a
mesh is collected. They are kept and shared instead: building a mesh again makes no new one.
"""

import threading
from functools import cache
from typing import Any, NamedTuple

from hpctensor.comm.debug import watchdog
from hpctensor.comm.debug.divergence import DivergenceChecker, await_arrival
from hpctensor.comm.job import cores, gpus
from hpctensor.comm.job.runtime import DEBUG, mpi, running_mpi
from hpctensor_kernels import cuda


class Group(NamedTuple):
    """Two communicators over the same ranks: the library's, and one that users may send on."""

    private: Any
    public: Any


class Context:
    """A duplicate of a user's communicator, whose ranks are the ids that meshes are made of."""

    def __init__(self, comm: Any, serial: int) -> None:
        module = mpi()
        self.comm = comm.Dup()
        self.serial = serial
        self.meshes: dict[object, Any] = {}
        self._groups: dict[tuple[int, ...], Group] = {}
        self.world_ranks = _world_ranks(comm)
        watchdog.guard(self.comm, self.world_ranks)
        if DEBUG:
            self.divergence = DivergenceChecker(self.comm, self.world_ranks)
        node = self.comm.Split_type(module.COMM_TYPE_SHARED)
        self.one_node = node.size == comm.size
        cores.share_node(node)
        self._seat = gpus.seat(node, whole_job=comm.size == module.COMM_WORLD.size)
        self._with_gpus: set[tuple[int, ...] | None] = set()
        node.Free()

    def take_gpus(self, ids: tuple[int, ...] | None = None) -> None:
        """Give some ranks, by default all, their GPUs, or raise on each. Collective at first."""
        if self._with_gpus.isdisjoint((None, ids)):
            failure = cause = None
            try:
                gpus.cuda_aware()
                cuda.start(self._seat)
            except Exception as error:
                kind = next(k for k in (ImportError, ValueError, Exception) if isinstance(error, k))
                where = f"on rank {self.comm.rank} ({mpi().Get_processor_name()}), "
                cause = error
                failure = (RuntimeError if kind is Exception else kind)(where + str(error))
            comm = self.comm if ids is None else self.group(ids).private
            if failures := [error for error in comm.allgather(failure) if error is not None]:
                raise failures[0] from cause
            self._with_gpus.add(ids)
        cuda.activate()

    def has_group(self, ids: tuple[int, ...]) -> bool:
        """Tell whether ``group`` would be local."""
        return ids in self._groups

    def group(self, ids: tuple[int, ...]) -> Group:
        """Return the communicators over these ids. The first call is collective over just them."""
        if ids not in self._groups:
            everyone = self.comm.Get_group()
            members = everyone.Incl(ids)
            private = self.comm.Create_group(members)
            members.Free()
            everyone.Free()
            self._groups[ids] = Group(private, private.Dup())
        return self._groups[ids]


_lock = threading.RLock()
_serials = [0]
#: Contexts whose user communicator was freed. Their tensors still work, and the next
#: communicator over the same ranks takes one over.
_retired: list[Context] = []


def context_of(comm: Any = None) -> Context:
    """Return the context of a communicator, by default the world. The first call is collective."""
    module = running_mpi()
    comm = module.COMM_WORLD if comm is None else comm
    if isinstance(comm, module.Comm) and comm == module.COMM_NULL:
        raise ValueError(
            "comm is MPI.COMM_NULL: this rank is not in it, so it can't build a mesh on it"
        )
    if not isinstance(comm, module.Intracomm):
        raise TypeError(f"comm must be an mpi4py intracommunicator, not {type(comm).__name__}")
    with _lock:
        key = _attribute_key()
    context: Context | None = comm.Get_attr(key)
    if context is None:
        if DEBUG:
            await_arrival(comm)
        context = _adopt_or_create(comm)
        comm.Set_attr(key, context)
    return context


def _adopt_or_create(comm: Any) -> Context:
    ranks = _world_ranks(comm)
    with _lock:
        spare = next((context for context in _retired if context.world_ranks == ranks), None)
        if spare is not None:
            _retired.remove(spare)
        _serials[0] += 1
        proposal = (spare and spare.serial, _serials[0])
    proposals = comm.allgather(proposal)
    if spare is not None:
        if all(serial == spare.serial for serial, _ in proposals):
            return spare
        _retired.append(spare)
    return Context(comm, serial=proposals[0][1])


@cache
def _attribute_key() -> int:
    key: int = mpi().Comm.Create_keyval(
        delete_fn=lambda _comm, _key, context: _retired.append(context)
    )
    return key


def _world_ranks(comm: Any) -> tuple[int, ...]:
    mine, world = comm.Get_group(), mpi().COMM_WORLD.Get_group()
    ranks = tuple(mine.Translate_ranks(None, world))
    mine.Free()
    world.Free()
    return ranks
