"""A step on a large table with sparse gradients, against the same step on a small one."""

import numpy as np

import hpctensor as ht
from tests.benchmarks.harness import close, ours, row

IDS, WIDTH, BATCHES = 256, 64, 16


def training(rows, name, placement):
    """The ids are sharded, and spread over the whole table. Each row starts as ones."""
    table = ht.nn.Embedding(rows, WIDTH, sparse=True, placements=[placement])
    ht.nn.init.ones_(table.weight)
    optimizer = getattr(ht.optim, name)(table.parameters(), lr=1e-3)
    rng = np.random.default_rng(0)
    batches = [ht.asarray(rng.permutation(1000)[:IDS] * (rows // 1000)) for _ in range(BATCHES)]

    def step():
        batches.append(ids := batches.pop(0))
        optimizer.zero_grad()
        (table(ids) ** 2).sum().backward()
        optimizer.step()

    for _ in range(BATCHES):
        step()
    return step, table.weight[:: rows // 1000].numpy()


for name, placement, where in (
    ("SGD", ht.Replicate(), "replicated"),
    ("SparseAdam", ht.Shard(0), "sharded"),
):
    row(
        f"{name} step with {IDS} ids on a {where} sparse table of 1,000,000 x {WIDTH}",
        ours(training, 1_000_000, name, placement),
        ours(training, 1000, name, placement, name="a table of 1,000 rows", target=1.5),
        check=close(rtol=1e-6),
    )
