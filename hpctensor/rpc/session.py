"""Starting and ending rpc, and what a rank may ask about it."""

import math
from functools import cache
from typing import Any, NamedTuple

from hpctensor.comm.context import context_of
from hpctensor.comm.job.failure import abort
from hpctensor.comm.job.runtime import before_finalize, enabled
from hpctensor.comm.mesh import LOCAL_AXES, ProcessMesh, known_default
from hpctensor.comm.messaging.rpc_transport import require_threads
from hpctensor.core.state import ALONE, need_values
from hpctensor.rpc.agent import Agent
from hpctensor.rpc.scope import SCOPE

#: How long a rank that exits without a shutdown waits for the others to finish too.
_EXIT_SECONDS = 3.0

_agent: Agent | None = None


class Info(NamedTuple):
    """What :func:`info` returns. The bytes are all that went to and came from other ranks."""

    rank: int
    size: int
    #: How many objects this rank keeps alive for references to them.
    objects: int
    bytes_sent: int
    bytes_received: int


def init(comm: Any = None, *, device: str | None = None) -> None:
    """Start serving calls between the ranks of a communicator. Collective.

    Parameters
    ----------
    comm : mpi4py.MPI.Intracomm, optional
        By default the world. Calls name ranks by their number in it, and use a private duplicate.
    device : {"cpu", "cuda"}, optional
        That of :func:`local_mesh`. By default the default mesh's, if there is one yet.
    """
    global _agent
    if _agent is not None or SCOPE.agent is not None:
        raise RuntimeError("rpc is already running: call rpc.shutdown() before another rpc.init()")
    require_threads()
    default = known_default()
    device = device or (default.device if default else "cpu")
    everyone = ProcessMesh(range(context_of(comm).comm.size), comm=comm, device=device)
    _watch_exit()
    local = ProcessMesh._build(everyone.context, (1,), (everyone.me,), LOCAL_AXES, device, None)
    _agent = Agent(comm, local)
    _agent.workers.start()


def shutdown() -> None:
    """Serve until every rank has called this and all calls have finished, and then stop. Collective.

    It doesn't wait for a call whose TimeoutError has been raised. All remote objects are freed.
    """
    if SCOPE.agent is not None:
        raise RuntimeError("rpc.shutdown() inside a remote call would wait for that call itself")
    need_values("rpc.shutdown", ALONE)  # The calls that it serves may use this thread's tensors.
    _stop(current(), math.inf)


def _stop(agent: Agent, patience: float) -> None:
    global _agent
    try:
        for farewell in tuple(agent.farewells):
            farewell()
    finally:
        if not agent.stop(patience):
            abort(
                f"hpctensor: rank {agent.rank} is ending the job, because it exited without "
                "rpc.shutdown() while others still run. Call that on every rank.\n",
                1,
            )
        _agent = None


@cache
def _watch_exit() -> None:
    def leave() -> None:
        if _agent is not None:
            _stop(_agent, _EXIT_SECONDS if enabled("HPCTENSOR_ABORT") else math.inf)

    before_finalize(leave)


def current() -> Agent:
    """Return this rank's agent. A call that outlives its own never gets a later one."""
    agent: Agent | None = SCOPE.agent or _agent
    if agent is None:
        raise RuntimeError("rpc is not running: call rpc.init() on every rank first")
    return agent


def local_mesh() -> ProcessMesh:
    """Return the mesh of just this rank, whose tensors can be sent. Nothing communicates.

    It is the default inside a remote call. Elsewhere, use ``with rpc.local_mesh():``.
    """
    return current().mesh


def info() -> Info:
    """Return this ``rank``, the ``size``, the ``objects`` owned, ``bytes_sent`` and ``bytes_received``."""
    agent = current()
    return Info(
        agent.rank, agent.size, len(agent.refcounts), agent.bytes_sent, agent.bytes_received
    )
