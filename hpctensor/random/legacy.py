"""NumPy's older spellings, on the same streams as ``Generator``."""

from collections.abc import Mapping
from typing import Any

from hpctensor.autograd.replay import on_each_call
from hpctensor.comm.mesh import LOCAL_AXES, ProcessMesh, known_default
from hpctensor.core.tensor import DTensor
from hpctensor.random.generator import Generator
from hpctensor.random.source import Source
from hpctensor.random.stream import DRAW_BITS


class RandomState(Generator):
    """A generator that also has the methods of NumPy's ``RandomState``. Collective only without a seed."""

    def seed(self, seed: Any = None) -> None:
        """Start again from a seed. Without one, the default mesh agrees on a fresh key."""
        self._seed(seed)

    def get_state(self) -> dict[str, Any]:
        """Return the state, a dict of plain values. Collective only if there is no key yet."""
        return self.state

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Go on from a state that ``get_state`` gave. Nothing communicates."""
        self.state = state

    def rand(self, *shape: int, mesh: Any = None, placements: Any = None) -> DTensor:
        """Return uniform floats in ``[0, 1)``. Nothing communicates."""
        return self.random(shape or None, mesh=mesh, placements=placements)

    def randn(self, *shape: int, mesh: Any = None, placements: Any = None) -> DTensor:
        """Return standard normal values. Nothing communicates."""
        return self.standard_normal(shape or None, mesh=mesh, placements=placements)

    def random_sample(
        self, size: Any = None, *, mesh: Any = None, placements: Any = None
    ) -> DTensor:
        """Return uniform floats in ``[0, 1)``. Nothing communicates."""
        return self.random(size, mesh=mesh, placements=placements)

    def randint(
        self,
        low: Any,
        high: Any = None,
        size: Any = None,
        dtype: Any = int,
        *,
        mesh: Any = None,
        placements: Any = None,
    ) -> DTensor:
        """Return uniform integers in ``[low, high)``, or ``[0, low)``. Only array bounds communicate."""
        return self.integers(low, high, size, dtype, mesh=mesh, placements=placements)

    def random_integers(
        self,
        low: Any,
        high: Any = None,
        size: Any = None,
        *,
        mesh: Any = None,
        placements: Any = None,
    ) -> DTensor:
        """Return uniform integers in ``[low, high]``, or ``[1, low]``. Only array bounds communicate."""
        low, high = (1, low) if high is None else (low, high)
        return self.integers(low, high, size, endpoint=True, mesh=mesh, placements=placements)

    def tomaxint(self, size: Any = None, *, mesh: Any = None, placements: Any = None) -> DTensor:
        """Return uniform int64 values that are not negative. Nothing communicates."""
        return self.integers(2**63, size=size, mesh=mesh, placements=placements)


class _Global(RandomState):
    """Has a second state for rpc's local mesh, so that the first stays the same on all ranks."""

    def __init__(self) -> None:
        Source.__init__(self)
        self._own = Source()

    def _serving(self, mesh: ProcessMesh | None = None) -> Source:
        mesh = mesh or known_default()
        return self._own if mesh and mesh.size == 1 and mesh.dim_names == LOCAL_AXES else self

    def seed(self, seed: Any = None) -> None:
        """Start again from a seed. Without one, the default mesh agrees on a fresh key."""

        def follow() -> None:
            start = None if seed is None else self._next
            self._own._next = start and start._replace(draw=2 ** (DRAW_BITS - 1))

        (source := self._serving())._seed(seed)
        if source is self:
            on_each_call(follow)


#: Behind the module's functions. Unless it is seeded first, its first use agrees on a key.
GLOBAL = _Global()
