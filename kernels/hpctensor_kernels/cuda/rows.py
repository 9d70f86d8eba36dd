"""Launches the hand-written kernels that do a program's work on whole rows. See ``rows.cuh``."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from hpctensor_kernels.cuda.compiler import Unit, type_name
from hpctensor_kernels.folds import RowProgram, RowStrides


def _unit(file: str, *names: str) -> Unit:
    forms = "float, 1", "float, 4", "double, 1", "double, 2"
    return Unit(file, [f"{name}<{form}>" for name in names for form in forms])


SOFTMAX = _unit(
    "softmax.cu", "softmax", "masked_softmax", "log_softmax", "softmax_back", "log_softmax_back",
    "cross_entropy", "cross_entropy_back",
)  # fmt: skip
NORMS = _unit("norms.cu", "layer_norm", "rms_norm", "norm_back")

_LAYOUT = np.dtype([("extents", np.int64, 4), ("steps", np.int64, (5, 3)), ("team", np.int64)])
_WARP, _BLOCK, _MOST_THREADS = 32, 256, 512
#: What a thread holds of a row, and the least that a team reads at once: a cache line, if it can.
_THREAD_BYTES, _PACK_BYTES, _LINE_THREADS = 64, 16, 8
#: A row is one block's work. So few rows, and so long, would leave most of a GPU idle.
FEW_ROWS, LONG_ROW = 32, 1 << 18


def shape_of(count: int, row_bytes: int) -> tuple[int, int, int]:
    """Return the blocks, the threads of a block and those of a team, for some rows."""
    needed = max(-(-row_bytes // _THREAD_BYTES), min(-(-row_bytes // _PACK_BYTES), _LINE_THREADS))
    team = min(1 << (needed - 1).bit_length(), _MOST_THREADS)
    block = team if team > _WARP else _BLOCK
    return -(-count * team // block), block, team


def bind(program: RowProgram, rows: RowStrides) -> Callable[..., None] | None:
    """Return the kernel, or None if there is none, or if generated passes would use more of the GPU."""
    count, dtype = math.prod(rows.loops), program.loads[0].dtype
    width = _PACK_BYTES // dtype.itemsize
    plain, packed = (f"{program.name}<{type_name(dtype)}, {n}>" for n in (1, width))
    unit = next((unit for unit in (SOFTMAX, NORMS) if plain in unit.names), None)
    if unit is None or (count < FEW_ROWS and rows.length > LONG_ROW):
        return None
    blocks, threads, team = shape_of(count, rows.length * dtype.itemsize)
    loads = [x for x in program.operands.values() if x is None or x.op == "load"]
    layout = np.zeros(1, _LAYOUT)
    layout["extents"], layout["team"] = (count, *rows.loops[1:], rows.length), team
    for position, load in enumerate(loads):
        layout["steps"][0, position] = 0 if load is None else rows.steps[load.value]
    packs = [(x.value, width * x.dtype.itemsize) for x in program.loads if x in program.varying]
    fits = not rows.length % width and not any(by % n for k, n in packs for by in rows.steps[k])

    def launch(*args: Any) -> None:
        aligned = fits and not any(args[k].data.ptr % n for k, n in packs)
        pointers = [None if load is None else args[load.value] for load in loads]
        rest = args[len(program.loads) :]
        unit[packed if aligned else plain]((blocks,), (threads,), (layout, *pointers, *rest))

    return launch
