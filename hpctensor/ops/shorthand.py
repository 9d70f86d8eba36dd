"""``r_`` and ``c_``: concatenation written as an index."""

from typing import Any

import numpy as np

from hpctensor.core.operands import as_tensor, mesh_of
from hpctensor.core.state import Symbol
from hpctensor.core.tensor import DTensor
from hpctensor.ops.axes import moveaxis
from hpctensor.ops.creation import asarray
from hpctensor.ops.grids import spaced
from hpctensor.ops.joining import concatenate

__all__ = ["c_", "r_"]


class _Concatenator:
    """Index it with tensors, numbers and slices to join them. It communicates as concatenate does.

    ``r_`` joins along the first dim, and ``c_`` along the last, with vectors as columns. A leading
    string "axis,ndmin,position" changes that, as in NumPy; "r" and "c", for matrices, are refused.
    """

    def __init__(self, *defaults: int) -> None:
        self._defaults = defaults

    def __getitem__(self, key: Any) -> DTensor:
        items, given = list(key) if isinstance(key, tuple) else [key], []
        if items and isinstance(items[0], str):
            directive = items.pop(0)
            try:
                given = [int(word) for word in directive.split(",")[:3]]
            except ValueError:
                raise ValueError(
                    f"unknown or unsupported special directive {directive!r}"
                ) from None
        if any(isinstance(item, str) for item in items):
            raise ValueError("special directives must be the first entry")
        axis, ndmin, position = *given, *self._defaults[len(given) :]
        mesh = mesh_of(items)
        items = [spaced(item, mesh) if isinstance(item, slice) else item for item in items]
        samples = [item.kind(0) if isinstance(item, Symbol) else item for item in items]
        dtype = np.result_type(
            *(x if np.isscalar(x) else as_tensor(x, mesh).dtype for x in samples or [0.0])
        )

        def raised(item: Any) -> DTensor:
            x = asarray(item, dtype, mesh=mesh) if np.isscalar(item) else as_tensor(item, mesh)
            if (new := max(ndmin - x.ndim, 0)) and x.ndim:
                first = position + new + 1 if position < 0 else min(position, new)
                old = range(new, ndmin)
                return moveaxis(x[(None,) * new], old, range(first, first + x.ndim))
            view: DTensor = x[(*[None] * new, ...)]
            return view

        return concatenate([raised(item) for item in items], axis, dtype=dtype)


r_, c_ = _Concatenator(0, 1, -1), _Concatenator(-1, 2, 0)
