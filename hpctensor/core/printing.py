"""A block as text. Of a large one, only the corners that are printed leave its device."""

import numpy as np

from hpctensor_kernels import Array, cpu


def printed(block: Array, separator: str) -> str:
    """Return what ``numpy.array2string`` does, for a block of either device."""
    options = np.get_printoptions()
    if block.size <= options["threshold"] or not block.ndim:
        return np.array2string(cpu.bring(block), separator=separator)
    # One more than both edges, so that NumPy still leaves something out.
    edge = options["edgeitems"]
    kept = (np.arange(n) if n <= 2 * edge else np.r_[: edge + 1, n - edge : n] for n in block.shape)
    return np.array2string(cpu.bring(block[np.ix_(*kept)]), separator=separator, threshold=0)
