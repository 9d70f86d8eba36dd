"""Math functions as straight-line arithmetic, which vectorises where calls to libm don't.

A printer replaces each node that ``EXPANSIONS`` names by that function of its operands, recursively.
"""

from collections.abc import Callable

from hpctensor_kernels.cpu.vectormath import (
    complexes,
    exponential,
    floats,
    integers,
    powers,
    trigonometric,
)
from hpctensor_kernels.cpu.vectormath.exponential import decay
from hpctensor_kernels.expr import Expr

__all__ = ["EXPANSIONS", "decay"]

EXPANSIONS: dict[str, Callable[..., Expr]] = {
    name: getattr(module, name)
    for module in (complexes, exponential, floats, integers, powers, trigonometric)
    for name in module.PRIMITIVES
}
