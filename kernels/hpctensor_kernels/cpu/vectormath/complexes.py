"""Complex functions in terms of real ones, with the infinities and NaNs that C gives them."""

import math

from hpctensor_kernels.cpu.vectormath.floats import bias, digits
from hpctensor_kernels.expr import Expr, from_parts, where

PRIMITIVES = (
    "complex_multiply", "complex_divide", "complex_reciprocal", "complex_absolute", "complex_sqrt",
    "complex_exp", "complex_log", "complex_sin", "complex_cos", "complex_sinh", "complex_cosh",
)  # fmt: skip


def complex_multiply(z: Expr, w: Expr) -> Expr:
    """Return a product."""
    (a, b), (c, d) = z.parts(), w.parts()
    return from_parts(a.fma(c, -(b * d)), a.fma(d, b * c))


def _smith(w: Expr) -> tuple[Expr, Expr, Expr]:
    """Return whether the real part is the larger, smaller over larger, and ``|w|**2`` over larger."""
    c, d = w.parts()
    flat = abs(c) >= abs(d)
    big, small = where(flat, c, d), where(flat, d, c)
    ratio = small / big
    return flat, ratio, big + small * ratio


def complex_divide(z: Expr, w: Expr) -> Expr:
    """Return a quotient by Smith's method, which squares nothing."""
    (a, b), (flat, ratio, size) = z.parts(), _smith(w)
    c, d = w.parts()
    zero = c.eq(0) & d.eq(0)
    scale = where(zero, math.inf, 1 / size)
    real = where(zero, a, where(flat, a + b * ratio, a * ratio + b))
    imag = where(zero, b, where(flat, b - a * ratio, b * ratio - a))
    return from_parts(real * scale, imag * scale)


def complex_reciprocal(z: Expr) -> Expr:
    """Return ``1 / z``."""
    flat, ratio, size = _smith(z)
    return from_parts(where(flat, 1, ratio) / size, -where(flat, ratio, 1) / size)


def complex_absolute(z: Expr) -> Expr:
    """Return the modulus."""
    x, y = z.parts()
    return x.call("hypot", y)


def _rescaled(x: Expr, y: Expr) -> tuple[Expr, Expr]:
    """Return a power of 4 that keeps a modulus finite and normal, and the inverse of its root."""
    size, up = abs(x) + abs(y), 2.0 ** digits(x)
    huge, tiny = size > 2.0 ** (bias(x) - 2), size < 2.0 ** (4 - bias(x))
    scale = where(huge, 1 / 16, where(tiny, up * up, x.like(1)))
    return scale, where(huge, 4, where(tiny, 1 / up, x.like(1)))


def complex_sqrt(z: Expr) -> Expr:
    """Return the root whose real part is not negative."""
    x, y = z.parts()
    scale, back = _rescaled(x, y)
    size = abs(x) * scale
    larger = ((size + size.call("hypot", y * scale)) * 0.5).call("sqrt") * back
    smaller = where(larger.eq(0), 0, abs(y) / (larger + larger))
    endless = abs(y).eq(math.inf)
    real, imag = where(x < 0, smaller, larger), where(x < 0, larger, smaller)
    return from_parts(where(endless, math.inf, real), where(endless, y, imag.copysign(y)))


def complex_log(z: Expr) -> Expr:
    """Return the principal logarithm. Near the unit circle, it starts from ``|z|**2 - 1``."""
    x, y = z.parts()
    scale, back = _rescaled(x, y)
    size = (x * scale).call("hypot", y * scale)
    shift = where(back > 1, math.log(16), where(back < 1, -digits(x) * math.log(4), x.like(0)))
    steep = abs(y) > abs(x)
    small, big = where(steep, x, y), abs(where(steep, y, x))
    near = small.fma(small, (big - 1) * (big + 1)).call("log1p") * 0.5
    real = where((big > 0.5) & (big < 2), near, size.call("log") + shift)
    return from_parts(real, y.call("arctan2", x))


def _turned(x: Expr, y: Expr, first: str, second: str) -> tuple[Expr, Expr]:
    """Return ``first(x) * cos(y)`` and ``second(x) * sin(y)``, for two functions that grow as exp.

    Where they would overflow before the sine or cosine brings them back, x is made smaller by up
    to two steps, and the products larger.
    """
    limit = (bias(x) - 1) * math.log(2)
    step, size = int(0.7 * limit), x if first == "exp" else abs(x)
    beyond = size > limit, size > limit + step
    steps = where(beyond[1], 2 * step, where(beyond[0], step, x.like(0)))
    near = (abs(x) - steps).copysign(x)
    a, b = near.call(first), near.call(second)
    real, imag = a * y.call("cos"), b * y.call("sin")
    for factor in (where(past, math.exp(step), x.like(1)) for past in beyond):
        real, imag = real * factor, imag * factor
    # An angle that is not finite leaves an exact zero or infinity as it is.
    lost, exact = ~(abs(y) < math.inf), x.eq(0) | abs(x).eq(math.inf)
    real = where(lost & exact & abs(a).ne(1), abs(a), real)
    imag = where(y.eq(0), y * x.like(1).copysign(b), where(lost & exact & b.eq(0), 0, imag))
    return real, imag


def complex_exp(z: Expr) -> Expr:
    """Return e to the power z."""
    return from_parts(*_turned(*z.parts(), "exp", "exp"))


def complex_sinh(z: Expr) -> Expr:
    """Return the hyperbolic sine."""
    return from_parts(*_turned(*z.parts(), "sinh", "cosh"))


def complex_cosh(z: Expr) -> Expr:
    """Return the hyperbolic cosine."""
    return from_parts(*_turned(*z.parts(), "cosh", "sinh"))


def complex_sin(z: Expr) -> Expr:
    """Return the sine, which is sinh with the parts swapped before and after."""
    x, y = z.parts()
    return from_parts(*_turned(y, x, "sinh", "cosh")[::-1])


def complex_cos(z: Expr) -> Expr:
    """Return the cosine, which is ``cosh(iz)``."""
    x, y = z.parts()
    return from_parts(*_turned(-y, x, "cosh", "sinh"))
