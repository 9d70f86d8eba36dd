"""The assertions pass and fail where NumPy's do, with one message on all ranks, and never gather."""

import numpy as np
import pytest

import hpctensor as ht

pytestmark = pytest.mark.mpi

NAN, INF = np.nan, np.inf
PAIRS = [
    ([1.0, NAN, INF, -INF], [1.0, NAN, INF, -INF]),
    ([1.0, 2.0, 3.0], [1.0, 2.0, 3.0 + 2e-7]),
    ([1.0, 2.0, 3.0], [1.0, 2.0, 3.1]),
    ([1.0, NAN, 3.0], [2.0, NAN, 4.0]),
    ([1.0, NAN], [1.0, 2.0]),
    ([INF, 1.0], [-INF, 1.0]),
    ([2, 2, 2], 2),
    ([2, 2, 2], [2]),
    ([[1, 2], [1, 2]], [1, 2]),
    (np.array([1, 200], "u1"), np.array([2, 201], "u1")),
    ([True, False], [True, True]),
    ([1j, 2], [1j, 2 + 1e-9j]),
    (np.zeros((0, 2)), np.zeros((0, 2))),
]


def outcome(check, *args, **options):
    try:
        check(*args, **options)
    except AssertionError as error:
        return str(error)


#: Our own assertions, except those in units of the last place, which take only floats.
OURS = [name for name in vars(ht.testing.assertions) if name[:6] == "assert" and "ulp" not in name]


@pytest.mark.parametrize("name", OURS)
def test_verdicts_are_numpys(mesh, name):
    for pair in PAIRS:
        a, b = map(np.asarray, pair)
        message = outcome(getattr(ht.testing, name), ht.asarray(a), b)
        assert (message is None) == (outcome(getattr(np.testing, name), a, b) is None), pair
        assert set(mesh.comm.allgather(message)) == {message}


def test_options_and_containers(line):
    t, check = ht.ones(3), ht.testing
    assert "dtypes" in outcome(check.assert_array_equal, t, t.astype("f4"), strict=True)
    assert "shapes" in outcome(check.assert_allclose, t, 1.0, strict=True)
    assert "nan" in outcome(check.assert_allclose, t * NAN, t * NAN, equal_nan=False)
    assert outcome(check.assert_equal, {"u": [t, "a"]}, {"u": [np.ones(3), "a"]}) is None
    assert "item 'u'" in outcome(check.assert_equal, {"u": [t]}, {"u": [t + 1]})
    assert outcome(check.assert_equal, [t], [t, t])


def test_a_failure_is_described_without_a_gather(mesh):
    desired = ht.full((300, 200), 2.0)
    actual = desired.copy()
    actual[299, 199], actual[250, 3] = 5.0, 2.5
    with ht.profile() as p:
        message = outcome(ht.testing.assert_allclose, actual, desired, err_msg="step 4")
    assert p.bytes_received < 1000
    assert message.splitlines()[2:7] == [
        "step 4",
        "Mismatched elements: 2 / 60000 (0.00333%)",
        "First mismatch at index [250, 3]: 2.5 (ACTUAL), 2.0 (DESIRED)",
        "Max absolute difference among violations: 3.0",
        "Max relative difference among violations: 1.5",
    ]


def test_units_in_the_last_place_are_counted_as_numpy_does(line):
    a = np.array([-1.5, 0, 5e-324, 1, 3e300])
    b = np.nextafter(np.nextafter(a, -np.inf), -np.inf)
    assert ht.testing.assert_array_max_ulp(ht.asarray(a), b, 2).tolist() == [2] * 5
    ht.testing.assert_array_almost_equal_nulp(ht.asarray(a), b[None], 2)
    for name in "assert_array_max_ulp", "assert_array_almost_equal_nulp":
        for xp in np, ht:
            with pytest.raises(AssertionError, match="1 ULP"):
                getattr(xp.testing, name)(xp.asarray(a), b)
