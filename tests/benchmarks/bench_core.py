"""Dispatch, resharding and elementwise chains, against code written by hand and DTensor."""

import numba
import numpy as np
from mpi4py import MPI

import hpctensor as ht
from tests.benchmarks.harness import COMM, close, ours, peer, row
from tests.benchmarks.peers import torch_mesh

N, LENGTH = 4096, 1 << 24


def mine(array):
    return np.split(array, COMM.size)[COMM.rank].copy()


def add_tensors():
    x, y = ht.asarray(np.arange(64.0).reshape(8, 8)), ht.ones((8, 8))
    return lambda: x + y, (x + y).local


def add_blocks():
    a, b = mine(np.arange(64.0).reshape(8, 8)), np.ones((4, 8))
    return lambda: a + b, a + b


def add_dtensors():
    import torch
    from torch.distributed.tensor import Shard, distribute_tensor

    mesh, values = torch_mesh(), (np.arange(64.0).reshape(8, 8), np.ones((8, 8)))
    x, y = (distribute_tensor(torch.tensor(a), mesh, [Shard(0)]) for a in values)
    return lambda: x + y, (x + y).to_local()


row(
    "eager add, 8x8",
    ours(add_tensors),
    peer("NumPy on the block", add_blocks, target=3),
    peer("PyTorch DTensor", add_dtensors, target=0.2),
)


def sum_tensor():
    x = ht.arange(64.0)
    return lambda: float(x.sum()), float(x.sum())


def sum_by_hand():
    a, buffer = mine(np.arange(64.0)), np.empty(1)
    allreduce, in_place = COMM.Allreduce, MPI.IN_PLACE

    def step():
        buffer[0] = a.sum()
        allreduce(in_place, buffer)
        return float(buffer[0])

    return step, step()


row(
    "float(x.sum()), 64 elements",
    ours(sum_tensor),
    peer("NumPy sum + Allreduce", sum_by_hand, target=1.3),
)


def random_block(rows):
    return np.random.default_rng(COMM.rank).random((rows, N), np.float32)


def reshard(rows, have, want):
    x, placements = ht.from_local(random_block(rows), ht.init_mesh(), [have]), [want]

    def step():
        return x.reshard(placements)

    with ht.profile() as p:
        step(), step()
    assert sum(p.collectives.values()) == 2, "each call has to communicate"
    return step, step().local


def redistribute(rows):
    import torch
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    have, want = (Partial(), Replicate()) if rows == N else (Shard(0), Shard(1))
    x = DTensor.from_local(torch.from_numpy(random_block(rows)), torch_mesh(), [have])

    def step():
        return x.redistribute(placements=[want]).to_local()

    return step, step()


def pack_and_alltoall():
    half = N // 2
    pieces = random_block(half).reshape(half, 2, half).swapaxes(0, 1)
    packed, out = np.empty(pieces.shape, np.float32), np.empty((N, half), np.float32)

    def step():
        np.copyto(packed, pieces)
        COMM.Alltoall(packed, out)
        return out

    return step, step()


def allreduce():
    addend, out = random_block(N), np.empty((N, N), np.float32)
    COMM.Allreduce(addend, out)
    return lambda: COMM.Allreduce(addend, out), out


row(
    "Shard(0) to Shard(1), 4096² float32",
    ours(reshard, N // 2, ht.Shard(0), ht.Shard(1)),
    peer("pack + Alltoall, reused buffers", pack_and_alltoall, target=0.9),
    peer("PyTorch DTensor", redistribute, N // 2),
)
row(
    "Partial to Replicate, 4096² float32",
    ours(reshard, N, ht.Partial(), ht.Replicate()),
    peer("Allreduce, reused buffer", allreduce, target=0.6),
    peer("PyTorch DTensor", redistribute, N),
)


def chain(x, y):
    return ((x + y) * (x - y) + 2.0 * x) / (y * y + 1.5)


def chain_operands():
    return np.linspace(0, 1, LENGTH), np.linspace(3, -2, LENGTH)


def chain_of_tensors(function):
    x, y = map(ht.asarray, chain_operands())
    return lambda: function(x, y), function(x, y).local


def chain_of_blocks():
    a, b = map(mine, chain_operands())
    return lambda: chain(a, b), chain(a, b)


@numba.njit(nogil=True, error_model="numpy")
def chain_loop(xs, ys, out):
    for i in range(len(out)):
        x, y = xs[i], ys[i]
        out[i] = ((x + y) * (x - y) + 2.0 * x) / (y * y + 1.5)


def compiled_chain():
    a, b = map(mine, chain_operands())
    out = np.empty_like(a)
    chain_loop(a, b, out)
    return lambda: chain_loop(a, b, out), out


row(
    "eager chain of 8 operators, 16M float64",
    ours(chain_of_tensors, chain),
    peer("NumPy on the block", chain_of_blocks, target=1.0),
)
row(
    "jit chain of 8 operators, 16M float64",
    ours(chain_of_tensors, ht.jit(chain)),
    peer("Numba, into a reused array", compiled_chain, target=1.1),
)


def transcendental():
    x = ht.asarray(np.linspace(-8, 8, LENGTH, dtype=np.float32))
    fused = ht.jit(lambda x: ht.tanh(x) * ht.exp(-x))
    return lambda: fused(x), fused(x).local


def transcendental_by_hand():
    a = mine(np.linspace(-8, 8, LENGTH, dtype=np.float32))
    out, scratch = np.empty_like(a), np.empty_like(a)

    def step():
        np.exp(np.negative(a, out=scratch), out=scratch)
        return np.multiply(np.tanh(a, out=out), scratch, out=out)

    return step, step()


row(
    "jit tanh(x) * exp(-x), 16M float32",
    ours(transcendental),
    peer("NumPy on the block, into reused arrays", transcendental_by_hand, target=1.0),
    check=close(rtol=1e-6),
)
