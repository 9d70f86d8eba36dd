"""A step's updates, collected so that those with equal options run as one launch."""

from typing import Any

from hpctensor.comm.job.runtime import DEBUG
from hpctensor.core.buffer import Buffer
from hpctensor.core.dispatch import readable, writable
from hpctensor.core.observe.divergence import verify
from hpctensor.core.observe.profile import attributed
from hpctensor.core.tensor import DTensor
from hpctensor_kernels import Array
from hpctensor_kernels.optimizer_update import Update


class Batch:
    """Gives the result of running the updates one by one."""

    def __init__(self) -> None:
        self._sets: dict[tuple[Any, ...], list[list[Array]]] = {}
        self._written: list[Buffer] = []
        #: The families of the parameters that are waiting, and of their gradients.
        self._parameters: set[Buffer] = set()
        self._gradients: set[Buffer] = set()

    def add(
        self,
        update: Update,
        p: DTensor,
        g: DTensor,
        state: tuple[Any, ...],
        options: tuple[Any, ...],
    ) -> None:
        """Queue a parameter's update. Its state, where that isn't None, has its layout."""
        mine, read = p._shared().family, g._shared().family
        if mine in self._parameters or mine in self._gradients or read in self._parameters:
            self.run()
        self._parameters.add(mine)
        self._gradients.add(read)
        if g._spec is not p._spec or read is mine:
            g = g.reshard(p._spec).copy()
        tensors = p, g, *state
        blocks = [writable(p, update.name), readable(g, update.name)]
        blocks += [x if x is None else writable(x, update.name) for x in state]
        self._written += [x._buffer for x in (p, *state) if x is not None]
        if DEBUG:
            verify(update.name, [*tensors, *options])
        spec = p._spec
        key = update, spec.mesh.backend, options, spec.dtype, *[x is None for x in state]
        self._sets.setdefault(key, []).append(blocks)

    def run(self) -> None:
        """Run all that is waiting."""
        for (update, backend, options, *_), sets in self._sets.items():
            attributed(update.name, update, backend, sets, options)
        for buffer in self._written:
            buffer.written()
        for waiting in (self._sets, self._written, self._parameters, self._gradients):
            waiting.clear()
