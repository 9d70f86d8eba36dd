"""Two equal, compute-bound pipeline stages, against one rank that runs the same micro-batches."""

import numpy as np

import hpctensor as ht
from hpctensor import nn
from tests.benchmarks.harness import COMM, close, ours, row

WIDTH, LAYERS, CHUNKS, ROWS = 768, 4, 8, 256


def problem():
    mesh = ht.init_mesh()
    ht.random.seed(0)
    layers = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU()) for _ in range(LAYERS)]
    model = nn.Sequential(*layers)
    # The first layer's input needs no gradient, so its stage would have less to do than the other.
    model.insert(0, nn.LayerNorm(WIDTH))
    x, y = np.random.default_rng(0).standard_normal((2, CHUNKS * ROWS, WIDTH), np.float32)
    return mesh, model, x, y


def training(model, backward):
    """The result is the first three losses. Each depends on all gradients of the steps before."""
    optimizer = ht.optim.SGD(model.parameters(), lr=1.0)

    def step():
        optimizer.zero_grad()
        loss = backward()
        optimizer.step()
        return loss

    losses = np.array([step() for _ in range(3)])
    return step, losses if COMM.rank == 0 else losses[:0]


def pipelined():
    mesh, model, x, y = problem()
    pipe = ht.pipeline.Pipe(model, mesh, chunks=CHUNKS, balance=[1 + LAYERS // 2, LAYERS // 2])
    return training(pipe, lambda: float(pipe.train_step(x, y, nn.functional.mse_loss)))


def on_one_rank():
    _, model, x, y = problem()

    def backward():
        total = 0.0
        for part, target in zip(np.split(x, CHUNKS), np.split(y, CHUNKS), strict=True):
            loss = nn.functional.mse_loss(model(part), target) / CHUNKS
            loss.backward()
            total += float(loss)
        return total

    return training(model, backward)


row(
    f"pipeline step, 2 stages, {CHUNKS} micro-batches of {ROWS} x {WIDTH}",
    ours(pipelined),
    ours(on_one_rank, name="one rank with one thread", ranks=1, target=0.666),
    check=close(rtol=1e-5),
)
