"""Where a tensor's history crosses between ranks: a node on each side.

The node of arrival holds a claim on the node of departure. So a history is freed with the last
tensor that has it, on whichever rank, and a result that goes unused needs no attention.
"""

import threading
from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn, Protocol

from hpctensor.autograd.graph import Edge, Leaf, Node, Track, set_track
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec
from hpctensor.rpc.refcounts import Claim


class Courier(Protocol):
    """Carries gradients during a backward pass."""

    def take(self, token: object) -> DTensor | None:
        """Wait for the gradient of the tensor whose departure has this token."""

    def give(self, origin: Claim, gradient: DTensor | None) -> None:
        """Send a gradient to the rank that its tensor came from."""


class _Running(threading.local):
    courier: Courier | None = None


RUNNING = _Running()


def _courier() -> Courier:
    if RUNNING.courier is None:
        raise RuntimeError(
            "backward reached a tensor that came from another rank: use rpc.backward(ctx, [loss]), "
            "or .detach() that tensor"
        )
    return RUNNING.courier


class GradEdge(Node):
    """Its last result is a dummy. A gradient for that makes it run, even if no other reaches it."""

    __slots__ = ()
    takes_sparse = True

    def __init__(
        self, name: str, edge: Edge, results: Sequence[DTensorSpec], backward: Any
    ) -> None:
        dummy = DTensorSpec.replicated(edge.spec.mesh, (), "float32")
        super().__init__(name, [edge], [*results, dummy], backward)

    @property
    def dummy(self) -> Edge:
        """The edge to the dummy result."""
        return Edge(self, len(self.specs) - 1, (), self.specs[-1])


class Departure(GradEdge):
    """A tensor was sent."""

    __slots__ = ("token",)

    def __init__(self, edge: Edge) -> None:
        # It stands for the node in the node's own backward, which would otherwise be a cycle.
        self.token = object()
        super().__init__("a tensor sent by rpc", edge, [], partial(_take, self.token))


class Arrival(GradEdge):
    """A tensor was received. Its edge leads to a leaf that stands for the other rank."""

    __slots__ = ("origin",)
    remote = True

    def __init__(self, tensor: DTensor, origin: Claim) -> None:
        self.origin, spec = origin, tensor.spec
        edge = Edge(Leaf(spec), 0, (), spec)
        super().__init__("a tensor received by rpc", edge, [spec], partial(_give, origin))
        set_track(tensor, Track(self))


def _take(token: object, dummy: Any) -> list[DTensor | None]:
    return [_courier().take(token)]


def _give(origin: Claim, gradient: DTensor | None, dummy: Any) -> list[None]:
    _courier().give(origin, gradient)
    return [None]


class _CutOff(Node):
    __slots__ = ()
    remote = True


def cut_off(tensor: DTensor) -> None:
    """Mark a tensor whose history stayed behind, so that backward can't silently stop at it."""
    edge = Edge(Leaf(tensor.spec), 0, (), tensor.spec)
    set_track(tensor, Track(_CutOff("rpc", [edge], [tensor.spec], _unrecorded)))


def _unrecorded(gradient: Any) -> NoReturn:
    raise RuntimeError(
        "backward reached a tensor that crossed ranks outside `with rpc.context()`, and so lost its "
        "history: send it inside one, or .detach() it"
    )
