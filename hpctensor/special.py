"""The ufuncs of ``scipy.special``, such as ``erf`` and ``betainc``, on each rank's block.

SciPy looks here when it runs in Array API mode. Otherwise its ufuncs reach tensors by themselves.
"""

import inspect
from typing import Any

import numpy as np
import scipy.special as _scipy

from hpctensor.core.table import counterpart


def __getattr__(name: str) -> Any:
    function = inspect.unwrap(getattr(_scipy, name, None))  # type: ignore[arg-type]
    if not isinstance(function, np.ufunc) or function.nout != 1 or function.signature:
        raise AttributeError(f"scipy.special has no elementwise ufunc {name!r} with one result")
    return counterpart(function)
