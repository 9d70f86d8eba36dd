"""NumPy's assertions, for tensors.

Each rank compares its own block. All ranks of the mesh must call, and all raise the same error.
"""

from hpctensor.testing.assertions import (
    assert_allclose,
    assert_almost_equal,
    assert_array_almost_equal,
    assert_array_equal,
    assert_array_less,
    assert_equal,
)

__all__ = [
    "assert_allclose", "assert_almost_equal", "assert_array_almost_equal", "assert_array_equal",
    "assert_array_less", "assert_equal",
]  # fmt: skip
