"""A reduction along rows whose result is used on the same row fuses with the work around it."""

import numpy as np
import pytest

import hpctensor as ht
from hpctensor_kernels.cpu import rows
from tests.support.layouts import place, specs_for
from tests.support.oracle import assert_matches

pytestmark = [pytest.mark.mpi, pytest.mark.usefixtures("checked_kernels")]


def softmax(xp, x, w):
    e = xp.exp(x - x.max(axis=-1, keepdims=True))
    e /= e.sum(axis=-1, keepdims=True)
    return e


def everything_kept(xp, x, w):
    low = x.min(axis=-1)
    above = x - low[..., None] > 0.5
    count, level = (x * above).sum(axis=-1), xp.ones_like(x[..., 0]) * 3
    return low, above, above * 2, xp.where(above, count[..., None], x), level


def same_along_the_row(xp, x, w):
    top = x.max(axis=-1, keepdims=True)
    return xp.broadcast_to(top, x.shape) * 2, x - top


FUNCTIONS = {
    "softmax": softmax,
    "std": lambda xp, x, w: x.std(axis=-1),
    "standardise": lambda xp, x, w: (x - x.mean(-1)[..., None]) / x.std(-1, keepdims=True) * w + 1,
    "two dims": lambda xp, x, w: x / abs(x).sum(axis=(1, 2), keepdims=True),
    "same along the row": same_along_the_row,
    "everything kept": everything_kept,
}


@pytest.mark.parametrize("dtype", "fd")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_rows_take_one_kernel(line, name, dtype, monkeypatch):
    monkeypatch.setattr(rows, "STREAM_BYTES", 0 if dtype == "f" else 1 << 30)
    rng, function = np.random.default_rng(0), FUNCTIONS[name]
    x, w = rng.standard_normal((3, 5, 75)).astype(dtype), rng.random(75).astype(dtype)
    x[1, 2, 40] = np.nan
    with ht.profile() as profile:
        result = ht.jit(function)(ht, ht.shard_tensor(x, placements=[ht.Shard(0)]), w)
    assert_matches(result, function(np, x, w))
    kernels = profile.operators[f"jit {function.__name__}"].calls
    assert kernels == 1 or function is everything_kept


def test_a_loop_of_folds_repeats_no_work(line):
    def balance(xp, x):
        for _ in range(12):
            x = softmax(xp, x * 3, None)
        return x

    x = np.random.default_rng(0).standard_normal((5, 37))
    stages = ht.explain(ht.jit(balance), ht, ht.asarray(x), show=False).stages
    assert max(stage.operators.count("exp") for stage in stages) == 1
    assert_matches(ht.jit(balance)(ht, ht.asarray(x)), balance(np, x))


def test_every_layout_gives_numpys_softmax(mesh):
    x = np.random.default_rng(0).standard_normal((5, 37))
    for spec in specs_for(mesh, x):
        assert_matches(ht.jit(softmax)(ht, place(x, spec), None), softmax(np, x, None))
