"""The numeric parts of ``numpy.lib``. Those that touch no values are NumPy's own."""

from numpy.lib import NumpyVersion, array_utils, mixins

from hpctensor.lib import scimath, stride_tricks

__all__ = ["NumpyVersion", "array_utils", "mixins", "scimath", "stride_tricks"]
