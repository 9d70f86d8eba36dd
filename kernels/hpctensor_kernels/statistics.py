"""The passes of softmax, cross-entropy and the norms. Between them, ranks may combine their totals.

Totals are kept in float64 whatever the input, so that long rows lose no digits.
"""

import math

import numpy as np

from hpctensor_kernels.activations import flushed_exp
from hpctensor_kernels.expr import Expr, where
from hpctensor_kernels.formula import Formula


def _wide(x: Expr) -> Expr:
    return x.cast(np.float64)


def _masked(x: Expr, *allowed: Expr) -> Expr:
    return where(allowed[0], x, -math.inf) if allowed else x


LARGEST = Formula(_masked, "maximum")
EXP_TOTAL = Formula(lambda x, top, *mask: _wide(flushed_exp(_masked(x, *mask) - top)), "add")
SOFTMAX = Formula(lambda x, top, total, *mask: flushed_exp(_masked(x, *mask) - top) / total)
LOG_SOFTMAX = Formula(lambda x, top, log_total: x - top - log_total)

TOTAL = Formula(_wide, "add")
DOT = Formula(lambda a, b: _wide(a * b), "add")
SOFTMAX_BACK = Formula(lambda g, out, dot: out * (g - dot))
LOG_SOFTMAX_BACK = Formula(lambda g, out, total: g - flushed_exp(out) * total)

#: The total of the exponentials, and the score of the class that is the target.
EXP_TOTAL_AND_PICK = Formula(
    lambda x, top, label, target: (_wide(flushed_exp(x - top)), where(label.eq(target), x, 0)),
    "add",
    "add",
)


def _cross_entropy_back(
    x: Expr, top: Expr, total: Expr, label: Expr, target: Expr, g: Expr
) -> Expr:
    share = flushed_exp(x - top) / total
    return where(target < 0, 0, g * where(label.eq(target), share - 1, share))


CROSS_ENTROPY_BACK = Formula(_cross_entropy_back)

SQUARES = Formula(lambda x, mean: _wide(x - mean) * _wide(x - mean), "add")
NORMALISE = Formula(lambda x, mean, scale, w, b: ((x - mean) * scale).call("fma", w, b))
#: The totals of the weighted gradient, and of that times the normalised input.
NORM_TOTALS = Formula(
    lambda x, mean, scale, w, g: (_wide(g * w), _wide(g * w * ((x - mean) * scale))), "add", "add"
)
NORM_BACK = Formula(
    lambda x, mean, scale, w, g, shift, tilt: (g * w - shift - (x - mean) * scale * tilt) * scale
)
