"""DistributedOptimizer: an ordinary optimizer on each rank that owns some of the parameters."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from typing import Any

from hpctensor.core.tensor import DTensor
from hpctensor.nn.module import Module
from hpctensor.optim.optimizer import Optimizer
from hpctensor.rpc.autograd import stores
from hpctensor.rpc.calls import RRef, rpc_async, wait_all
from hpctensor.rpc.session import current, local_mesh

#: A step borrows its parameters' ``grad``, and several optimizers may share a parameter.
_stepping = threading.Lock()


class DistributedOptimizer:
    """Steps parameters that lie on any ranks, with the gradients of one context.

    Only this rank makes it and steps it. If owners fail, the first one's exception is raised, with
    the others' as notes. This rank's own parameters may also lie on a larger mesh, whose ranks then
    each make one and step it.

    Parameters
    ----------
    cls : type
        A class of ``ht.optim``, or any other that takes a list of parameters and has ``step()``.
    parameter_refs : iterable of RRef
        Each refers to a leaf tensor, a list or iterator of them, or a module.
    **options
        For ``cls``.

    Attributes
    ----------
    optimizers : dict
        For each owner, an RRef to its optimizer: ``optimizers[1].rpc_sync().state_dict()``.
    """

    def __init__(
        self, cls: Callable[..., Any], parameter_refs: Iterable[RRef], /, **options: Any
    ) -> None:
        if not callable(cls):
            raise TypeError(f"DistributedOptimizer takes an optimizer's class, not {cls!r}")
        by_owner = defaultdict(list)
        for ref in [parameter_refs] if isinstance(parameter_refs, RRef) else parameter_refs:
            if not isinstance(ref, RRef):
                raise TypeError(
                    f"DistributedOptimizer takes RRefs, not a {type(ref).__name__}: for a "
                    "parameter of this rank's, pass rpc.RRef(p)"
                )
            by_owner[ref.owner()].append(ref)
        if not by_owner:
            raise ValueError("DistributedOptimizer got an empty parameter list")
        me = current().rank
        #: The rank whose work may be collective, and so is not for a remote call.
        self._direct = me if any(map(_is_on_larger_mesh, by_owner.get(me, ()))) else None
        jobs = {rank: (cls, by_owner[rank], options, rank == me) for rank in sorted(by_owner)}
        built = self._on_owners(_build, jobs)
        self.optimizers: dict[int, RRef] = {ref.owner(): ref for ref, _ in built}
        self._parameters: dict[int, RRef] = {ref.owner(): ref for _, ref in built}

    def step(self, ctx: int) -> None:
        """Step on all owners at once, and wait. A parameter with no gradient in ``ctx`` is skipped."""
        kept = stores(ctx, self.optimizers)
        self._on_owners(
            _step, {r: (self.optimizers[r], self._parameters[r], kept[r]) for r in kept}
        )

    def _on_owners(self, function: Callable[..., Any], jobs: dict[int, Any]) -> list[Any]:
        others = [rank for rank in jobs if rank != self._direct]
        calls = [rpc_async(rank, function, jobs[rank], None, None) for rank in others]
        try:
            with local_mesh():
                own = [] if self._direct is None else [function(*jobs[self._direct])]
        finally:
            found = wait_all(calls)
        return [*found, *own]


def _is_on_larger_mesh(ref: RRef) -> bool:
    """Tell whether an object of this rank's has a parameter that other ranks share."""
    try:
        value = ref.local_value()
    except Exception:  # Building reports it, together with the other owners' errors.
        return False
    if isinstance(value, Iterator):  # Looking would use it up, and the direct way is always right.
        return True
    value = list(value.parameters()) if isinstance(value, Module) else value
    found = value if isinstance(value, list | tuple) else [value]
    return any(isinstance(p, DTensor) and p.mesh is not local_mesh() for p in found)


def _build(
    cls: Callable[..., Any], refs: list[RRef], options: dict[str, Any], own: bool
) -> tuple[RRef, RRef]:
    parameters: list[Any] = []
    for value in map(RRef.local_value, refs):
        value = list(value.parameters()) if isinstance(value, Module) else value
        if isinstance(value, Iterator) and not (value := list(value)):
            raise ValueError("DistributedOptimizer got an iterator that is empty, or used up")
        parameters += value if isinstance(value, list | tuple) else [value]
    for p in parameters:
        if not isinstance(p, DTensor):
            raise TypeError(f"DistributedOptimizer optimizes tensors, not a {type(p).__name__}")
        if p.mesh is not local_mesh() and not own:
            raise ValueError(
                f"DistributedOptimizer: a parameter is on {p.mesh}, not on rpc.local_mesh(), so "
                "only its own rank can optimize it"
            )
    return RRef(cls(list(parameters), **options)), RRef(parameters)


def _step(optimizer: RRef, parameters: RRef, store: RRef) -> None:
    gradients, tensors = store.local_value().gradients(), parameters.local_value()
    tensors = [p for p in tensors if p.requires_grad]
    if not any(p in gradients for p in tensors):
        return
    stepper = optimizer.local_value()
    if isinstance(stepper, Optimizer) and stepper._uncompared:
        stepper._compare_replicas()  # That waits for other ranks, which may be waiting for the lock.
    with _stepping if any(p.mesh is local_mesh() for p in tensors) else nullcontext():
        before = [p.grad for p in tensors]
        try:
            for p in tensors:
                p.grad = gradients.get(p)
            stepper.step()
        finally:
            for p, gradient in zip(tensors, before, strict=True):
                p.grad = gradient
