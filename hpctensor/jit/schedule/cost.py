"""What work costs at each point, counted in additions of float64. Every rank gets the same figures."""

import math
from collections.abc import Sequence

from hpctensor_kernels.expr import APPROXIMATE, Expr, Kernel, nodes

#: Writing an element to memory and reading it back.
STORE = 56
#: Moving a byte to or from the second-level cache, the third, and memory, with all cores busy.
CACHE_BYTE, _SHARED_CACHE_BYTE, _MEMORY_BYTE = 0.4, 0.8, 1.6
#: The bytes of the third level that a rank may have.
_SHARED_CACHE = 12 << 20

_FREE = ("load", "param", "const", "inside", "cast", "bitcast", "real", "imag", "complex")
_COSTS = {
    **dict.fromkeys(_FREE, 0), **dict.fromkeys(("div", "sqrt", "lookup", "complex_multiply"), 6),
    **dict.fromkeys(("fmod", "mod", "floor_divide", "quotient", "remainder"), 30), "gcd": 300,
    "to_integer": 2,
}  # fmt: skip
#: Any of the math functions.
_FORMULA = 30


def arithmetic(work: Sequence[Expr]) -> int:
    """Return the cost of computing some nodes. Choosing by a box is free."""
    paid = (x for x in work if x.op != "where" or x.args[0].op != "inside")
    return sum(_COSTS.get(x.op, _FORMULA if _is_formula(x) else 1) for x in paid)


def of_kernel(kernel: Kernel) -> float:
    """Return the cost of a kernel whose arrays are all in the first-level cache."""
    width = max(dtype.itemsize for dtype in kernel.accesses) / 8
    return (
        arithmetic(nodes([item.value for item in kernel.stores])) + 2 * len(kernel.accesses)
    ) * width


def of_byte(working_set: float) -> float:
    """Return the cost of moving a byte, in a rank that sweeps over so many again and again."""
    return _MEMORY_BYTE if working_set > _SHARED_CACHE else _SHARED_CACHE_BYTE


def overlapped(work: float, traffic: float) -> float:
    """Return the cost of computing while data moves, which hides only part of the lesser one."""
    return math.hypot(work, traffic)


def _is_formula(node: Expr) -> bool:
    return node.op in APPROXIMATE and not (node.op == "power" and node.args[1].op == "const")
