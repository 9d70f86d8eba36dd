"""Norms of sparse matrices."""

from typing import Any

import numpy as np

from hpctensor.scipy.sparse import csr_array, issparse
from hpctensor.scipy.unsupported import refuse


def norm(x: Any, ord: Any = None, axis: Any = None) -> Any:
    """Return a sparse matrix's norm, or that of each row or column, by a sum or a product with ones."""
    if not issparse(x):
        raise TypeError("norm takes a sparse matrix: for a tensor, use ht.linalg.norm")
    size: Any = abs(csr_array(x))
    axes = np.lib.array_utils.normalize_axis_tuple((0, 1) if axis is None else axis, 2)
    if len(axes) == 2:
        if ord in (None, "fro", "f"):
            return np.sqrt(size.power(2).sum())
        if ord in (1, -1, np.inf, -np.inf):
            sums = size.sum(axes[abs(ord) != 1])
            return sums.max() if ord > 0 else sums.min()
    elif ord == 0:
        return (size != 0).sum(axes[0])
    elif ord == 1:
        return size.sum(axes[0])
    elif ord is None or (not isinstance(ord, str) and 0 < ord < np.inf):
        return size.power(ord or 2).sum(axes[0]) ** (1 / (ord or 2))
    refuse("norm", f"ord={ord!r} with axis={axis!r}", "use eigsh, or .toarray()")
