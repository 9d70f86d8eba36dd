"""What work costs at each point, counted in additions of float64. Every rank gets the same figures."""

import math
from collections.abc import Sequence

from hpctensor_kernels.expr import APPROXIMATE, Expr, Kernel, nodes

#: Writing an element to memory and reading it back.
STORE = 56
#: Moving a byte to or from memory, with all cores busy, and the second-level cache.
MEMORY_BYTE, CACHE_BYTE, LINE = 1.6, 0.4, 64

_FREE = ("load", "param", "const", "inside", "cast", "bitcast", "real", "imag", "complex")
_COSTS = {
    **dict.fromkeys(_FREE, 0), **dict.fromkeys(("div", "sqrt", "lookup", "complex_multiply"), 6),
    **dict.fromkeys(("fmod", "mod", "floor_divide", "quotient", "remainder"), 30), "gcd": 300,
    "to_integer": 2,
}  # fmt: skip
#: Any of the math functions.
_FORMULA = 30


def arithmetic(values: Sequence[Expr]) -> int:
    """Return the cost of computing some values from their loads. Choosing by a box is free."""
    work = (x for x in nodes(values) if x.op != "where" or x.args[0].op != "inside")
    return sum(_COSTS.get(x.op, _FORMULA if _is_formula(x) else 1) for x in work)


def of_kernel(kernel: Kernel) -> float:
    """Return the cost of a kernel whose arrays are all in the first-level cache."""
    width = max(dtype.itemsize for dtype in kernel.accesses) / 8
    return (arithmetic([item.value for item in kernel.stores]) + len(kernel.accesses)) * width


def overlapped(work: float, traffic: float) -> float:
    """Return the cost of computing while data moves, which hides only part of the lesser one."""
    return math.hypot(work, traffic)


def _is_formula(node: Expr) -> bool:
    return node.op in APPROXIMATE and not (node.op == "power" and node.args[1].op == "const")
