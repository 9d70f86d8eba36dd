"""The numeric parts of ``numpy.lib``. Those that touch no values are NumPy's own."""

from numpy.lib import NumpyVersion, array_utils, mixins

from hpctensor.core.numpy_names import alias_modules as _alias_modules
from hpctensor.lib import scimath, stride_tricks

__all__ = ["NumpyVersion", "array_utils", "mixins", "scimath", "stride_tricks"]

_alias_modules("lib.array_utils", "lib.mixins")
