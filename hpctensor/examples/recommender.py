"""Factorise a matrix of ratings by GEO-SGD, and compare its error and traffic with synchronous SGD."""

import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

import hpctensor as ht
from hpctensor import nn, rpc
from hpctensor.examples import console
from hpctensor.paramserver import GeoSgdPlan

USERS, ITEMS, TASTES, WIDTH, NOISE = 600, 400, 6, 12, 0.25
BATCH, RATE = 3000, 0.014

Host = np.ndarray[Any, Any]


class Ratings(NamedTuple):
    """Who gave what which score."""

    users: Host
    items: Host
    scores: Host

    def take(self, index: Any) -> "Ratings":
        """Return some of them."""
        return Ratings(*(column[index] for column in self))


def generate(count: int) -> Ratings:
    """Return noisy scores that a few hidden tastes explain. Some users and items are far commoner."""
    random = np.random.default_rng(0)
    tastes, traits = (random.normal(size=(n, TASTES)) / TASTES**0.25 for n in (USERS, ITEMS))
    users, items = ((n * random.random(count) ** 1.5).astype(int) for n in (USERS, ITEMS))
    users, items = random.permutation(USERS)[users], random.permutation(ITEMS)[items]
    scores = (tastes[users] * traits[items]).sum(1) + random.normal(0, NOISE, count)
    return Ratings(users, items, scores.astype(np.float32))


class Factors(nn.Module):
    """A vector for each user and each item. Their product is the score.

    The gradients are sparse, so a step costs the rows that its batch names.
    """

    def __init__(self, placements: Any = None) -> None:
        ht.random.seed(0)
        self.users = nn.Embedding(USERS, WIDTH, sparse=True, placements=placements)
        self.items = nn.Embedding(ITEMS, WIDTH, sparse=True, placements=placements)
        for table in self.parameters():
            nn.init.normal_(table, std=0.1)

    def forward(self, ratings: Ratings) -> Any:
        """Return the sum of the squared errors."""
        users, items, scores = map(ht.shard_tensor, ratings)
        return (((self.users(users) * self.items(items)).sum(1) - scores) ** 2).sum()


def batches(ratings: Ratings, epochs: int) -> Iterator[tuple[float, Ratings]]:
    """Yield the learning rate and the batch, of all ranks together, for each step."""
    random, steps = np.random.default_rng(1), len(ratings.scores) // BATCH
    for epoch in range(epochs):
        order = random.permutation(len(ratings.scores))
        for step in range(steps):
            rate = RATE * (1 - (epoch + step / steps) / epochs) ** 2
            yield rate, ratings.take(order[step * BATCH : (step + 1) * BATCH])


def descend(model: Factors, optimizer: Any, rate: float, batch: Ratings) -> None:
    """Take one step. A GEO-SGD trainer stands in for an optimizer."""
    optimizer.param_groups[0]["lr"] = rate
    optimizer.zero_grad()
    model(batch).backward()
    optimizer.step()


def share(batch: Ratings, mesh: ht.ProcessMesh) -> Ratings:
    """Return this rank's part of a batch."""
    return batch.take(ht.DTensorSpec(mesh, None, BATCH).local_slices)


def error(model: Factors, held_out: Ratings) -> float:
    """Return the root of the mean squared error."""
    with ht.no_grad():
        return float(np.sqrt(float(model(held_out)) / len(held_out.scores)))


def geo_sgd(
    mesh: ht.ProcessMesh, ratings: Ratings, held_out: Ratings, epochs: int, push_every: int
) -> tuple[float, int]:
    """Train with every rank as a trainer and a server. Return the error, and this rank's bytes."""
    rpc.init()
    with rpc.local_mesh():
        model, ranks = Factors(), range(mesh.size)
        optimizer = ht.optim.SGD(model.parameters())
        plan = GeoSgdPlan(
            model, optimizer, ranks, ranks, push_every=push_every, min_block_size=1024
        )
        ht.print0(plan)
        with plan.trainer() as trainer:
            for rate, batch in batches(ratings, epochs):
                descend(model, trainer, rate, share(batch, mesh))
        result = error(model, held_out)
    mesh.comm.Barrier()  # This rank's server has now sent its last reply.
    sent = rpc.info().bytes_sent
    rpc.shutdown()
    return result, sent


def synchronous(
    mesh: ht.ProcessMesh, ratings: Ratings, held_out: Ratings, epochs: int
) -> tuple[float, int, int]:
    """Train synchronously on tables that are sharded by rows, so that only named rows travel.

    Return the error, this rank's bytes, and the fewest that such steps could do with: each distinct
    row of another rank's comes once and its gradient goes back, with no index and no header.
    """
    model, sent, rows = Factors([ht.Shard(0)]), 0, 0
    optimizer = ht.optim.SGD(model.parameters())
    for rate, batch in batches(ratings, epochs):
        with ht.profile(max_events=0) as profile:
            descend(model, optimizer, rate, batch)
        sent += profile.bytes_sent
        for table, named in zip(model.parameters(), share(batch, mesh), strict=False):
            own, named = table.local_slices[0], np.unique(named)
            rows += int(((named < own.start) | (named >= own.stop)).sum())
    return error(model, held_out), sent, 2 * rows * WIDTH * 4


def main() -> None:
    """Train both ways on the same batches, and check GEO-SGD against synchronous training."""
    parser = console.Parser("recommender", __doc__)
    parser.add_argument(
        "--epochs", type=console.at_least(1), default=8, help="passes over the data"
    )
    parser.add_argument(
        "--ratings", type=console.at_least(BATCH), default=210_000, help="ratings to train on"
    )
    parser.add_argument(
        "--push-every", type=console.at_least(1), default=16, help="steps between exchanges"
    )
    args = parser.parse_args()
    mesh = ht.init_mesh(device=args.device)
    everything = generate(args.ratings + 10_000)
    data = everything.take(slice(args.ratings)), everything.take(slice(args.ratings, None))

    start = time.perf_counter()
    geo_error, geo_bytes = geo_sgd(mesh, *data, args.epochs, args.push_every)
    middle = time.perf_counter()
    sync_error, *sync_bytes = synchronous(mesh, *data, args.epochs)
    seconds = middle - start, time.perf_counter() - middle
    geo_bytes, sent, fewest = (mesh.comm.allreduce(n) for n in (geo_bytes, *sync_bytes))

    ht.print0(f"\nThe scores' spread is {data[1].scores.std():.3f}, of which noise is {NOISE}.")
    ht.print0("             held-out error   bytes sent  seconds")
    ht.print0(f"GEO-SGD      {geo_error:14.4f} {geo_bytes:12,} {seconds[0]:8.1f}")
    ht.print0(f"synchronous  {sync_error:14.4f} {sent:12,} {seconds[1]:8.1f}")
    ht.print0(f"  its distinct rows alone   {fewest:12,}")
    console.check("synchronous error over the noise", sync_error / NOISE, 1.3)
    console.check("GEO-SGD's error above the synchronous", geo_error / sync_error - 1, 0.05)
    if mesh.size > 1:  # One rank sends nothing either way.
        console.check("GEO-SGD's bytes over those of the rows alone", geo_bytes / fewest, 0.1)


if __name__ == "__main__":
    main()
