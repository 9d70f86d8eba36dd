"""SciPy's interpolants of one variable, which here also take tensors.

Every rank builds its own from the whole table. Called on a tensor, they give a tensor in its layout.
"""

from functools import partial
from typing import Any

import numpy as np
import scipy.interpolate

from hpctensor.core.dispatch import apply
from hpctensor.core.operands import as_tensor, first_tensor
from hpctensor.core.tensor import DTensor
from hpctensor.scipy.interpolate.tables import LOOK_UP
from hpctensor.scipy.parameters import host_value


class _Curve:
    """What a subclass of one of SciPy's interpolants adds to it."""

    axis: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        read = partial(host_value, type(self).__name__, "the table")
        super().__init__(*map(read, args), **{key: read(value) for key, value in kwargs.items()})

    def __call__(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        """Evaluate at some points. Unless they hold a tensor, the result is SciPy's."""
        inherited = super().__call__  # type: ignore[misc]
        if first_tensor(x) is None:
            return inherited(x, *args, **kwargs)
        points: DTensor = as_tensor(x)
        empty = inherited(np.empty(0, points.dtype), *args, **kwargs)
        axis = self.axis % empty.ndim
        return apply(
            LOOK_UP,
            lambda block: inherited(block, *args, **kwargs),
            points,
            vectors=False,
            before=empty.shape[:axis],
            after=empty.shape[axis + 1 :],
            dtype=empty.dtype,
            checked=bool(getattr(self, "bounds_error", False)),
        )


class interp1d(_Curve, scipy.interpolate.interp1d):  # type: ignore[misc]
    """Interpolate in a table that every rank gets. With ``bounds_error``, a call exchanges a status."""


class CubicSpline(_Curve, scipy.interpolate.CubicSpline):  # type: ignore[misc]
    """A cubic spline through a table that every rank gets. A call sends nothing."""


class CubicHermiteSpline(_Curve, scipy.interpolate.CubicHermiteSpline):  # type: ignore[misc]
    """Cubics that match values and slopes in a table that every rank gets. A call sends nothing."""


class PchipInterpolator(_Curve, scipy.interpolate.PchipInterpolator):  # type: ignore[misc]
    """Monotone cubics through a table that every rank gets. A call sends nothing."""


class Akima1DInterpolator(_Curve, scipy.interpolate.Akima1DInterpolator):  # type: ignore[misc]
    """Akima's cubics through a table that every rank gets. A call sends nothing."""
