"""A job for 4 ranks under HPCTENSOR_DEBUG=1: legal calls pass, and each divergence is named."""

import re
import threading

import numpy as np
from mpi4py import MPI

import hpctensor as ht
from hpctensor import Partial, Replicate, Shard

grid = ht.init_mesh((2, 2), ["x", "y"])
rank, odd = grid.rank, grid.rank == 3
x = ht.arange(16.0).reshape(4, 4).copy()
total, whole = x.sum(), x.reshard([Replicate(), Replicate()])
scaled = ht.jit(lambda a, k: a * k + 1)

if odd:
    repr(x), str(total), f"{total:.1f}", float(total * 2 + 1), x.local, x[1:, ::-1].T
    (whole @ whole + np.ones(4)).sum().numpy(), scaled(whole, 2.0), ht.asarray([1, 2])
    ht.visualize(x, show=False), ht.explain(scaled, x, 2.0, show=False)
row = ht.full(4, float(grid.coordinate[0]), mesh=grid["y"])
for _ in range(1 + grid.coordinate[0]):
    row.sum()
row.reshard([Replicate()], mesh=grid["y"])
pair = ht.ProcessMesh([3, 1])
moved = x.reshard([Shard(0)], mesh=pair)
if pair.rank is not None:
    assert float(moved.sum()) == 120
scaled(x, 2.0)
(ht.jit(scaled.__wrapped__) if odd else scaled)(x, 2.0)  # Only one rank plans anew.
ht.empty(9, placements=[Shard(0), Replicate()]).copy()
apart = whole.copy()
apart.local[...] = rank
apart[...] = x  # As a sharded optimizer does.


def work(comm, turns):
    ht.init_mesh(comm=comm)
    sums.append([float(ht.ones(8).sum()) for _ in range(turns)])


sums, comms = [], [MPI.COMM_WORLD.Dup(), MPI.COMM_WORLD.Split(rank % 2)]
threads = [threading.Thread(target=work, args=pair) for pair in zip(comms, (2, 3), strict=True)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
assert sorted(sums) == [[8] * 2, [8] * 3]

w = ht.ones((4, 4)).requires_grad_()
losses = (w * w).sum(), ht.sin(w).sum()
pending = ht.from_local(np.ones(2), grid, [Partial(), Partial()])
DIVERGENCES = [
    (lambda: x.sum() if odd else x.max(), r"different calls:\n  ranks 0-2: max.*\n  rank 3: sum"),
    (lambda: ht.zeros(4 + odd), r"\(5,\)"),
    (lambda: x.sum(axis=int(odd)), "sum: ranks differ"),
    (lambda: x * (2.0 + odd), r"operand 2:\n  ranks 0-2: 2.0, at divergence_job.py:\d+: .*\n  rank 3: 3.0"),
    (lambda: ht.full(4, float(odd)), "ranks differ"),
    (lambda: ht.arange(int(odd), 4 + odd), "ranks differ"),
    (lambda: x[:, int(odd)] + 1, "the view"),
    (lambda: x + np.full(4, odd), "replicated values of operand 2"),
    (lambda: ht.shard_tensor(np.full(4, odd)), "replicated values"),
    (lambda: ht.from_local(np.full(2, odd), grid, [Shard(0), Replicate()]), "rank 2: .*\n  rank 3: "),
    (lambda: ht.random.default_rng(int(odd)).random(4), "ranks differ"),
    (lambda: scaled(x, 2.0 + odd), "jit <lambda>: ranks differ"),
    (lambda: scaled(x, np.full(4, 1.0 + odd)), "replicated values"),
    (lambda: x.numpy(root=int(odd)), "numpy: ranks differ in the argument root"),
    (lambda: pending.numpy() if odd else x.numpy(), "sum of Partial"),
    (lambda: losses[odd].backward(), "ranks .*differ"),
    (lambda: ht.ProcessMesh([0, 1 + odd]), "building a mesh: ranks differ"),
    (lambda: ht.profile().report() if odd else x.sum(), "collecting a profile"),
]  # fmt: skip
for call, pattern in DIVERGENCES:
    try:
        call()
    except ht.DivergenceError as error:
        assert re.search(pattern, str(error)) and "divergence_job.py:" in str(error), error
    else:
        raise AssertionError(f"not noticed: {pattern}")
ht.print0("all noticed", float(x.sum()))
