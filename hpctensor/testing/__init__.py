"""NumPy's assertions, for tensors, and a harness that checks a function under sharding.

Each rank compares its own block. All ranks of the mesh must call, and all raise the same error.
"""

from numpy.testing import (
    assert_,
    assert_approx_equal,
    assert_no_warnings,
    assert_raises,
    assert_raises_regex,
    assert_string_equal,
    assert_warns,
)

from hpctensor.testing.assertions import (
    assert_allclose,
    assert_almost_equal,
    assert_array_almost_equal,
    assert_array_almost_equal_nulp,
    assert_array_equal,
    assert_array_less,
    assert_array_max_ulp,
    assert_equal,
)
from hpctensor.testing.harness import Checked, check_op

__all__ = [
    "Checked", "assert_", "assert_allclose", "assert_almost_equal", "assert_approx_equal",
    "assert_array_almost_equal", "assert_array_almost_equal_nulp", "assert_array_equal",
    "assert_array_less", "assert_array_max_ulp", "assert_equal", "assert_no_warnings",
    "assert_raises", "assert_raises_regex", "assert_string_equal", "assert_warns", "check_op",
]  # fmt: skip
