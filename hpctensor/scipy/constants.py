"""SciPy's physical constants and units, which are plain numbers."""

from scipy.constants import *  # noqa: F403
