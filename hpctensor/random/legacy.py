"""NumPy's older spellings, on the same streams as ``Generator``."""

from collections.abc import Mapping
from typing import Any

from hpctensor.core.tensor import DTensor
from hpctensor.random.generator import Generator
from hpctensor.random.source import Source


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


#: Behind the module's functions. Unless it is seeded first, its first use agrees on a key.
GLOBAL = object.__new__(RandomState)
Source.__init__(GLOBAL)
