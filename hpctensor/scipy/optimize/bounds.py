"""Bounds on the unknowns: reading SciPy's forms of them, and the geometry of their box."""

import math
from typing import Any, NamedTuple

import numpy as np

from hpctensor.core.operands import as_tensor
from hpctensor.core.tensor import DTensor
from hpctensor.ops.create.creation import empty
from hpctensor.quasinewton.space import Space, Vector


class Box(NamedTuple):
    """Lower and upper bounds, which may be infinite. All methods are local."""

    lower: Vector
    upper: Vector
    #: Whether every bound is finite, and whether every unknown's two bounds are equal.
    is_closed: bool
    is_point: bool

    def project(self, x: Vector) -> Vector:
        """Return the nearest point in the box."""
        return np.minimum(np.maximum(x, self.lower), self.upper)

    def projected_gradient(self, x: Vector, gradient: Vector) -> Vector:
        """Return a gradient, cut to what keeps a unit step against it in the box."""
        return np.minimum(np.maximum(gradient, x - self.upper), x - self.lower)

    def breakpoints(self, x: Vector, direction: Vector) -> Vector:
        """Return the step along a direction at which each unknown meets a bound, or infinity."""
        room = np.where(direction > 0, self.upper, self.lower) - x
        with np.errstate(all="ignore"):
            return np.where(direction == 0, math.inf, room / direction)

    def advance(self, x: Vector, direction: Vector, step: float, breakpoints: Vector) -> Vector:
        """Return the projection of a step. Unknowns that meet a bound are exactly on it."""
        met = np.where(direction > 0, self.upper, self.lower)
        return np.where(breakpoints <= step, met, self.project(x + step * direction))


def sides_of(bounds: Any) -> tuple[Any, Any]:
    """Return the lower and the upper bounds of a ``Bounds``, or of ``(min, max)`` pairs."""
    if hasattr(bounds, "lb") and hasattr(bounds, "ub"):
        return bounds.lb, bounds.ub
    if not isinstance(bounds, DTensor | np.ndarray) or bounds.dtype.hasobject:
        try:
            pairs = [(_number(low, -math.inf), _number(high, math.inf)) for low, high in bounds]
        except (TypeError, ValueError):
            raise ValueError(
                "minimize: bounds must be Bounds(lb, ub), or a (min, max) pair for each unknown"
            ) from None
        bounds = np.array(pairs, float).reshape(-1, 2)
    if bounds.ndim < 2 or bounds.shape[-1] != 2:
        raise ValueError(f"minimize: bounds of shape {bounds.shape} are not (min, max) pairs")
    return bounds[..., 0], bounds[..., 1]


def _number(bound: Any, default: float) -> float:
    if bound is None:
        return default
    return float(bound.item() if hasattr(bound, "item") else bound)


def box_for(space: Space, lower: Any, upper: Any) -> Box | None:
    """Return a box in the unknowns' layout, or None if no bound is finite. Collective."""
    lower, upper = (spread(space, side, "bounds") for side in (lower, upper))
    finite = np.isfinite(lower), np.isfinite(upper)
    valid = (lower <= upper) & (lower < math.inf) & (upper > -math.inf)
    facts = ~valid, finite[0] | finite[1], ~(finite[0] & finite[1]), lower != upper
    invalid, bounded, is_open, has_room = space.reduce([space.sum(fact) for fact in facts])
    if invalid:
        raise ValueError(
            "minimize: An upper bound is less than the corresponding lower bound, or one is NaN."
        )
    return Box(lower, upper, not is_open, not has_room) if bounded else None


def spread(space: Space, values: Any, name: str) -> Vector:
    """Broadcast an argument to the unknowns. A flat list serves a field too."""
    (spec,) = space.specs
    values = as_tensor(values, spec.mesh).detach()
    if spec.ndim > 1 and values.shape == (spec.size,):
        values = values.reshape(spec.shape)
    trailing = zip(values.shape[::-1], spec.shape[::-1], strict=False)
    if values.ndim > spec.ndim or any(n not in (1, extent) for n, extent in trailing):
        raise ValueError(
            f"minimize: The number of {name} is not compatible with the length of `x0`: their "
            f"shapes are {values.shape} and {spec.shape}"
        )
    whole = empty(spec.shape, space.dtype, placements=spec)
    whole[...] = values
    return space.pack([whole])
