"""SciPy's modules for distributed tensors, with SciPy's names and arguments. Each loads on first use.

Only the distributed part is here: SciPy does the work on a block.
"""

import importlib as _importlib
import typing as _typing

from hpctensor.scipy.unsupported import missing as _missing

if _typing.TYPE_CHECKING:
    from hpctensor.scipy import sparse as sparse

__all__ = ["fft", "integrate", "interpolate", "linalg", "ndimage", "sparse", "special"]


def __getattr__(name: str) -> _typing.Any:
    if name in __all__:
        return _importlib.import_module(f"{__name__}.{name}")
    return _missing(__name__)(name)
