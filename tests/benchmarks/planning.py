"""One rank's first plans among thousands of simulated ranks, and the time of the import.

It runs as one process, and nothing is sent: ``python -m tests.benchmarks.planning``.
"""

import gc
import math
import statistics
import subprocess
import sys
import time
import tracemalloc
from functools import cache
from itertools import count

import hpctensor as ht
from hpctensor.core.observe.text import in_bytes
from hpctensor.examples import heat, transformer
from hpctensor.inspection import simulated_mesh
from hpctensor.jit.record.trie import TRIE
from hpctensor.layout import split
from hpctensor.sharding.cache import CACHE
from tests.benchmarks.report import duration

RANKS, PLAN_TARGET, IMPORT_TARGET = (64, 256, 1024, 4096), 0.05, 0.15
IMPORT = "import time, numpy, mpi4py; t = time.time(); import hpctensor; print(time.time() - t)"
SQUARE = (65536, 65536)
_serials = count()


def heat_step(mesh):
    return heat.step, *[ht.DTensorSpec(mesh, None, SQUARE)] * 2, 0.2


def transpose(mesh):
    return lambda x: x.reshard([ht.Shard(1)]), ht.DTensorSpec(mesh, None, SQUARE)


def fft(mesh):
    return ht.fft.rfftn, ht.DTensorSpec(mesh, None, (4096, 4096, 4096))


def matmul(mesh):
    return ht.matmul, *[ht.DTensorSpec(mesh, None, SQUARE, ht.float32)] * 2


@cache
def sharded_block():
    config = transformer.Config(8, 2048, width=1024, heads=16, layers=1, hidden=4096)
    alone = ht.init_mesh((1, 1), ("data", "model"))
    plan = transformer.plan(config, "model")
    return ht.shard_layer(transformer.GPT(config), alone, plan).blocks[0]


def forward_pass(mesh):
    """Each group of 8 ranks shares a block's weights, and has 4 sequences of the batch."""
    shape = 4 * mesh.shape[0], 2048, 1024
    x = ht.DTensorSpec(mesh, [ht.Shard(0), ht.Replicate()], shape, ht.float32)
    return lambda block, x: block(x), sharded_block(), x


def line(ranks):
    return (ranks,)


def square(ranks):
    return (math.isqrt(ranks),) * 2


#: For each work: the mesh's shape, and the function and arguments on such a mesh.
WORKS = {
    "jit heat step, 65536², slabs": (line, heat_step),
    "jit heat step, 65536², tiles": (square, heat_step),
    "Shard(0) to Shard(1), 65536²": (line, transpose),
    "pencil rfftn, 4096³": (square, fft),
    "matmul, 65536³ float32, by rows": (line, matmul),
    "matmul, 65536³ float32, tiles": (square, matmul),
    "transformer block, forward, data x model": (lambda ranks: (ranks // 8, 8), forward_pass),
}


def first_plan(shape, work):
    """Return a function that plans a work on a new mesh, which no cache knows."""
    mesh = simulated_mesh(shape, [f"data {next(_serials)}", "model"][: len(shape)])
    CACHE.plans.clear()
    TRIE.clear()
    split._balanced.cache_clear()
    return lambda: ht.explain(*work(mesh), mesh=mesh, show=False)


def seconds(plan):
    gc.collect()
    start = time.perf_counter()
    plan()
    return time.perf_counter() - start


def metadata(shape, work):
    """Return the most memory that the mesh, the specs and the plan take at once."""
    tracemalloc.start()
    try:
        first_plan(shape, work)()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def import_seconds():
    command = [sys.executable, "-c", IMPORT]
    return float(subprocess.run(command, capture_output=True, check=True, timeout=60).stdout)


def against(taken, target):
    return f"{duration(taken)}{f' (over {duration(target)})' * (taken > target)}"


def main():
    taken = statistics.median(import_seconds() for _ in range(7))
    print(f"import hpctensor, after NumPy and mpi4py: {against(taken, IMPORT_TARGET)}\n")
    print("| work | simulated ranks | first plan | messages | bytes sent | metadata |")
    print("|---|---|---|---|---|---|")
    for name, (shaped, work) in WORKS.items():
        for ranks in RANKS:
            shape = shaped(ranks)
            found = first_plan(shape, work)()
            assert found.exact, found
            taken = statistics.median(seconds(first_plan(shape, work)) for _ in range(5))
            print(
                f"| {name if ranks == RANKS[0] else ''} | {' x '.join(map(str, shape))} "
                f"| {against(taken, PLAN_TARGET)} | {found.messages} "
                f"| {in_bytes(found.bytes_sent)} | {in_bytes(metadata(shape, work))} |"
            )


if __name__ == "__main__":
    main()
