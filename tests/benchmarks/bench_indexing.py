"""Look-ups, masks and deposits, against code written by hand."""

import numpy as np

import hpctensor as ht
from tests.benchmarks.harness import COMM, ours, peer, row


def indices(count, extent):
    return np.random.default_rng(0).integers(extent, size=count)


def table_of(shape, dtype="f4"):
    return np.random.default_rng(1).random(shape, dtype)


def mine(array):
    return np.split(array, COMM.size)[COMM.rank].copy()


def look_up(shape, count, placement):
    table = ht.asarray(table_of(shape), placements=[placement])
    index = ht.asarray(indices(count, shape[0]))
    return lambda: table[index], table[index].local


def sharded_take(shape, count):
    """Swap the indices that the other rank owns, and then the rows."""
    block, wanted = mine(table_of(shape)), mine(indices(count, shape[0]))
    half, other = shape[0] // 2, 1 - COMM.rank

    def step():
        away = np.flatnonzero((wanted >= half) != COMM.rank)
        asked = np.empty(COMM.sendrecv(len(away), other, source=other), np.intp)
        COMM.Sendrecv(wanted[away] - other * half, other, 0, asked, other)
        answers = np.empty((len(away), *shape[1:]), "f4")
        COMM.Sendrecv(block.take(asked, 0), other, 0, answers, other)
        rows = block.take(wanted - COMM.rank * half, 0, mode="clip")
        rows[away] = answers
        return rows

    return step, step()


def local_take(shape, count):
    whole, wanted = table_of(shape), mine(indices(count, shape[0]))
    return lambda: whole.take(wanted, 0), whole.take(wanted, 0)


for work, *sizes in [
    ("100k rows of a sharded 200k x 64 table", (200_000, 64), 100_000),
    ("2M elements of a sharded 2M vector", (2_000_000,), 2_000_000),
]:
    row(
        f"indexing: {work}",
        ours(look_up, *sizes, ht.Shard(0)),
        peer("Sendrecv + take", sharded_take, *sizes),
    )
row(
    "indexing: 100k rows of a replicated 50k x 64 table",
    ours(look_up, (50_000, 64), 100_000, ht.Replicate()),
    peer("local take", local_take, (50_000, 64), 100_000),
)


def mask():
    x = ht.asarray(table_of((2048, 2048), "f8"))
    chosen = x > 0.5
    return lambda: x[chosen], x[chosen].local


def mask_by_hand():
    block = mine(table_of((2048, 2048), "f8"))
    chosen = block > 0.5

    def step():
        found = block[chosen]
        COMM.allgather(len(found))
        return found

    return step, step()


row("indexing: x[mask] of 2048²", ours(mask), peer("local mask + allgather", mask_by_hand))


def deposit():
    index, weights = ht.asarray(indices(4_000_000, 65536)), ht.ones(4_000_000)

    def step():
        grid = ht.zeros(65536, placements=[ht.Replicate()])
        ht.add.at(grid, index, weights)
        return grid

    return step, step().local


def deposit_by_hand():
    index, weights = mine(indices(4_000_000, 65536)), np.ones(2_000_000)

    def step():
        addend, grid = np.zeros(65536), np.empty(65536)
        np.add.at(addend, index, weights)
        COMM.Allreduce(addend, grid)
        return grid

    return step, step()


row(
    "indexing: add.at of 4M weights into a replicated grid",
    ours(deposit),
    peer("add.at + Allreduce", deposit_by_hand),
)
