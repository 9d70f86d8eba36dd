"""Running one of SciPy's own solvers on every rank, on a whole copy of the state.

The user's functions still get the state as they gave it, and their results are gathered.
"""

import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from hpctensor.autograd.tape import wanted
from hpctensor.comm.collectives import AxisGroup
from hpctensor.core.distribute import shard_tensor
from hpctensor.core.operands import as_tensor, first_tensor
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec
from hpctensor.layout.split import Split
from hpctensor.scipy.parameters import host_value
from hpctensor_kernels import on_gpu

#: A state of up to this many elements is gathered: tensors' overhead would be all of a step's time.
SMALL = 32


class NeedsTensors(Exception):
    """A function's result needs a gradient, or is sharded, which SciPy's solver would lose."""

    def __init__(self, result: DTensor) -> None:
        self.mesh = result.mesh


def initial_state(y0: Any) -> Any:
    """Return a state as a tensor if it holds any, and else as a NumPy array."""
    return as_tensor(y0) if on_gpu(y0) or first_tensor(y0) is not None else np.asarray(y0)


def suits_scipy(y0: Any) -> bool:
    """Tell whether SciPy's solver serves as well as ours, as far as the initial state shows."""
    if not isinstance(y0, DTensor):
        return True
    whole = y0.spec.is_replicated and y0.mesh.device == "cpu"
    return (whole or y0.size <= SMALL) and not wanted(y0)


class Host:
    """Converts between the NumPy arrays of SciPy's solver and the user's values, during one solve.

    Unless ``may_gather``, a large sharded result raises NeedsTensors, as one with a gradient does.
    """

    def __init__(self, name: str, y0: Any, may_gather: bool) -> None:
        self._name, self._may_gather = name, may_gather
        self._spec = y0.spec.replace(partial=()) if isinstance(y0, DTensor) else None
        sharded = self._spec is not None and not self._spec.is_replicated
        self._group = AxisGroup(y0.mesh) if sharded else None
        self._gathered: set[DTensorSpec] = set()

    def array(self, value: Any) -> Any:
        """Return a copy of a value, with its tensors gathered. It may be a buffer that is used again."""
        if isinstance(value, list | tuple):
            return [self.array(item) for item in value]
        if hasattr(value, "tocsr") and hasattr(value, "scipy"):  # One of our sparse matrices.
            return value.scipy()
        if not isinstance(value, DTensor):
            return value.copy() if isinstance(value, np.ndarray) else value
        large = value.size > SMALL and not value.spec.is_replicated
        if wanted(value) or (large and not self._may_gather):
            raise NeedsTensors(value)
        if value.spec in self._gathered:  # One GatherWarning is enough.
            return value.numpy()
        self._gathered.add(value.spec)
        return np.asarray(host_value(self._name, "the state", value))

    def tensor(self, states: Any, dim: int = 0) -> Any:
        """Return states, whose components lie along ``dim``, sharded as the initial state is."""
        if self._spec is None or np.ndim(states) <= dim:
            return as_tensor(states, None if self._spec is None else self._spec.mesh)
        splits = [Split.whole(extent) for extent in states.shape]
        splits[dim] = self._spec.splits[0]
        return shard_tensor(
            states, placements=DTensorSpec.of(self._spec.mesh, splits, states.dtype)
        )

    def callback(self, function: Callable[..., Any], state_at: int = 1) -> Callable[..., Any]:
        """Wrap a function of time and state for SciPy. It keeps its attributes, as an event needs."""

        def call(*args: Any) -> Any:
            t, y = args[1 - state_at], np.asarray(args[state_at])
            self._require_in_step(t, y)
            state: Any = y if self._spec is None else self.tensor(y)
            result = self.array(function(*args[:state_at], state, *args[state_at + 1 :]))
            if state is not y and state._buffer.changed:  # As by a boundary condition.
                y[...] = self.array(state)
            return result

        for name in ("terminal", "direction"):
            if hasattr(function, name):
                setattr(call, name, getattr(function, name))
        return call

    def finish(self) -> None:
        """Check that the other ranks' solvers have ended too."""
        self._require_in_step(np.inf, np.empty(0))

    def _require_in_step(self, t: float, y: Any) -> None:
        """Raise on every rank if their solvers have rounded differently, before that can hang them."""
        if self._group is None or self._group.size == 1:
            return
        checksum = zlib.crc32(np.float64(t).tobytes() + y.tobytes())
        if len(set(self._group.all_gather(np.array(checksum), "status").tolist())) > 1:
            raise RuntimeError(
                f"{self._name}: SciPy's solver took different steps on different ranks. The function "
                "and its arguments must be the same on all of them, as must the processor and the "
                "number of BLAS threads"
            )
