"""The stream is as documented, whatever the layout, and generators keep their place in it."""

import copy
import json
import pickle

import numpy as np
import pytest
from scipy.special import ndtri

import hpctensor as ht
from hpctensor.random import default_rng
from hpctensor_kernels.cpu import philox, threads
from tests.support.layouts import specs_for
from tests.support.memory import assert_scales
from tests.support.oracle import assert_matches

mpi = pytest.mark.mpi


def reference(counter, key):
    """Philox4x32-10, from its paper, on Python's integers."""
    low = 2**32 - 1
    a, b, c, d = (counter >> 32 * i & low for i in range(4))
    k, m = key & low, key >> 32
    for _ in range(10):
        p, q = 0xD2511F53 * a, 0xCD9E8D57 * c
        a, b, c, d = q >> 32 ^ b ^ k, q & low, p >> 32 ^ d ^ m, p & low
        k, m = k + 0x9E3779B9 & low, m + 0xBB67AE85 & low
    return [a, b, c, d]


def test_the_reference_gives_the_known_answers_of_random123():
    assert reference(0, 0) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    assert reference(2**128 - 1, 2**64 - 1) == [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]


def test_the_kernel_far_along_a_stream_and_on_threads(monkeypatch):
    monkeypatch.setattr(threads, "count", 3)
    monkeypatch.setattr(philox, "_THREAD_VALUES", 8)
    key, stream, starts = 2**64 - 5, 2**63 + 2**40 + 9, [2**33 - 31, 2**62 + 1]
    outputs = (
        reference(i // 2 + (stream << 64), key)[i % 2 * 2 :]
        for start in starts
        for i in range(start, start + 100)
    )
    words = [x[0] | x[1] << 32 for x in outputs]
    assert philox.runs("word", key, stream, starts, 100).tolist() == words


@mpi
def test_every_layout_gives_the_documented_values(mesh):
    key = int(np.random.SeedSequence(7).generate_state(1, np.uint64)[0])

    def halves(draw):
        return np.array([reference(b + (draw << 64), key) for b in range(45)], "<u4").ravel()

    expected = [
        (halves(0).view("<u8") >> 11) / 2**53,
        (halves(1)[:90] >> 8).astype("f4") / 2**24,
        ndtri((halves(2).view("<u8") >> 11 | 1) / 2**53),
        (halves(3).view("<u8") % 10).astype(int) - 3,
    ]
    for spec in specs_for(mesh, np.empty((5, 6, 3))):
        rng = default_rng(7)
        with ht.profile() as p:
            made = [
                rng.random((5, 6, 3), placements=spec),
                rng.random(dtype="f4", placements=spec),
                rng.standard_normal((5, 6, 3), placements=spec),
                rng.integers(-3, 7, (5, 6, 3), placements=spec),
            ]
        assert not p.collectives and all(x.spec.splits == spec.splits for x in made)
        assert_matches(made, [x.reshape(5, 6, 3) for x in expected], exact=True)


@mpi
def test_stored_seeds_keep_their_values(line):
    rng = default_rng(2024)
    made = [
        rng.random(), rng.random(dtype="f4"), rng.normal(), rng.exponential(), rng.laplace(),
        rng.gamma(0.5), rng.beta(2, 0.5), rng.integers(10**9), rng.poisson(4), rng.poisson(1e6),
        rng.binomial(20, 0.7), rng.binomial(10**6, 0.3), rng.spawn(2)[1].random(),
        rng.choice(10**9, replace=False), *rng.permutation(4),
    ]  # fmt: skip
    assert [float(x) for x in made] == pytest.approx(PINNED, rel=1e-12)


PINNED = [
    0.19103428240917797, 0.6107903718948364, 1.1480569335460764, 0.08567729127889519,
    -2.337326318465235, 0.960711898035185, 0.864274136750014, 450041867, 5, 1001855, 13, 300297,
    0.11370302479496719, 426525390, 0, 3, 1, 2,
]  # fmt: skip


@mpi
def test_state_copies_and_children(line):
    rng = default_rng([1, 2])
    rng.random(3)
    other, twins = default_rng(0), [copy.deepcopy(rng), pickle.loads(pickle.dumps(rng))]
    other.state = json.loads(json.dumps(rng.state))
    assert rng.state["draw"] == 1 and default_rng(rng) is rng
    assert len({float(g.random()) for g in (rng, other, *twins)}) == 1
    assert len({float(g.random()) for g in (*rng.spawn(2), *rng.spawn(1), rng)}) == 4
    for bad in ({}, {**rng.state, "key": -1}, {**rng.state, "draw": 2**48}):
        with pytest.raises(ValueError):
            rng.state = bad


@mpi
def test_without_a_seed_ranks_agree_on_a_fresh_key(line):
    ht.random.seed()
    values = float(default_rng().random()), float(default_rng().random()), float(ht.random.rand())
    assert set(line.comm.allgather(values)) == {values} and len(set(values)) == 3


@mpi(min_size=2)
def test_a_key_from_fewer_ranks_is_refused(line):
    part = ht.ProcessMesh([0])
    with part:
        rng = default_rng()
    rng.random(3, mesh=part)
    with pytest.raises(ValueError, match="no seed"):
        rng.random(3)


@mpi(min_size=2)
def test_a_generator_that_some_ranks_advanced_is_refused(line):
    from mpi4py import MPI

    for part in (line.alone(), ht.ProcessMesh([0], comm=MPI.COMM_SELF)):
        for use in ("random", "spawn"):
            rng = default_rng(0)
            with part:
                getattr(rng, use)(2)
            with pytest.raises(ValueError, match="hold this generator's state"):
                rng.random(3)


@mpi
def test_jit_gives_what_eager_code_gives(mesh):
    def step(rng, x, scale):
        noise = rng.normal(x, scale) + ht.random.rand(5, 6) + default_rng(3).random()
        rng.random(2)  # Unused, but it counts.
        return noise + rng.spawn(1)[0].integers(9, size=6) + rng.choice(2, 6, p=[0.3, 0.7])

    def run(function):
        rng, x = default_rng(1), ht.ones((5, 6))
        ht.random.seed(2)
        return [function(rng, x, scale).numpy() for scale in (1.0, 1.0, 3.0)], rng.state

    fused, eager = ht.jit(step), run(step)
    np.testing.assert_equal(run(fused), eager)
    np.testing.assert_equal(run(fused), eager)
    assert (eager[0][0] != eager[0][1]).all()


@mpi(min_size=4)
@pytest.mark.parametrize("name", ["random", "poisson"])
def test_memory_shrinks_with_more_ranks(name):
    assert assert_scales(list, lambda: getattr(default_rng(0), name)(size=(256, 256))) == 0
