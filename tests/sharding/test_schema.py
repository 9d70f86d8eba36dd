"""OpSchema as a key, the cache's bound, and the planner's choices. None of it needs MPI."""

import numpy as np
import pytest

import hpctensor as ht
from hpctensor.layout.grid import Grid
from hpctensor.sharding.cache import PlanCache
from hpctensor.sharding.planner import choose
from hpctensor.sharding.rule import Rule

GRID = Grid([4])
S0, S1, R, P = ht.Shard(0), ht.Shard(1), ht.Replicate(), ht.Partial()
A, B = (ht.DTensorSpec(GRID, [p], (8, 8)) for p in (S0, S1))
INFO = ht.RuntimeSchemaInfo(static_argnum=2, static_kwargkey=["axis"])


def schema(*args, **kwargs):
    return ht.OpSchema("op", args, kwargs, INFO)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (schema([A]), schema([A, A])),
        (schema([A, B]), schema([B, A])),
        (schema([A, None]), schema([None, A])),
        (schema([A], [A, A]), schema([A, A], [A])),
        (schema(A, out=A), schema(A, out=B)),
        (schema(A, 1), schema(A, 1.0)),
        (schema(A, 1, 0), schema(A, 1, 1)),
        (schema(A, 1, 1), schema(A, 1, 1.0)),
        (schema(A, 1, 1), schema(A, 1, True)),
        (schema(A, 1, 0.0), schema(A, 1, -0.0)),
        (schema(A, 1, (1, 2)), schema(A, 1, (1, 2.0))),
        (schema(A, 1, slice(1)), schema(A, 1, slice(2))),
        (schema(A, axis=0), schema(A, axis=1)),
        (schema(A, axis=None), schema(A)),
        (schema(A), ht.OpSchema("other", [A], {}, INFO)),
    ],
)
def test_schemas_that_differ(one, other):
    assert one != other and hash(one) != hash(other)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (schema(A, 0.1), schema(A, 0.2)),
        (schema(A, rate=3), schema(A, rate=4)),
        (schema(A, axis=0, out=B), schema(A, out=B, axis=0)),
        (schema(A, 1, [0, {"k": float("nan")}]), schema(A, 2, [0, {"k": float("nan")}])),
        (ht.OpSchema("op", [A, 1, 2], {"axis": 0}), ht.OpSchema("op", [A, 3, 4], {"axis": 1})),
    ],
)
def test_schemas_that_are_equal(one, other):
    assert one == other and hash(one) == hash(other)


def test_the_cache_is_bounded():
    cache = PlanCache(capacity=3)
    for k in range(5):
        cache.make(schema(A, axis=k), lambda k=k: f"plan {k}")
    assert [cache.find(schema(A, axis=k)) for k in (0, 4)] == [None, "plan 4"]
    assert (cache.hits, cache.misses, len(cache.plans)) == (1, 5, 3)


@pytest.mark.parametrize(
    ("left", "right", "shapes", "result"),
    [
        (S0, R, (64, 64, 64), S0),
        (R, S1, (64, 64, 64), S1),
        (S1, S0, (64, 64, 64), P),
        (S0, S1, (8, 512, 4096), S1),  # The small operand travels.
        (S0, S1, (4096, 512, 8), S0),
    ],
)
def test_matmul_layouts(left, right, shapes, result):
    specs = [ht.DTensorSpec(GRID, [left], shapes[:2]), ht.DTensorSpec(GRID, [right], shapes[1:])]
    assert choose(Rule.parse("mk,kn->mn"), specs, np.dtype(float)).result.placements == (result,)


def test_a_dim_needed_whole_hands_its_axis_to_another():
    spec = ht.DTensorSpec(GRID, [S0], (512, 512))
    assert choose(Rule.parse("ab->ab", whole="a"), [spec], spec.dtype).result.placements == (S1,)
