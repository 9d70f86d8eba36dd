"""Random programs give NumPy's values in every live view, eagerly and under jit."""

import os

import numpy as np
import pytest

import hpctensor as ht
from tests.support.layouts import place, random_spec
from tests.support.oracle import assert_matches
from tests.support.programs import FAMILIES, WRITES, draw_program

pytestmark = pytest.mark.mpi

#: To search further, set these to another first seed and a multiple of the number of programs.
FIRST = int(os.environ.get("HPCTENSOR_TEST_SEED", 0))
SCALE = int(os.environ.get("HPCTENSOR_TEST_SCALE", 1))


def advance(xp, values, steps):
    values = list(values)
    for step in steps:
        result = step.run(xp, values)
        values += [] if result is None else [result]
    return values


def check_program(mesh, seed, length, drawn, wrapper=lambda f: f, pause_at_writes=True):
    inputs, steps = draw_program(seed, length)
    rng = np.random.default_rng(seed)
    specs = [random_spec(rng, mesh, a.shape, a.dtype, partial=True) for a in inputs]
    ours, theirs = list(map(place, inputs, specs)), inputs
    drawn.update(step.family for step in steps)
    drawn.update(type(p).__name__ for spec in specs for p in spec.placements)
    for split in (split for spec in specs for split in spec.splits if split.extent):
        lengths = {stop - start for start, stop in split.ranges}
        drawn.update(["empty"] * (0 in lengths) + ["uneven"] * (len(lengths) > 1))

    note = "\n".join([f"seed {seed}", *map(repr, specs), *(step.text for step in steps)])
    ends = [i + 1 for i, step in enumerate(steps) if step.family in WRITES and pause_at_writes]
    start = 0
    for end in sorted({*ends, length}):
        part, start = steps[start:end], end
        theirs = advance(np, theirs, part)
        try:
            ours = wrapper(lambda values, part=part: advance(ht, values, part))(ours)
        except Exception as error:
            error.add_note(note)
            raise
        # In a random order, since reading one view may bring a tied copy up to date.
        for i in rng.permutation(len(theirs)):
            assert_matches(ours[i], theirs[i], note=f"v[{i}] after step {end} of\n{note}")


def assert_all_drawn(mesh, drawn):
    wanted = {*FAMILIES, "Shard", "Replicate", "Partial", *["empty", "uneven"] * (mesh.size > 1)}
    assert wanted <= drawn, f"never drawn: {wanted - drawn}"


def test_eager_programs(mesh):
    drawn, first = set(), FIRST + 1000 * (mesh.size - 1)  # Each number of ranks has its own.
    for seed in range(first, first + (200 if mesh.size < 3 else 100) * SCALE):
        check_program(mesh, seed, 8 + seed % 7, drawn)
    assert_all_drawn(mesh, drawn)


def test_jit_programs(mesh):
    drawn = set()
    for seed in range(FIRST + 10**6, FIRST + 10**6 + 30 * SCALE):
        check_program(mesh, seed, 8 + seed % 3, drawn, ht.jit)
    assert_all_drawn(mesh, drawn)


def test_jit_programs_with_several_writes_in_one_call(mesh):
    for seed in range(FIRST + 2 * 10**6, FIRST + 2 * 10**6 + 10 * SCALE):
        check_program(mesh, seed, 12, set(), ht.jit, pause_at_writes=False)
