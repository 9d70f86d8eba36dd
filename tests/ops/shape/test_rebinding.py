"""Setting a tensor's shape, size or flags, and writing to a scalar, disturb nothing that came before."""

import gc

import numpy as np
import pytest

import hpctensor as ht
from tests.support.layouts import place, specs_for
from tests.support.oracle import assert_matches

A = np.arange(12.0).reshape(3, 4)
pytestmark = pytest.mark.mpi


def reshaping(x):
    row, turned, flat = x[1], x.T, x.reshape(-1)
    x.shape = (4, -1)
    x[1, :2] = row[:2] * 1
    x[2, 1:] = turned[1, 1:]
    row[1:] += x[0] * 2
    tail = x[2:]
    x.shape = 12
    tail.shape = (6, 1)
    tail[::2] -= 1
    flat[:2] = x[-2:]
    return x + 0, row[::2] + 0, turned[1:] + 0, flat + 0, tail + 0


@pytest.mark.parametrize("wrap", [lambda f: f, ht.jit], ids=["eager", "jit"])
def test_views_from_before_and_after_share_the_elements(mesh, wrap):
    function, expected = wrap(lambda x: reshaping(x * 1)), reshaping(A.copy())
    for spec in specs_for(mesh, A)[:: -mesh.ndim]:
        assert_matches(function(place(A, spec)), expected)


def test_an_owner_stays_one_and_a_loop_builds_no_chain(line):
    x = ht.asarray(A)
    row = x[1]
    gc.freeze()  # Which must not hide the view.
    for shape in (12,), (2, 6), (3, 4), (6, 2):
        x.shape = shape
    gc.freeze()  # As the other tests have it.
    assert row.base is x[0].base is x and x.base is None and x.flags.owndata
    assert x._base._view is None
    assert_matches((x, row[1:]), (A.reshape(6, 2), A[1, 1:]))


def test_only_a_tensor_with_live_views_costs_a_search(line, monkeypatch):
    searches, search = [], gc.get_referrers
    monkeypatch.setattr(gc, "get_referrers", lambda *x: searches.append(1) or search(*x))
    x = ht.zeros((3, 4))
    for shape in (12,), (2, 6), (4, 3), (3, 4):
        x[1:] += 1
        x.shape = shape
        assert x.local.shape == x.spec.local_shape
    assert not searches
    for take in lambda: x[1:], lambda: x.reshape(2, 6)[1:]:
        view = take()
        expected = view.numpy()
        x.shape = x.shape[::-1]
        assert_matches(view[:, 1:] + 0, expected[:, 1:])
    assert searches


def test_gradients_pass_through_a_new_shape(mesh):
    x = ht.asarray(A).requires_grad_()
    y = x * x
    row = y[1]
    x.shape, y.shape = (2, 6), (12,)
    y[4] = 0
    (row.sum() + (y * np.arange(12)).sum() + x[1].sum()).backward()
    expected = (2 * A * (A + (A // 4 == 1)) * (A != 4) + (A >= 6)).reshape(2, 6)
    assert x.is_leaf and not y.is_leaf
    assert_matches(x.grad, expected)
    ht.optim.SGD([x], lr=1).step()
    assert_matches(x.detach() + 0, A.reshape(2, 6) - expected)
    x.grad = np.ones((2, 6))
    assert_matches(x.grad, np.ones((2, 6)))
    earlier = x.requires_grad_(False)[0]
    assert not x.requires_grad
    x.shape = 12
    x.requires_grad_()
    earlier.sum().backward()
    assert_matches(x.grad, 1.0 * (np.arange(12) < 6))

    out = ht.recompute(ht.sin, y := ht.asarray(A).requires_grad_())
    y.shape = (4, 3)
    with pytest.raises(RuntimeError, match="was set after"):
        out.backward()


def test_a_shape_that_numpy_refuses(line):
    for x in A.copy(), ht.asarray(A):
        for target, shape, error in (
            (x, 5, ValueError), (x.T, 12, AttributeError), (x.sum(), 1, AttributeError),
            (x, 1.5, TypeError),
        ):  # fmt: skip
            with pytest.raises(error):
                target.shape = shape
        assert x.shape == (3, 4)
    with pytest.raises(AttributeError, match="Parameter"):
        ht.nn.Parameter(A).shape = 12


def test_resize_and_flags_follow_numpy(mesh):
    def story(x):
        seen, turned = [], x.copy("F")
        for shape in (2, 6), (5, 3), 7:
            for y in x, turned:
                y.resize(shape, refcheck=False)
                seen.append(y + 0)
        earlier = x[1:]
        x.flags.writeable = False
        for refused in lambda: x.fill(0), lambda: x[1:].fill(0), lambda: earlier.resize(2):
            with pytest.raises(ValueError):
                refused()
        earlier[1:] = -1
        x.setflags(write=True)
        x += 1
        return [*seen, x]

    assert_matches(story(ht.asarray(A)), story(A.copy()))


@pytest.mark.parametrize("wrap", [lambda f: f, ht.jit], ids=["eager", "jit"])
def test_a_scalar_takes_writes_and_earlier_uses_keep_its_value(mesh, wrap):
    def function(x, s):
        before, small = x * s, ht.asarray([1.0, 2.0]) * s
        s[...] = 2
        s[s > 5] = 9
        s[s < 5] += 1
        return before + x * s, small

    function = wrap(function)
    for _ in range(3):
        x = ht.asarray(A)
        s = same = x.sum()
        assert_matches(function(x, s), (A * 69, np.array([66.0, 132])))
        s += 1
        assert (float(s), float(same), ht.isscalar(same), hash(same)) == (4, 3, True, 3)
    with pytest.raises(IndexError):
        s[0] = 1


def test_gradients_of_a_scalar_that_is_written(mesh):
    x = ht.asarray(A).requires_grad_()
    s = x.sum()
    square, again = s * s, ht.recompute(lambda: s * s)
    s[...] = x[0, 1] * 5
    with ht.no_grad():
        s[()] = 1
    (square + again + s).backward()
    assert_matches(x.grad, 4 * 66 + 5.0 * (A == 1))
