"""The harness finds what sharding changes, and shows the placements that operators give."""

import numpy as np
import pytest

import hpctensor as ht
from hpctensor.testing import check_op

pytestmark = pytest.mark.mpi

S0, S1, S2, S3, R, P = *map(ht.Shard, range(4)), ht.Replicate(), ht.Partial()
CUBE, LAST = (4, 5, 6), [None, None, "x"]


def layer_norm(x):
    return (x - x.mean((1, 2), keepdims=True)) / ht.sqrt(x.var((1, 2), keepdims=True) + 1e-5)


def conv2d(x, w):
    windows = [(i, j, x[:, :, i : i + 4, j : j + 4]) for i in range(2) for j in range(2)]
    return sum(ht.einsum("nchw,oc->nohw", part, w[:, :, i, j]) for i, j, part in windows)


PLACEMENTS = [
    (ht.concatenate, [[CUBE, CUBE]], [[LAST, LAST]], {"axis": 0}, S2),
    (ht.stack, [[CUBE, CUBE]], [[LAST, [S2]]], {"axis": 0}, S3),
    (ht.stack, [[CUBE, CUBE]], [[LAST, LAST]], {"axis": -1}, S2),
    (lambda x: x[0], [CUBE], [LAST], {}, S1),
    (layer_norm, [CUBE], [["x", None, None]], {}, S0),
    (ht.triu, [CUBE], [[S0]], {}, S0),
    (conv2d, [(8, 2, 5, 5), (3, 2, 2, 2)], [[S0], None], {}, S0),
    (ht.reshape, [(10, 20, 30)], [[S0]], {"shape": (200, 30)}, S0),
    (ht.matmul, [(8, 6), (6, 8)], [[S0], [R]], {}, S0),
    (ht.matmul, [(8, 6), (6, 8)], [[R], [S1]], {}, S1),
    (ht.matmul, [(8, 6), (6, 8)], [[None, "x"], ["x", None]], {}, P),
]


def test_placements():
    mesh = ht.init_mesh(ht.init_mesh().shape, ["x"])
    for fn, shapes, specs, kwargs, placement in PLACEMENTS:
        checked = check_op(fn, shapes, specs, kwargs=kwargs)
        assert mesh.size == 1 or checked.outputs.placements == (placement,), (fn, specs)


def test_gradients_are_nested_and_placed_as_the_inputs(mesh):
    layouts = [[S1] * mesh.ndim, [P] * mesh.ndim]
    inputs, _, grads = check_op(
        lambda xs, c: xs[0] * xs[1] * c, [[(3, 5)] * 2, ()], [layouts, []], dtype="c8"
    )
    assert [list(x.placements) for x in inputs[0]] == layouts
    assert [list(g.placements) for g in grads[0]] == [layouts[0], [R] * mesh.ndim]
    assert (grads[1].shape, grads[1].dtype) == ((), np.complex64)
    assert check_op(ht.argsort, [(9,)], [[S0] * mesh.ndim], False, dtype=int).grads is None


@pytest.mark.mpi(min_size=2)
def test_it_finds_faults(line):
    largest = ht.custom_op("ij->j", lambda x: x.max(0))  # The rule lacks whole="i".
    with pytest.raises(AssertionError, match="result 0 changes"):
        check_op(largest, [(8, 3)], [[S0]], backward=False)
    with pytest.raises(AssertionError, match="gradient 0 changes"):
        check_op(lambda x: x if x.spec.is_replicated else 2 * x - x.detach(), [(8,)], [[S0]])
    with pytest.raises(AssertionError, match="argument 0 changes"):
        check_op(lambda x: x.fill(x.spec.is_replicated), [(8,)], [[S0]], backward=False)


@pytest.mark.one_rank
def test_wrong_uses(line):
    with pytest.raises(ValueError, match="of one length"):
        check_op(ht.add, [(3,), (3,)], [[S0]])
    with pytest.raises(TypeError, match="a shape for each argument"):
        check_op(ht.sin, (3,), [S0])
    with pytest.raises(ValueError, match="backward=False"):
        check_op(ht.argsort, [(3,)], [[S0]])
