"""The table of elementwise operators, and Python's operators on top of it.

A row with a scalar expression fuses under jit. Rows without one run as NumPy's own loop there too:
a compiled call to libm would be slower, or would not give NumPy's bits.
"""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from hpctensor.core.operands import as_operands, as_tensor, is_operand
from hpctensor.core.table import FUNCTIONS, SPECIALS
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec
from hpctensor.ops.ufunc import Ufunc, deliver
from hpctensor_kernels import expr
from hpctensor_kernels.expr import BOOL, Expr

ALL = "biufc"


def _call(name: str) -> Any:
    return lambda *args: args[0].call(name, *args[1:])


def _rounding(name: str) -> Any:
    return lambda x: x.call(name) if x.dtype.kind == "f" else x


def _truth(x: Expr) -> Expr:
    return x.cast(BOOL)


def _sign(x: Expr) -> Expr:
    return expr.where(x > 0, x.like(1), expr.where(x < 0, x.like(0) - 1, expr.where(x.eq(0), 0, x)))


def _signed_exponent(dtype: "np.dtype[Any]", base: Any, exponent: Any) -> bool:
    given = exponent.dtype if isinstance(exponent, DTensorSpec) else np.dtype(exponent)
    return dtype.kind == "i" and given.kind == "i"


add = Ufunc(np.add, lambda a, b: a + b, ALL, linear=True)
subtract = Ufunc(np.subtract, lambda a, b: a - b, ALL, linear=True)
negative = Ufunc(np.negative, lambda a: -a, ALL, linear=True)
positive = Ufunc(np.positive, lambda a: a, ALL, linear=True)
# NumPy multiplies complex numbers with fused multiply-adds where it can, so those don't fuse.
multiply = Ufunc(np.multiply, lambda a, b: a * b)
divide = true_divide = Ufunc(np.divide, lambda a, b: a / b, "f")
reciprocal = Ufunc(np.reciprocal, lambda a: a.like(1) / a, "f")
square = Ufunc(np.square, lambda a: a * a)
sqrt = Ufunc(np.sqrt, _call("sqrt"), "f")
power = pow = Ufunc(np.power, may_fail=_signed_exponent)
float_power = Ufunc(np.float_power)
floor_divide = Ufunc(np.floor_divide)
remainder = mod = Ufunc(np.remainder)
fmod = Ufunc(np.fmod)
cbrt = Ufunc(np.cbrt)
hypot = Ufunc(np.hypot)
gcd = Ufunc(np.gcd)
lcm = Ufunc(np.lcm)

absolute = abs = Ufunc(np.absolute, Expr.__abs__)
fabs = Ufunc(np.fabs, Expr.__abs__, "f")
sign = Ufunc(np.sign, _sign)
signbit = Ufunc(np.signbit, lambda a: a.like(1).call("copysign", a) < 0, "f")
copysign = Ufunc(np.copysign, _call("copysign"), "f")
conjugate = conj = Ufunc(np.conjugate, lambda a: a.call("conj") if a.dtype.kind == "c" else a, ALL)
maximum = Ufunc(np.maximum, expr.maximum)
minimum = Ufunc(np.minimum, expr.minimum)
fmax = Ufunc(np.fmax, lambda a, b: expr.where((a > b) | b.ne(b), a, b))
fmin = Ufunc(np.fmin, lambda a, b: expr.where((a < b) | b.ne(b), a, b))
heaviside = Ufunc(
    np.heaviside, lambda a, b: expr.where(a.eq(0), b, expr.where(a < 0, 0, _sign(a))), "f"
)
floor = Ufunc(np.floor, _rounding("floor"))
ceil = Ufunc(np.ceil, _rounding("ceil"))
trunc = Ufunc(np.trunc, _rounding("trunc"))
rint = Ufunc(np.rint, _rounding("rint"))
nextafter = Ufunc(np.nextafter)
spacing = Ufunc(np.spacing)
ldexp = Ufunc(np.ldexp)

exp = Ufunc(np.exp, _call("exp"), "f")
log = Ufunc(np.log, _call("log"), "f")
tanh = Ufunc(np.tanh, _call("tanh"), "f")
exp2 = Ufunc(np.exp2)
expm1 = Ufunc(np.expm1)
log2 = Ufunc(np.log2)
log10 = Ufunc(np.log10)
log1p = Ufunc(np.log1p)
logaddexp = Ufunc(np.logaddexp)
logaddexp2 = Ufunc(np.logaddexp2)
sin = Ufunc(np.sin)
cos = Ufunc(np.cos)
tan = Ufunc(np.tan)
sinh = Ufunc(np.sinh)
cosh = Ufunc(np.cosh)
arcsin = asin = Ufunc(np.arcsin)
arccos = acos = Ufunc(np.arccos)
arctan = atan = Ufunc(np.arctan)
arctan2 = atan2 = Ufunc(np.arctan2)
arcsinh = asinh = Ufunc(np.arcsinh)
arccosh = acosh = Ufunc(np.arccosh)
arctanh = atanh = Ufunc(np.arctanh)
deg2rad = Ufunc(np.deg2rad)
rad2deg = Ufunc(np.rad2deg)
radians = Ufunc(np.radians)
degrees = Ufunc(np.degrees)

equal = Ufunc(np.equal, Expr.eq, ALL)
not_equal = Ufunc(np.not_equal, Expr.ne, ALL)
less = Ufunc(np.less, lambda a, b: a < b)
less_equal = Ufunc(np.less_equal, lambda a, b: a <= b)
greater = Ufunc(np.greater, lambda a, b: a > b)
greater_equal = Ufunc(np.greater_equal, lambda a, b: a >= b)
isnan = Ufunc(np.isnan, lambda a: a.ne(a), ALL)
isinf = Ufunc(np.isinf, lambda a: a.__abs__().eq(math.inf), "f")
isfinite = Ufunc(np.isfinite, lambda a: a.__abs__() < math.inf, "f")
logical_and = Ufunc(np.logical_and, lambda a, b: _truth(a) & _truth(b))
logical_or = Ufunc(np.logical_or, lambda a, b: _truth(a) | _truth(b))
logical_xor = Ufunc(np.logical_xor, lambda a, b: _truth(a) ^ _truth(b))
logical_not = Ufunc(np.logical_not, lambda a: ~_truth(a))

bitwise_and = Ufunc(np.bitwise_and, lambda a, b: a & b)
bitwise_or = Ufunc(np.bitwise_or, lambda a, b: a | b)
bitwise_xor = Ufunc(np.bitwise_xor, lambda a, b: a ^ b)
invert = bitwise_not = bitwise_invert = Ufunc(np.invert, lambda a: ~a)
left_shift = bitwise_left_shift = Ufunc(np.left_shift)
right_shift = bitwise_right_shift = Ufunc(np.right_shift)
bitwise_count = Ufunc(np.bitwise_count)

WHERE = Ufunc(np.where, expr.where, ALL, nin=3, loop=lambda result: (BOOL, result, result))
CLIP = Ufunc(np.clip, lambda a, low, high: expr.minimum(expr.maximum(a, low), high), nin=3)
CLIP_BELOW = Ufunc(lambda a, low: np.clip(a, low, None), expr.maximum, name="clip", nin=2)
CLIP_ABOVE = Ufunc(lambda a, high: np.clip(a, None, high), expr.minimum, name="clip", nin=2)
ROUND = Ufunc(np.round, nin=2)
FRACTION = Ufunc(lambda a: np.modf(a)[0], name="modf", nin=1)
INTEGRAL = Ufunc(lambda a: np.modf(a)[1], name="modf", nin=1)
MANTISSA = Ufunc(lambda a: np.frexp(a)[0], name="frexp", nin=1)
EXPONENT = Ufunc(lambda a: np.frexp(a)[1], name="frexp", nin=1)


def where(condition: Any, x: Any = None, y: Any = None, /) -> Any:
    """Take ``x`` where the condition holds and ``y`` elsewhere. Communicates only to align them.

    With the condition alone, this is :func:`nonzero`.
    """
    if x is None and y is None:
        return FUNCTIONS["nonzero"](condition)
    if x is None or y is None:
        raise ValueError("where: either both or neither of x and y should be given")
    return WHERE(condition, x, y)


def clip(
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    out: Any = None,
    *,
    min: Any = None,
    max: Any = None,
) -> Any:
    """Limit values to an interval. Communicates only to align the operands."""
    if (a_min is not None or a_max is not None) and (min is not None or max is not None):
        raise ValueError("clip: pass either a_min and a_max, or min and max")
    low, high = (a_min, a_max) if min is None and max is None else (min, max)
    if low is None and high is None:
        return deliver(as_tensor(a).copy("K"), out, "clip")
    if low is None or high is None:
        return CLIP_ABOVE(a, high, out=out) if low is None else CLIP_BELOW(a, low, out=out)
    return CLIP(a, low, high, out=out)


def round(a: Any, decimals: int = 0, out: Any = None) -> Any:
    """Round to a number of decimals, halves to even. Nothing communicates."""
    (a,) = as_operands(a)
    if not decimals and isinstance(a, DTensor) and a.dtype.kind == "f":
        return rint(a, out=out)
    return ROUND(a, decimals.__index__(), out=out)


around = round


def divmod(a: Any, b: Any, /, out: Any = (None, None)) -> tuple[Any, Any]:
    """Return the floored quotient and the remainder. Communicates only to align the operands."""
    return _pair(floor_divide(a, b), remainder(a, b), out, "divmod")


def modf(x: Any, /, out: Any = (None, None)) -> tuple[Any, Any]:
    """Return the fractional and the integral parts. Nothing communicates."""
    return _pair(FRACTION(x), INTEGRAL(x), out, "modf")


def frexp(x: Any, /, out: Any = (None, None)) -> tuple[Any, Any]:
    """Return the mantissas and the exponents of two. Nothing communicates."""
    return _pair(MANTISSA(x), EXPONENT(x), out, "frexp")


def _pair(first: Any, second: Any, out: Any, name: str) -> tuple[Any, Any]:
    return deliver(first, out[0], name), deliver(second, out[1], name)


def _raise(base: Any, exponent: Any, out: Any = None) -> Any:
    """Do ``**``, which in NumPy is not quite ``power``: it has shortcuts for three exponents."""
    if not (is_operand(base) and is_operand(exponent)):
        return NotImplemented
    options = {} if out is None else {"out": out}
    if type(exponent) is int and exponent == 2:
        return square(base, **options)
    if isinstance(base, DTensor) and base.dtype.kind in "fc":
        if type(exponent) is int and exponent == -1:
            return reciprocal(base, **options)
        if type(exponent) is float and exponent == 0.5:
            return sqrt(base, **options)
    return power(base, exponent, **options)


for _special, _ufunc in {
    "add": add, "sub": subtract, "mul": multiply, "truediv": divide, "floordiv": floor_divide,
    "mod": remainder, "and": bitwise_and, "or": bitwise_or, "xor": bitwise_xor,
    "lshift": left_shift, "rshift": right_shift, "eq": equal, "ne": not_equal,
    "lt": less, "le": less_equal, "gt": greater, "ge": greater_equal,
}.items():  # fmt: skip
    _ufunc.behind(_special)
SPECIALS.update(pow=_raise, ipow=lambda a, b: _raise(a, b, a), divmod=divmod)

if not TYPE_CHECKING:  # Checkers can't compute this list, and without one see every row.
    __all__ = ["around", "clip", "divmod", "frexp", "modf", "round", "where"]
    __all__ += [
        name
        for name, row in list(globals().items())
        if isinstance(row, Ufunc) and name[0].islower()
    ]
