"""Fingerprints: hashes of how tensors were computed, which show whether a call repeats another.

A result's fingerprint is a hash of its operator, its scalars and static arguments, and its operands'
fingerprints. Values are read only where they enter from outside dispatch, as a NumPy array's do. So
rounding changes nothing, and neither does work that nothing depends on, or that a cache saves.
"""

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import FunctionType, NoneType
from typing import Any, NamedTuple, TypeGuard
from weakref import WeakKeyDictionary

import numpy as np

from hpctensor.comm.collectives import AxisGroup
from hpctensor.comm.mesh import ProcessMesh
from hpctensor.core.buffer import Buffer
from hpctensor.core.observe.divergence import checksum
from hpctensor.core.state import STATE, WATCHERS, setting
from hpctensor.core.tensor import DTensor
from hpctensor.layout.geometry import Geometry
from hpctensor.layout.spec import DTensorSpec

#: Numbers are hashed as text, since hash(-1) == hash(-2), and a NaN's hash is its address.
_AS_TEXT = (int, float, complex, np.generic, NoneType, str, bytes, slice, range, np.dtype)
_DEPTH = 6


class Origin(NamedTuple):
    """The fingerprint of a buffer. If that is a copy of a tensor, ``place`` is where that one lay."""

    digest: int
    place: Geometry | None = None


class Fingerprints:
    """Follows the operators of some calls. A ``captured`` buffer is known by its identity."""

    def __init__(self, captured: Collection[Buffer]) -> None:
        self._captured = captured
        #: Of each buffer that an operator has made or written.
        self.origins: WeakKeyDictionary[Buffer, Origin] = WeakKeyDictionary()
        #: The captured buffers that operators have read.
        self.read: set[Buffer] = set()
        #: The meshes on which operators have worked on sharded tensors.
        self._meshes: dict[ProcessMesh, None] = {}
        #: Captured, sharded memory of the host code's is too large to hash at every use.
        self._host_memory: dict[Buffer, tuple[DTensor, int]] = {}
        #: The checksums of the other tensors that the present call has got from outside dispatch.
        self._unknown: WeakKeyDictionary[Buffer, dict[Geometry, int]] = WeakKeyDictionary()

    @contextmanager
    def following(self) -> Iterator[None]:
        """Follow this thread's operators for a while."""
        self._unknown.clear()
        WATCHERS.append(self)
        try:
            with setting(STATE, observers=(*STATE.observers, self._observe)):
                yield
        finally:
            WATCHERS.remove(self)

    def _observe(
        self, op: Any, operands: Sequence[Any], static: Mapping[str, Any], made: Any
    ) -> None:
        parts: list[Any] = [op.name]
        by_user = False
        for x in operands:
            if not isinstance(x, DTensor):
                parts.append(self._described(x))
                by_user = by_user or (callable(x) and not _creates(x))
                continue
            is_target = len(parts) == 1 and op.name == "assign"
            parts.append(self.of(x))
            if not is_target and (family := x._buffer.family) in self._captured:
                self.read.add(family)
            if not x._spec.is_replicated:
                self._meshes[x._spec.mesh] = None
        if static:
            parts.append(self._described(static))
        digest = hash(tuple(parts))
        if made is None:
            family = operands[0]._shared().family
            former = self.origins.get(family)
            self.origins[family] = Origin(digest, former.place if former else None)
            return
        for at, result in enumerate(made if type(made) is tuple else (made,)):
            # What a user's kernel reads can't be seen, so the sum of its result stands for that.
            total = _total(result) if by_user else 0
            self.origins[result._shared()] = Origin(hash((digest, at, total)))

    def origin(self, tensor: DTensor) -> Origin | None:
        """Return the fingerprint of a tensor's buffer, unless only its values tell."""
        family = tensor._shared().family
        if (origin := self.origins.get(family)) is not None or family not in self._captured:
            return origin
        if family.foreign:
            if tensor._spec.is_replicated:
                return None
            if family not in self._host_memory:
                self._host_memory[family] = tensor._owner, _contents(tensor._owner)
        return Origin(id(family))

    def of(self, tensor: DTensor) -> int:
        """Return a tensor's fingerprint, which means something only on this rank."""
        spec = tensor._spec
        if (origin := self.origin(tensor)) is None:
            family, place = tensor._buffer.family, tensor._geometry
            known = {} if family.foreign else self._unknown.setdefault(family, {})
            if place not in known:
                known[place] = _contents(tensor)
            return hash((known[place], spec.shape, spec.dtype))
        path = []
        while (view := tensor._view) is not None and tensor._base is not None:
            path.append(view.selection or self._described(view.again))
            tensor = tensor._base
        return hash(
            (origin.digest, spec.shape, spec.dtype, origin.place or tensor._geometry, *path)
        )

    def _described(self, value: Any, depth: int = 0) -> Any:
        """Return something hashable that is equal for equal arguments, and holds no addresses."""
        if isinstance(value, _AS_TEXT):
            return repr(value)
        if isinstance(value, DTensor):
            return self.of(value)
        if isinstance(value, DTensorSpec):
            return value.shape, value.dtype
        if isinstance(value, np.ndarray):
            return value.shape, value.dtype.hasobject or checksum(value)
        items: Any = ()
        if isinstance(value, tuple | list):
            items = value
        elif isinstance(value, dict):
            items = value.items()
        elif _creates(value):
            items = [cell.cell_contents for cell in value.__closure__ or ()]
        elif getattr(getattr(type(value), "__dataclass_params__", None), "frozen", False):
            items = [getattr(value, f.name) for f in dataclasses.fields(value) if f.compare]
        name = value.__name__ if isinstance(value, FunctionType | np.ufunc | type) else type(value)
        return name, *[self._described(item, depth + 1) for item in items if depth < _DEPTH]

    def host_memory_changed(self) -> bool:
        """Tell whether a captured tensor has been written to behind dispatch since it was read."""
        return any(_contents(tensor) != first for tensor, first in self._host_memory.values())

    def agreed(self, bits: int, count: int = 1) -> int:
        """Return which of some flags are set on any rank that shares the work. Collective.

        Work on replicated tensors alone may be one rank's own, so that asks nobody.
        """
        for mesh in self._meshes:
            bits = AxisGroup(mesh).union(bits, count // 8 + 1)
        return bits


def _contents(tensor: DTensor) -> int:
    if tensor._buffer.log is not None:
        tensor._require_values("ht.recompute")
    return 0 if tensor._local is None else checksum(tensor.mesh.backend.to_host(tensor._local))


def _total(result: DTensor) -> str:
    with np.errstate(all="ignore"):
        return "" if result._local is None else repr(result._local.sum().item())


def _creates(value: Any) -> TypeGuard[FunctionType]:
    """Tell whether a value is the kernel of ``arange`` or the like, which closes over its arguments."""
    return isinstance(value, FunctionType) and f"{value.__module__}".startswith(
        "hpctensor.ops.create"
    )
