"""Among thousands of simulated ranks, halos keep their messages and no plan loops over the ranks."""

import re
import sys

import pytest

from tests.benchmarks import planned_works as works
from tests.benchmarks.echo import echo_mesh
from tests.benchmarks.planned_works import line, square
from tests.benchmarks.planning import first_plan, metadata
from tests.support.plans import forget_plans

pytestmark = [pytest.mark.mpi, pytest.mark.one_rank]

#: A few steps stand for the long loops.
WORKS = {name: work for name, work in works.EXPLAINED.items() if not name.endswith("heat steps")}
WORKS["jit: 4 heat steps"] = line, works.heat_steps(4)


@pytest.mark.parametrize(("shaped", "neighbours"), [(line, 2), (square, 4)])
@pytest.mark.parametrize("ranks", [64, 4096])
def test_a_halo_is_one_message_for_each_neighbour(shaped, neighbours, ranks):
    found = first_plan(shaped(ranks), works.heat_step)()
    assert (found.exact, found.messages) == (True, neighbours)


def test_pencils_and_tiles_talk_along_their_rows_and_columns_only():
    assert first_plan((64, 64), works.fft)().messages == 2 * 63
    assert first_plan((64, 64), works.matmul)().messages == 2 * 2 * 63


def test_a_transformer_block_is_two_all_reduces():
    stages = first_plan((512, 8), works.forward_pass)().stages
    assert [event.kind for stage in stages for event in stage.transfers] == ["all_reduce"] * 2


def traced(function):
    """Return the lines of Python that a function runs, and its result."""
    lines, before = [0], sys.gettrace()

    def trace(*event):
        lines[0] += 1
        return trace

    sys.settrace(trace)
    try:
        result = function()
    finally:
        sys.settrace(before)
    return lines[0], result


@pytest.mark.parametrize("name", WORKS)
def test_a_plan_never_loops_over_the_ranks(name):
    """A single loop would add a line for each added rank."""
    shaped, work = WORKS[name]
    (few, _), (many, found) = (traced(first_plan(shaped(ranks), work)) for ranks in (512, 4096))
    assert many - few < (4096 - 512) / 2 and found.messages <= 16 * 4096


def lines_against_an_echo(ranks, work):
    """Return the lines of Python in a work's first call, and in its second."""
    forget_plans()
    with echo_mesh((ranks,)) as mesh:
        function = work(mesh)
        return traced(function)[0], traced(function)[0]


@pytest.mark.parametrize("name", works.RUN)
def test_work_on_values_takes_a_few_lines_for_each_rank_at_most(name):
    """Any rank may be owed a message, but a solver or a training step soon knows its peers."""
    _, few, many = (lines_against_an_echo(ranks, works.RUN[name]) for ranks in (8, 512, 4096))
    first, later = ((b - a) / (4096 - 512) for a, b in zip(few, many, strict=True))
    assert first < 80 and later < (0.5 if re.search("solve|iterations|Adam", name) else 80)


@pytest.mark.parametrize("name", ["einsum with one rank's slice", "matmul, fewer rows than ranks"])
def test_a_plan_has_no_table_of_all_pairs_of_ranks(name):
    shaped, work = WORKS[name]
    assert metadata(shaped(4096), work) < 4096**2
