"""Among thousands of simulated ranks, halos keep their messages and no plan grows as P²."""

import sys

import pytest

import hpctensor as ht
from tests.benchmarks import planning
from tests.benchmarks.planning import SQUARE, first_plan, line, metadata, square

pytestmark = [pytest.mark.mpi, pytest.mark.one_rank]


def of_a_matrix(function):
    return lambda mesh: (function, ht.DTensorSpec(mesh, None, SQUARE))


OTHERS = {
    "eager differences": lambda x: x[2:] - x[:-2] + x[::-1][1:-1],
    "product with the transpose": lambda x: x @ x.T,
    "transpose times itself": lambda x: x.T @ x,
    "reshape": lambda x: x.T.reshape(-1, 32),
    "diagonal": lambda x: x.diagonal() + x[5],
    "reductions": lambda x: x.argmax(0) + x.var(1) + x.cumsum(0)[-1],
    "pad and roll": lambda x: ht.roll(ht.pad(x, 1, "wrap"), 3, 0),
    "sort": lambda x: ht.sort(x, 0),
}
WORKS = planning.WORKS | {
    f"{name}, {shaped.__name__}": (shaped, of_a_matrix(function))
    for name, function in OTHERS.items()
    for shaped in (line, square)
}


@pytest.mark.parametrize(("shaped", "neighbours"), [(line, 2), (square, 4)])
@pytest.mark.parametrize("ranks", [64, 4096])
def test_a_halo_is_one_message_for_each_neighbour(shaped, neighbours, ranks):
    found = first_plan(shaped(ranks), planning.heat_step)()
    assert (found.exact, found.messages) == (True, neighbours)


def test_pencils_and_tiles_talk_along_their_rows_and_columns_only():
    assert first_plan((64, 64), planning.fft)().messages == 2 * 63
    assert first_plan((64, 64), planning.matmul)().messages == 2 * 2 * 63


def test_a_transformer_block_is_two_all_reduces():
    stages = first_plan((512, 8), planning.forward_pass)().stages
    assert [event.kind for stage in stages for event in stage.transfers] == ["all_reduce"] * 2


def costs(shape, work):
    plan, calls = first_plan(shape, work), []
    sys.setprofile(lambda *event: calls.append(None))
    try:
        messages = plan().messages
    finally:
        sys.setprofile(None)
    return {"calls": len(calls), "messages": messages, "metadata": metadata(shape, work)}


@pytest.mark.parametrize("name", WORKS)
def test_a_plan_grows_no_faster_than_the_ranks(name):
    """Four times the ranks would make anything quadratic nearly 16 times as large."""
    shaped, work = WORKS[name]
    few, many = (costs(shaped(ranks), work) for ranks in (256, 1024))
    assert all(many[key] <= 6 * few[key] for key in few), (few, many)
