"""Remote calls against torch.distributed.rpc, and a trainer's step rate beside a slow one."""

import operator
import os
import socket
import statistics
import tempfile
import time
import warnings
from contextlib import contextmanager

import numpy as np

from tests.benchmarks.harness import COMM, note, ours, peer, row

TORCH = "torch.distributed.rpc"
SERVED = []


def sleepy_barrier():
    """A rank that spun in MPI would take the core from its own serving threads."""
    arrival = COMM.Ibarrier()
    while not arrival.Test():
        time.sleep(0.02)


@contextmanager
def our_calls():
    from hpctensor import rpc

    rpc.init()
    yield "hpctensor.rpc", rpc.rpc_sync
    rpc.shutdown()


@contextmanager
def torch_calls():
    """PyTorch's defaults, listening on loopback. They pick shared memory, which beats its TCP."""
    from torch.distributed import rpc

    warnings.filterwarnings("ignore", "You are using a Backend")
    loopback = next(name for _, name in socket.if_nameindex() if name[:2] == "lo")
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["TP_SOCKET_IFNAME"] = loopback
    with tempfile.TemporaryDirectory() as folder:
        options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{COMM.bcast(folder)}/store")
        rpc.init_rpc(str(COMM.rank), None, COMM.rank, COMM.size, options)
        yield TORCH, rpc.rpc_sync
        rpc.shutdown()
        COMM.Barrier()


def back_to_back(calls):
    with calls() as (name, call):

        def step():
            return call(1, operator.add, (1, 2)) if COMM.rank == 0 else 0

        start = time.process_time()
        time.sleep(0.5)
        idle = COMM.allreduce(2 * (time.process_time() - start), max)
        if COMM.rank == 0:
            times = []
            for _ in range(41):
                time.sleep(0.02)
                start = time.perf_counter()
                step()
                times.append(time.perf_counter() - start)
            note(
                f"{name}: the first call after 20 ms idle takes "
                f"{statistics.median(times) * 1e6:.0f} µs, and an idle rank uses {idle:.1%} of a core"
            )
        sleepy_barrier()
        yield step, step()


def serve():
    SERVED.append(True)
    return 3


def to_a_busy_rank(calls):
    with calls() as (_, call):

        def step():
            """Rank 1 runs plain Python, holding the GIL, until it has served a call."""
            if COMM.rank == 0:
                return call(1, serve)
            while not SERVED:
                pass
            return SERVED.pop()

        yield step, step()


def beside_a_trainer(slowdown):
    """Time 200 steps of rank 0. Rank 1 trains meanwhile, sleeping so as to be some times slower."""
    import hpctensor as ht
    from hpctensor import rpc
    from hpctensor.examples import recommender
    from hpctensor.paramserver import GeoSgdPlan

    rpc.init()
    with rpc.local_mesh():
        model, ratings = recommender.Factors(), recommender.generate(60_000)
        optimizer = ht.optim.SGD(model.parameters())
        plan = GeoSgdPlan(model, optimizer, [0, 1], [0, 1], push_every=10, min_block_size=1024)
        batches = [ratings.take(slice(at, None, 200)) for at in range(200)]

        def train():
            recommender.descend(model, trainer, 0.03, batches[trainer.steps % 200])

        def step():
            if COMM.rank == 0:
                for _ in range(200):
                    train()
            finished = COMM.Ibarrier()
            while not finished.Test():
                if COMM.rank:
                    start = time.perf_counter()
                    train()
                    if slowdown > 1:
                        time.sleep((slowdown - 1) * (time.perf_counter() - start))

        with plan.trainer() as trainer:
            train()
            sleepy_barrier()
            step()
            step()
            trainer.flush()
            fast, slow = COMM.allgather(trainer.steps)
            if slowdown > 1:
                note(f"GEO-SGD: the slowed trainer took {slow} steps while the other took {fast}")
            yield step, recommender.error(model, ratings)
    rpc.shutdown()


def both_learn(*errors):
    assert np.max(errors) < 0.5, f"the errors are {errors}, and the scores' spread is 1"


row(
    "rpc: round trips, back to back",
    ours(back_to_back, our_calls),
    peer(TORCH, back_to_back, torch_calls, target=0.25, spins=True),
)
row(
    "rpc: a call to a rank that is busy in Python",
    ours(to_a_busy_rank, our_calls),
    peer(TORCH, to_a_busy_rank, torch_calls, spins=True),
)
row(
    "GEO-SGD: a trainer's 200 steps, the other slowed 5x",
    ours(beside_a_trainer, 5),
    ours(beside_a_trainer, 1, name="neither slowed", target=1.25),
    check=both_learn,
)
