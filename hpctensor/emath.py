"""NumPy's usual name for :mod:`hpctensor.lib.scimath`."""

from hpctensor.lib.scimath import *  # noqa: F403
from hpctensor.lib.scimath import __all__ as __all__
