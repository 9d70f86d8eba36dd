"""Runs an update on many sets of blocks at once: a hand-written launch around printed arithmetic."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hpctensor_kernels.cuda import compiler, printer
from hpctensor_kernels.expr import Expr, Kernel, operands_first
from hpctensor_kernels.folds import substituted

NAME = "many<Step>"
#: As in ``multi_tensor.cuh``: the threads of a block, the bytes that it takes of each array, and the sets
#: whose addresses fit in a kernel's arguments.
_THREADS, _CHUNK_BYTES, SETS = 256, 256 * 4 * 16, 64


def source(kernel: Kernel) -> str:
    """Return the source for a kernel whose arrays and params have one dtype, and which has no folds."""
    roots, leaves = [item.value for item in kernel.stores], dict[Expr, Expr]()
    seen: set[Expr] = set()
    for x in operands_first(roots, seen):
        seen.add(x)
        if x.op in ("load", "param"):
            leaves[x] = Expr("variable", x.dtype, value=f"{x.op}s[{x.value}]")
    body = printer.Block()
    # A result that is just a load is read here, before any store.
    news = [f"const T new{k} = {body.name(x)};" for k, x in enumerate(substituted(roots, leaves))]
    stores = [f"loads[{item.access}] = new{k};" for k, item in enumerate(kernel.stores)]
    lines = "\n        ".join([*body.lines, *news, *stores])
    return f"""{compiler.read("printer.cuh")}
{compiler.read("multi_tensor.cuh")}
struct Step {{
    using T = {compiler.type_name(kernel.arrays[0])};
    static constexpr int ARRAYS = {len(kernel.arrays)};
    static constexpr int WRITTEN = {sum(1 << item.access for item in kernel.stores)};
    T params[{len(kernel.params)}];

    __device__ __forceinline__ void operator()(T* loads) const {{
        {lines}
    }}
}};
"""


def bind(kernel: Kernel) -> Callable[[Sequence[Sequence[Any]], Sequence[Any]], None]:
    """Return a function of sets of dense blocks, none of them empty, and of the kernel's params."""
    launch, dtype = compiler.build(source(kernel), NAME), kernel.arrays[0]
    table_type = np.dtype([("words", np.int64, (2 + len(kernel.arrays), SETS))])
    step_type = np.dtype([("params", dtype, (len(kernel.params),))])

    def run(sets: Sequence[Sequence[Any]], params: Sequence[Any]) -> None:
        step = np.array([(params,)], step_type)
        for at in range(0, len(sets), SETS):
            some, table = sets[at : at + SETS], np.zeros(1, table_type)
            words = table["words"][0]
            words[1:, : len(some)].T[...] = [[s[0].size, *[x.data.ptr for x in s]] for s in some]
            blocks = -(-words[1] * dtype.itemsize // _CHUNK_BYTES)
            words[0] = blocks.cumsum() - blocks
            launch((int(blocks.sum()),), (_THREADS,), (table, step))

    return run
