"""The adjoint of a linear function of tensors, from autograd, and the dot-product test of an adjoint."""

import math
from collections.abc import Callable

import numpy as np

from hpctensor.autograd import backward as engine
from hpctensor.autograd.graph import Edge, edge_of, owner_of, set_track, taped
from hpctensor.autograd.tangents import transposed
from hpctensor.autograd.transforms import detach, enable_grad, no_grad
from hpctensor.core.dispatch import settle
from hpctensor.core.state import STATE, setting
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec
from hpctensor.ops.contract.products import vdot
from hpctensor.random import Generator

Product = Callable[[DTensor], DTensor]


def random_like(spec: DTensorSpec, rng: Generator) -> DTensor:
    """Return values from -1 to 1 in a layout. They are the same on any number of ranks."""
    real = spec.replace(dtype=float, partial=())
    values: DTensor = rng.uniform(-1, 1, spec.shape, placements=real)
    if spec.dtype.kind == "c":
        values = values + 1j * rng.uniform(-1, 1, spec.shape, placements=real)
    return values.astype(spec.dtype, copy=False)


def history_of(result: DTensor) -> Edge | None:
    """Take the history away from a product's result, and return it.

    The result may be a buffer that the next product writes again, which must not inherit it.
    """
    settle(result)
    edge, (owner, _) = edge_of(result), owner_of(result)
    if edge is not None and (edge.node is None or not owner.is_leaf):
        set_track(owner, None)
    return edge


class Pullback:
    """One recorded product with a random vector. Calling it multiplies by the adjoint.

    The tape keeps the values that the product used, so it is the adjoint of the operator as it was.
    """

    def __init__(self, product: Product, spec: DTensorSpec) -> None:
        self.vector = random_like(spec, Generator(1))
        leaf = detach(self.vector).requires_grad_()
        start = edge_of(leaf)
        assert start is not None
        with enable_grad():
            image = product(leaf)
        self._start, self._end = start, taped(history_of(image))
        with no_grad():
            self.image = image.copy()

    def __call__(self, y: DTensor) -> DTensor:
        """Return the adjoint's product, with the derivatives of ``y`` and of what was captured."""
        found: DTensor | None = None
        if self._end is not None:
            seed = engine.seed(self.image, self._end, y)
            again = STATE.recording and STATE.taping and bool(taped(edge_of(y)) or self.sources())
            (found,) = engine.gradients([seed], [self._start], retain=True, create_graph=again)
        if found is None:
            raise NotImplementedError("autograd can't follow matvec from its argument")
        return found

    def forward(self, x: DTensor) -> DTensor:
        """Return the product with the operator itself, as the adjoint of its adjoint."""
        with setting(STATE, taping=STATE.recording and STATE.taping):
            (found,) = transposed("matvec", lambda y: [self(y)], [self.image.spec], [x])
        assert found is not None
        return found

    def sources(self) -> list[Edge]:
        """Return the tensors that the product captured, and that require gradients."""
        if self._end is None:
            return []
        return engine.other_sources(self._end, [self._start], self._start.node.serial)

    @property
    def rounding(self) -> float:
        """The mismatch that rounding can explain."""
        return math.pow(np.finfo(self.vector.dtype).eps, 2 / 3)

    @no_grad()
    def mismatch(self, adjoint: Product) -> float:
        """Estimate how far a function is from the adjoint, relative to the operator's norm."""
        other = random_like(self.image.spec.replace(dtype=self.vector.dtype), Generator(2))
        wide = np.result_type(self.vector.dtype, float)
        back = adjoint(other).astype(wide)
        gap = vdot(other.astype(wide), self.image) - vdot(back, self.vector)
        size = math.sqrt(abs(vdot(back, back).item()))
        return float(abs(gap.item()) / size) if size else math.inf if gap.item() else 0.0
