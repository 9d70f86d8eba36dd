"""A step of a column- then row-parallel MLP with Adam, against PyTorch's DTensor and by hand."""

from functools import partial

import numba
import numpy as np
from mpi4py import MPI

import hpctensor as ht
from tests.benchmarks.harness import COMM, ours, peer, row
from tests.benchmarks.peers import torch_mesh

LR, BETA1, BETA2, EPS = 1e-4, 0.9, 0.999, 1e-8
NAMES = ["0.weight", "0.bias", "2.weight", "2.bias"]

compiled = numba.njit(nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})


def problem(batch, width, hidden):
    """Return inputs, targets and the initial parameters."""
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((2, batch, width), np.float32)
    shapes = [(hidden, width), (hidden,), (width, hidden), (width,)]
    return x, y, [rng.standard_normal(s, np.float32) / s[-1] ** 0.5 for s in shapes]


def with_tensors(x, y, values, jit=False):
    """Return the step, and the function that gives this rank's blocks of the parameters."""
    nn, (hidden, width) = ht.nn, values[0].shape
    model = nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, width))
    model.load_state_dict(dict(zip(NAMES, values, strict=True)))
    for p, dim in zip(model.parameters(), (0, 0, 1), strict=False):
        p.place_([ht.Shard(dim)])
    optimizer = ht.optim.Adam(model.parameters(), LR)
    x, y = (ht.shard_tensor(a, placements=[ht.Replicate()]) for a in (x, y))

    def step():
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        return loss.item()

    return ht.jit(step) if jit else step, lambda: [p.local for p in model.parameters()]


def pytorch(x, y, values):
    """The fused Adam is the quickest of PyTorch's three here."""
    import torch
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    nn, (hidden, width) = torch.nn, values[0].shape
    model = nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, width))
    model.load_state_dict(dict(zip(NAMES, map(torch.tensor, values), strict=True)))
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    parallelize_module(model, torch_mesh(), plan)
    optimizer = torch.optim.Adam(model.parameters(), LR, fused=True)
    x, y = torch.tensor(x), torch.tensor(y)

    def step():
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step, lambda: [p.detach().to_local().numpy() for p in model.parameters()]


@compiled
def bias_and_relu(h, bias):
    for i in range(h.shape[0]):
        for j in range(h.shape[1]):
            h[i, j] = max(h[i, j] + bias[j], np.float32(0))


@compiled
def loss_and_gradient(out, bias, y, dbias):
    """Turn the output, without its bias, into its gradient."""
    total, scale = 0.0, np.float32(2 / out.size)
    dbias[:] = 0
    for i in range(out.shape[0]):
        squares = np.float32(0)
        for j in range(out.shape[1]):
            error = out[i, j] + bias[j] - y[i, j]
            squares += error * error
            out[i, j] = scale * error
            dbias[j] += scale * error
        total += squares
    return total / out.size


@compiled
def through_relu(dh, h, dbias):
    dbias[:] = 0
    for i in range(h.shape[0]):
        for j in range(h.shape[1]):
            g = dh[i, j] * np.float32(h[i, j] > 0)
            dh[i, j] = g
            dbias[j] += g


@compiled
def adam(p, g, m, v, rate, unbias):
    for i in range(len(p)):
        mean = m[i] + np.float32(1 - BETA1) * (g[i] - m[i])
        square = np.float32(BETA2) * v[i] + np.float32(1 - BETA2) * g[i] * g[i]
        m[i], v[i] = mean, square
        p[i] -= rate * mean / (np.sqrt(square) * unbias + np.float32(EPS))


def by_hand(x, y, values):
    """Five matrix products, one all-reduce in place, four fused loops, and no allocation."""
    blocks = [np.split(a, 2, dim)[COMM.rank] for a, dim in zip(values, (0, 0, 1), strict=False)]
    w1, b1, w2, b2 = params = [a.copy() for a in (*blocks, values[3])]
    grads, means, squares = ([np.zeros_like(p) for p in params] for _ in range(3))
    flat = [
        [a.reshape(-1) for a in four] for four in zip(params, grads, means, squares, strict=True)
    ]
    h, dh = np.empty((2, len(x), len(w1)), np.float32)
    out, count = np.empty_like(y), 0

    def step():
        nonlocal count
        count += 1
        bias_and_relu(np.matmul(x, w1.T, out=h), b1)
        COMM.Allreduce(MPI.IN_PLACE, np.matmul(h, w2.T, out=out))
        loss = loss_and_gradient(out, b2, y, grads[3])
        np.matmul(out.T, h, out=grads[2])
        through_relu(np.matmul(out, w2, out=dh), h, grads[1])
        np.matmul(dh.T, x, out=grads[0])
        rate, unbias = np.float32([LR / (1 - BETA1**count), (1 - BETA2**count) ** -0.5])
        for arrays in flat:
            adam(*arrays, rate, unbias)
        return loss

    return step, lambda: params


def trained(side, *sizes):
    """Return the step, with its first losses and how far they have moved each parameter."""
    step, blocks = side(*problem(*sizes))
    start = [block.copy() for block in blocks()]
    losses = [step() for _ in range(3)]
    return step, [losses, *(now - first for now, first in zip(blocks(), start, strict=True))]


def same_training(mine, theirs):
    np.testing.assert_allclose(mine[0], theirs[0], rtol=1e-4)
    # Adam turns the rounding of a gradient near 0 into a whole step, so compare in the mean.
    for a, b in zip(mine[1:], theirs[1:], strict=True):
        assert abs(a - b).mean() < 0.01 * abs(b).mean()


def one_all_reduce(side, *sizes):
    step, result = trained(side, *sizes)
    with ht.profile() as profile:
        step()
    assert profile.collectives == {"all_reduce": 1}
    return step, result


SMALL, LARGE = (64, 256, 1024), (512, 1024, 4096)
row(
    "MLP step with Adam, batch 64, 256 x 1024 float32",
    ours(one_all_reduce, with_tensors, *SMALL),
    peer("mpi4py + BLAS + Numba", trained, by_hand, *SMALL, target=1.2),
    peer("PyTorch DTensor", trained, pytorch, *SMALL, target=0.4),
    check=same_training,
)
row(
    "jit MLP step with Adam, batch 64, 256 x 1024 float32",
    ours(one_all_reduce, partial(with_tensors, jit=True), *SMALL),
    peer("mpi4py + BLAS + Numba", trained, by_hand, *SMALL, target=1.7),
    check=same_training,
)
row(
    "MLP step with Adam, batch 512, 1024 x 4096 float32",
    ours(one_all_reduce, with_tensors, *LARGE),
    peer("mpi4py + BLAS + Numba", trained, by_hand, *LARGE, target=1.05),
    check=same_training,
)
