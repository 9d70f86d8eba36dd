"""Routes that are kept for indices that come again, and masks and deposits that need no route."""

import gc
import weakref

import numpy as np
import pytest

import hpctensor as ht
from hpctensor.ops.index import gather, routing, row_masks
from tests.support.layouts import place, random_spec
from tests.support.oracle import assert_matches

pytestmark = pytest.mark.mpi


def exchanges(work):
    with ht.profile() as p:
        work()
    return dict(p.collectives)


@pytest.mark.mpi(min_size=2)
def test_indices_that_come_again_send_only_rows(line):
    x, index = ht.arange(50.0), ht.arange(50) * 7 % 50
    for work in (lambda: x[index], lambda: np.add.at(x, index, x)):
        first, _, third = (exchanges(work) for _ in range(3))
        assert first == {"status": 1, "metadata": 1, "all_to_all": 2}
        assert third == {"status": 1, "all_to_all": 1}


def test_a_kept_route_follows_every_change_of_its_indices(mesh, monkeypatch):
    monkeypatch.setattr(gather, "ROUND_BYTES", 100)
    rng = np.random.default_rng(mesh.size)
    a, rows, columns = rng.random((41, 37)), rng.integers(-41, 41, 90), rng.integers(37, size=90)
    x, i, j = ht.asarray(a), ht.asarray(rows), ht.asarray(columns)
    start, stop = i.spec.box[0]
    for turn in range(40):
        at, new = rng.integers(90), rng.integers(41)
        if turn % 10 == 4:  # Only the rank that holds it can know.
            rows[at] = new
            if start <= at < stop:
                i.local[at - start] = new
        elif turn % 10 == 8:
            rows[at] = i[at] = new
        assert_matches(x[i, j], a[rows, columns], exact=True)
        values = rng.random(90)
        np.subtract.at(a, (rows, columns), values)
        np.subtract.at(x, (i, j), ht.asarray(values))
        a[rows[::-1]], x[i[::-1]] = values[:, None], ht.asarray(values)[:, None]
        assert_matches(x, a, exact=True)
    if stop == 90:
        i.local[-1] = 41
    with pytest.raises(IndexError, match="41"):
        x[i, j]


def test_a_scatter_may_write_to_its_own_indices(line):
    a = np.arange(30) * 7 % 30
    x = ht.asarray(a)
    for _ in range(6):
        a[a.copy()] = a[::-1].copy()
        x[x] = x[::-1]
        assert_matches(x, a)


@pytest.mark.mpi(min_size=2)
def test_ranks_may_differ_in_what_they_keep(line, monkeypatch):
    monkeypatch.setattr(routing, "_MOST_KEPT", 1 if line.rank else 16)
    x, indices = ht.arange(30.0), [ht.arange(30) * k % 30 for k in (7, 11)]
    for k in (0, 0, 0, 1, 1, 1, 0, 0, 1, 0, 0, 0):
        assert_matches(x[indices[k]], np.arange(30.0) * (7, 11)[k] % 30)


@pytest.mark.mpi(min_size=2)
def test_a_route_goes_with_its_indices(line, monkeypatch):
    made, real = [], routing.IndexTransfer

    def noted(*args):
        made.append(weakref.ref(transfer := real(*args)))
        return transfer

    monkeypatch.setattr(routing, "IndexTransfer", noted)
    x, index = ht.arange(33.0), ht.arange(33) * 7 % 33
    x[index], x[index]
    assert made[-1]() is not None
    del index
    gc.collect()
    assert made[-1]() is None


@pytest.mark.parametrize("shape", [(23,), (5, 7)])
def test_many_updates_of_a_small_table_travel_as_sums(mesh, monkeypatch, shape):
    monkeypatch.setattr(gather, "MANY_UPDATES", 50)
    rng = np.random.default_rng(0)
    for _ in range(4):
        a, values = rng.random(shape), rng.random(4001)
        points = tuple(rng.integers(-n, n, 4001) for n in shape)
        x = place(a, random_spec(rng, mesh, shape, a.dtype))
        ours = tuple(map(ht.asarray, points)), ht.asarray(values)
        with ht.profile() as p:
            np.add.at(x, *ours)
        np.add.at(a, points, values)
        assert_matches(x, a)
        assert p.bytes_received < 2000


@pytest.mark.parametrize("depth", [1, 2, 3])
@pytest.mark.parametrize("sample", [2, 1024])
def test_a_mask_of_leading_dims_sends_only_counts(line, depth, sample, monkeypatch):
    monkeypatch.setattr(row_masks, "_SAMPLE", sample)
    rng = np.random.default_rng(depth)
    a = rng.random((7, 3, 4))
    for chosen in (rng.random(a.shape[:depth]) < p for p in (0.5, 0, 1, 0.1)):
        x, mask = ht.asarray(a), ht.asarray(chosen)
        with ht.profile() as p:
            x[mask] = x[mask] * 2
        a[chosen] = a[chosen] * 2
        assert_matches(x, a, exact=True)
        assert p.bytes_received <= 16 * line.size
        values = rng.random(a[chosen].shape)
        a[::-1][chosen], x[::-1][mask] = values, ht.asarray(values)
        assert_matches((x, x[1:][mask[:-1]]), (a, a[1:][chosen[:-1]]), exact=True)
        with pytest.raises(ValueError, match="broadcast"):
            x[mask] = ht.ones((len(values) + 2, *values.shape[1:]))


@pytest.mark.parametrize("share", [0.02, 0.6])
def test_a_mask_that_is_cut_along_later_dims(mesh, share):
    rng = np.random.default_rng(0)
    a = rng.random((19, 5, 3))
    for depth in (2, 3):
        chosen = rng.random(a.shape[:depth]) < share
        placements = [ht.Shard(1), ht.Shard(0)][: mesh.ndim]
        x, mask = (ht.asarray(y, placements=placements) for y in (a, chosen))
        y = x.requires_grad_() * 1
        with ht.profile() as p:
            y[mask] = y[mask] ** 2
        assert_matches(y, np.where(chosen.reshape(19, 5, -1), a**2, a), exact=True)
        assert y.spec is x.spec and (share < 0.5 or "metadata" not in p.collectives)
        y.sum().backward()
        assert_matches(x.grad, np.where(chosen.reshape(19, 5, -1), 2 * a, 1))


def test_a_mask_may_be_its_own_target_or_value(line):
    a = np.arange(9) % 3 > 0
    x = ht.asarray(a)
    a[a.copy()] = a[:6].copy()
    x[x] = x[:6]
    assert_matches(x, a)


def test_gradients_pass_through_masks(line):
    a = np.arange(14.0).reshape(7, 2)
    chosen = a[:, 0] % 3 > 0
    x, mask = ht.asarray(a).requires_grad_(), ht.asarray(chosen)
    y = x * 1
    y[mask] = y[mask] ** 2
    (y * ht.asarray(a).reshard([ht.Shard(1)])).sum().backward()
    assert_matches(x.grad, a * np.where(chosen[:, None], 2 * a, 1))
