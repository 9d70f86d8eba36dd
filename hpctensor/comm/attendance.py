"""A gather among ranks that may not all come, for checking a call that is also legal on one rank.

Members send their value to the first rank of the mesh, which answers if it hears from all in time.
"""

import itertools
import os
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

from hpctensor.comm.mesh import ProcessMesh

T = TypeVar("T")

PATIENCE_SECONDS = 5.0
_OFFER, _VERDICT = 32766, 32767  # Transfers use the lowest tags.

_serials = itertools.count()
_sends: list[Any] = []
#: The meshes and topics for which this rank has waited in vain. It doesn't wait for them again.
_unattended: set[tuple[ProcessMesh, str]] = set()
#: By mesh, topic and member, the offer that the first rank has yet to answer. None withdraws one.
_offers: dict[object, dict[int, Any]] = defaultdict(dict)


def judged(mesh: ProcessMesh, topic: str, value: Any, judge: Callable[[list[Any]], T]) -> T | None:
    """Return ``judge`` of all ranks' values on each, or None if they don't all call this soon."""
    if (mesh, topic) in _unattended:
        return None
    comm, (first, *others), start = mesh.context.comm, mesh.ids, time.monotonic()
    serial, about = next(_serials), (mesh.ids, topic)
    offers = _offers[mesh.context, about]
    if mesh.me != first:
        _sends.append(comm.isend((about, mesh.me, (serial, value)), first, _OFFER))
    while (waited := time.monotonic() - start) < PATIENCE_SECONDS:
        _sends[:] = [request for request in _sends if not request.Test()]
        if mesh.me == first:
            while message := comm.improbe(tag=_OFFER):
                subject, member, offer = message.recv()
                _offers[mesh.context, subject][member] = offer
            if all(offers.get(member) for member in others):
                verdict = judge([value, *(offers[member][1] for member in others)])
                for member in others:
                    comm.send((offers.pop(member)[0], verdict), member, _VERDICT)
                return verdict
        elif message := comm.improbe(first, _VERDICT):
            answered, verdict = message.recv()
            if answered == serial:
                return verdict
        time.sleep(0.001) if waited > 0.01 else os.sched_yield()
    if mesh.me != first:
        _sends.append(comm.isend((about, mesh.me, None), first, _OFFER))
    _unattended.add((mesh, topic))
    return None
