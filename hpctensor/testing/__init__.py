"""NumPy's assertions, for tensors, and a harness that checks a function under sharding.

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
from hpctensor.testing.harness import Checked, check_op

__all__ = [
    "Checked",
    "assert_allclose", "assert_almost_equal", "assert_array_almost_equal", "assert_array_equal",
    "assert_array_less", "assert_equal", "check_op",
]  # fmt: skip
