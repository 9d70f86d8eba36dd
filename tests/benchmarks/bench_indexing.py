"""Look-ups, masks and deposits, against code written by hand."""

import numpy as np

import hpctensor as ht
from tests.benchmarks.harness import COMM, row


def indices(count, extent):
    return ht.asarray(np.random.default_rng(0).integers(extent, size=count))


def checked(ours, by_hand):
    np.testing.assert_allclose(ours().local, by_hand())
    return ours, by_hand


def sharded_take(shape, count):
    """The baseline swaps the indices that the other rank owns, and then the rows."""
    table, index = (
        ht.asarray(np.random.default_rng(1).random(shape, "f4")),
        indices(count, shape[0]),
    )
    block, half, peer = table.local, shape[0] // 2, 1 - COMM.rank

    def by_hand():
        wanted = index.local
        away = np.flatnonzero((wanted >= half) != COMM.rank)
        asked = np.empty(COMM.sendrecv(len(away), peer, source=peer), np.intp)
        COMM.Sendrecv(wanted[away] - peer * half, peer, 0, asked, peer)
        answers = np.empty((len(away), *shape[1:]), "f4")
        COMM.Sendrecv(block.take(asked, 0), peer, 0, answers, peer)
        rows = block.take(wanted - COMM.rank * half, 0, mode="clip")
        rows[away] = answers
        return rows

    return checked(lambda: table[index], by_hand)


@row("indexing: 100k rows of a sharded 200k x 64 table", "Sendrecv + take", None)
def sharded_rows():
    return sharded_take((200_000, 64), 100_000)


@row("indexing: 2M elements of a sharded 2M vector", "Sendrecv + take", None)
def sharded_elements():
    return sharded_take((2_000_000,), 2_000_000)


@row("indexing: 100k rows of a replicated 50k x 64 table", "local take", None)
def replicated_rows():
    whole, index = np.random.default_rng(1).random((50_000, 64), "f4"), indices(100_000, 50_000)
    table = ht.asarray(whole, placements=[ht.Replicate()])
    return checked(lambda: table[index], lambda: whole.take(index.local, 0))


@row("indexing: x[mask] of 2048²", "local mask + allgather", None)
def mask():
    x = ht.asarray(np.random.default_rng(1).random((2048, 2048)))
    chosen = x > 0.5

    def by_hand():
        found = x.local[chosen.local]
        COMM.allgather(len(found))
        return found

    return checked(lambda: x[chosen], by_hand)


@row("indexing: add.at of 4M weights into a replicated grid", "add.at + Allreduce", None)
def deposit():
    index, weights = indices(4_000_000, 65536), ht.ones(4_000_000)

    def ours():
        grid = ht.zeros(65536, placements=[ht.Replicate()])
        ht.add.at(grid, index, weights)
        return grid

    def by_hand():
        mine, grid = np.zeros(65536), np.empty(65536)
        np.add.at(mine, index.local, weights.local)
        COMM.Allreduce(mine, grid)
        return grid

    return checked(ours, by_hand)
