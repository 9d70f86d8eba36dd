"""SciPy's modules for distributed tensors, with SciPy's names and arguments. Each loads on first use.

Only the distributed part is here: SciPy does the work on a block.
"""

import importlib as _importlib
import typing as _typing

from hpctensor.scipy.unsupported import missing as _missing

if _typing.TYPE_CHECKING:
    from hpctensor.scipy import fft as fft
    from hpctensor.scipy import fftpack as fftpack
    from hpctensor.scipy import integrate as integrate
    from hpctensor.scipy import interpolate as interpolate
    from hpctensor.scipy import linalg as linalg
    from hpctensor.scipy import ndimage as ndimage
    from hpctensor.scipy import optimize as optimize
    from hpctensor.scipy import sparse as sparse
    from hpctensor.scipy import special as special

__all__ = [
    "fft", "fftpack", "integrate", "interpolate", "linalg", "ndimage", "optimize", "sparse",
    "special",
]  # fmt: skip


def __getattr__(name: str) -> _typing.Any:
    if name in (*__all__, "constants"):
        return _importlib.import_module(f"{__name__}.{name}")
    return _missing(__name__)(name)
