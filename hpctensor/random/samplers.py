"""Each distribution as a function of a draw's lanes. These definitions are part of the stream.

``u`` and ``v`` are open uniforms, from lane 0 unless stated. Work is done in float64, and rounded if
the result is float32. A rejected element tries again in later lanes, so it disturbs no other.
"""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import numpy as np

from hpctensor.core.dispatch import apply
from hpctensor.random.stream import DRAW, Bits, Sampler
from hpctensor_kernels import Array, backend_of

#: Below this mean, counts are found by inversion.
_SMALL_MEAN = 10
_LARGEST_MEAN = 9.2e18
#: NumPy's bound, beyond which the logs of factorials lose too many digits.
_LARGEST_URN = 10**9


def _require(holds: Any, message: str) -> None:
    if not np.all(holds):
        raise ValueError(message)


def _not_negative(name: str) -> Callable[..., None]:
    """Return the check of the last parameter. As in NumPy, NaN passes."""
    return lambda *values: _require(~np.less(values[-1], 0), f"{name} < 0")


def _at(places: Array, values: Sequence[Any]) -> list[Any]:
    return [x[places] if np.ndim(x) else x for x in values]


def _until_accepted(bits: Bits, attempt: Callable[..., tuple[Array, Array]], *values: Any) -> Array:
    """Call ``attempt(bits, turn, *values)``, which gives candidates and a mask of those it rejects."""
    with np.errstate(all="ignore"):
        result, rejected = attempt(bits, 0, *values)
        places, turns = np.flatnonzero(rejected), count(1)
        while places.size:
            result[places], rejected = attempt(bits.only(places), next(turns), *_at(places, values))
            places = places[rejected]
    return result


def _positive(name: str) -> Callable[[Any], None]:
    return lambda value: _require(~np.less_equal(value, 0), f"{name} <= 0")


def _affine(values: Array, loc: Any, scale: Any) -> Array:
    values *= scale
    values += loc
    return values


def _normal(bits: Bits, lane: int = 0) -> Array:
    """The normal quantile of u."""
    from scipy.special import ndtri

    u = bits.lane(lane)
    return ndtri(u, out=u)


def _exponential(bits: Bits, scale: Any) -> Array:
    """``-log(u) * scale``."""
    u = bits.lane(0)
    return np.multiply(np.log(u, out=u), -scale, out=u)


def _laplace(bits: Bits, loc: Any, scale: Any) -> Array:
    """The quantile of u."""
    u = bits.lane(0)
    return _affine(np.copysign(np.log(2 * np.minimum(u, 1 - u)), u - 0.5), loc, scale)


def _check_uniform(low: Any, high: Any) -> None:
    with np.errstate(all="ignore"):
        width = np.subtract(high, low)
    if not np.isfinite(width).all():
        raise OverflowError("high - low range exceeds valid bounds")
    _require(width >= 0, "high - low < 0")


def _gamma_parts(bits: Bits, shape: Any, first: int, stride: int) -> tuple[Array, Any]:
    """Return g and e such that ``g * exp(e)`` has the gamma distribution, by Marsaglia and Tsang.

    Counting lanes from ``first`` by ``stride``, turn t takes its normal from lane ``2t + 1`` and u
    from the next. A shape below 1 is raised by 1, and then ``e = log(u) / shape``, from lane 0.
    """

    def attempt(bits: Bits, turn: int, d: Any) -> tuple[Array, Array]:
        lane = first + (2 * turn + 1) * stride
        x = _normal(bits, lane)
        v = 1 + x / np.sqrt(9 * d)
        v = v * v * v
        limit = x * x / 2 + d * (1 - v + np.log(v))
        return d * v, (v <= 0) | (np.log(bits.lane(lane + stride)) >= limit)

    small = np.less(shape, 1)
    g = _until_accepted(bits, attempt, shape + small - 1 / 3)
    with np.errstate(divide="ignore", over="ignore"):
        return g, np.where(small, np.log(bits.lane(first)) / shape, 0) if small.any() else 0.0


def _gamma(bits: Bits, shape: Any, scale: Any) -> Array:
    g, e = _gamma_parts(bits, shape, 0, 1)
    return g * np.exp(e) * scale


def _check_gamma(shape: Any, scale: Any) -> None:
    _not_negative("shape")(shape)
    _not_negative("scale")(scale)


def _beta(bits: Bits, a: Any, b: Any) -> Array:
    """``x / (x + y)`` for gammas from the even and odd lanes, in logs since both may underflow."""
    from scipy.special import expit

    (g, e), (h, f) = _gamma_parts(bits, a, 0, 2), _gamma_parts(bits, b, 1, 2)
    return expit(np.log(g / h) + (e - f))


def _weibull(bits: Bits, a: Any) -> Array:
    """``(-log(u)) ** (1 / a)``, and 0 where ``a`` is."""
    with np.errstate(divide="ignore", over="ignore"):
        return np.where(bits.xp.equal(a, 0), 0, np.exp(np.log(_exponential(bits, 1.0)) / a))


def _logistic(bits: Bits, loc: Any, scale: Any) -> Array:
    """The quantile of u."""
    u = bits.lane(0)
    return _affine(np.log(u / (1 - u)), loc, scale)


def _student(bits: Bits, df: Any) -> Array:
    """A normal from lane 0, over the root of a gamma from the later lanes, scaled to mean 1."""
    g, e = _gamma_parts(bits, df / 2, 1, 1)
    return _normal(bits) * np.sqrt(df / 2 / g) * np.exp(-e / 2)


def _triangular(bits: Bits, left: Any, mode: Any, right: Any) -> Array:
    """The quantile of u."""
    u, width = bits.lane(0), right - left
    rising, falling = np.sqrt(u * width * (mode - left)), np.sqrt((1 - u) * width * (right - mode))
    return np.where(u * width <= mode - left, left + rising, right - falling)


def _check_triangular(left: Any, mode: Any, right: Any) -> None:
    wrong = np.greater(left, mode) | np.greater(mode, right) | np.equal(left, right)
    _require(~wrong, "left > mode, mode > right or left == right")


def _geometric(bits: Bits, p: Any) -> Array:
    """``ceil(log(u) / log(1 - p))``, kept within the positive integers."""
    with np.errstate(divide="ignore", over="ignore"):
        trials = np.ceil(np.log(bits.lane(0)) / np.log1p(-p))
    return np.clip(trials, 1, _LARGEST_MEAN).astype(np.int64)


def _counts(bits: Bits, mean: Any, small: Any, large: Any, *values: Any) -> Array:
    """Sample with ``small``, or by turns of ``large``, as each element's mean asks."""
    result, few = bits.xp.empty(bits.size, np.int64), bits.xp.full(bits.size, mean < _SMALL_MEAN)
    if (places := np.flatnonzero(few)).size:
        result[places] = _inverted(bits.only(places).lane(0), small, _at(places, values))
    if (places := np.flatnonzero(~few)).size:
        result[places] = _until_accepted(bits.only(places), large, *_at(places, values))
    return result


def _inverted(u: Array, ratio: Callable[..., Any], values: list[Any]) -> Array:
    """Return the least k whose cumulative mass reaches u. ``ratio(k)`` is mass k over mass k - 1."""
    result, places = np.zeros_like(u, np.int64), backend_of(u).xp.arange(u.size)
    mass, k = ratio(0, *values), 0
    while (going := np.flatnonzero(u > mass)).size:
        k += 1
        places, u, mass, *values = _at(going, [places, u - mass, mass, *values])
        mass = mass * ratio(k, *values)
        # Rounding may leave a little of u when the mass has run out.
        result[places] += mass > 0
        u = np.where(mass > 0, u, 0)
    return result


def _log_mass(k: Array, mean: Any) -> Array:
    """Return the log of a Poisson mass, in a form that keeps its digits for huge means."""
    from scipy.special import gammaln, xlog1py

    direct = k * np.log(mean) - mean - gammaln(k + 1)
    stirling = k - mean - xlog1py(k, (k - mean) / mean) - np.log(2 * np.pi * k) / 2 - 1 / (12 * k)
    return np.where(k < 1e4, direct, stirling)


def _poisson(bits: Bits, lam: Any) -> Array:
    """Inversion, or Hörmann's PTRS, whose turn t takes u from lane ``2t`` and v from the next."""

    def attempt(bits: Bits, turn: int, lam: Any) -> tuple[Array, Array]:
        u, v = bits.lane(2 * turn) - 0.5, bits.lane(2 * turn + 1)
        b = 0.931 + 2.53 * np.sqrt(lam)
        a, edge = 0.02483 * b - 0.059, 0.5 - np.abs(u)
        k = np.floor((2 * a / edge + b) * u + lam + 0.43)
        height = v * (1.1239 + 1.1328 / (b - 3.4)) / (a / (edge * edge) + b)
        return k, ~((k >= 0) & (np.log(height) <= _log_mass(k, lam)))

    return _counts(bits, lam, lambda k, lam: lam / k if k else np.exp(-lam), attempt, lam)


def _binomial(bits: Bits, n: Any, p: Any) -> Array:
    """Count the rarer outcome by inversion, or by Hörmann's BTRS with lanes as for ``_poisson``."""

    def ratio(k: int, n: Any, p: Any) -> Any:
        return (n - k + 1) / k * p / (1 - p) if k else np.exp(n * np.log1p(-p))

    def attempt(bits: Bits, turn: int, n: Any, p: Any) -> tuple[Array, Array]:
        def weight(k: Any) -> Any:
            return _log_mass(k, n * p) + _log_mass(n - k, n * (1 - p))

        u, v = bits.lane(2 * turn) - 0.5, bits.lane(2 * turn + 1)
        spread = np.sqrt(n * p * (1 - p))
        b = 1.15 + 2.53 * spread
        a, edge = 0.0248 * b + 0.01 * p - 0.0873, 0.5 - np.abs(u)
        k = np.floor((2 * a / edge + b) * u + n * p + 0.5)
        height = v * (2.83 + 5.1 / b) * spread / (a / (edge * edge) + b)
        fits = np.log(height) <= weight(k) - weight(np.floor((n + 1) * p))
        return k, ~((k >= 0) & (k <= n) & fits)

    rare = np.minimum(p, 1 - p)
    k = _counts(bits, n * rare, ratio, attempt, n * 1.0, rare)
    return np.where(bits.xp.greater(p, 0.5), n - k, k)


def _check_binomial(n: Any, p: Any) -> None:
    _not_negative("n")(n)
    _require((p >= 0) & (p <= 1), "p < 0, p > 1 or p is NaN")


def _log_gamma(bits: Bits, shape: Any) -> Array:
    """The log of a gamma variate, which itself may underflow."""
    g, e = _gamma_parts(bits, shape, 0, 1)
    return np.log(g) + e


def _noncentral_chisquare(bits: Bits, df: Any, nonc: Any) -> Array:
    """Chi-square with ``df + 2k`` degrees, for a Poisson k from group 1. A huge k is normal."""
    mean, more = bits.xp.full(bits.size, nonc / 2), bits.group(1)
    huge = ~(mean < 1e18)
    k = _poisson(more, np.where(huge, 0, mean))
    if huge.any():
        k = np.where(huge, np.sqrt(mean) * (np.sqrt(mean) + _normal(more)), k)
    return _gamma(bits, df / 2 + k, 2.0)


def _noncentral_f(bits: Bits, dfnum: Any, dfden: Any, nonc: Any) -> Array:
    """The ratio of that to a chi-square from group 2, each over its degrees."""
    with np.errstate(over="ignore"):
        inverse = np.exp(-_log_gamma(bits.group(2), dfden / 2)) * (dfden / 2)
    return _noncentral_chisquare(bits, dfnum, nonc) / dfnum * inverse


def _f(bits: Bits, dfnum: Any, dfden: Any) -> Array:
    """The ratio of chi-squares from groups 0 and 1, each over its degrees."""
    logs = _log_gamma(bits, dfnum / 2) - _log_gamma(bits.group(1), dfden / 2)
    with np.errstate(over="ignore"):
        return np.exp(logs) * (dfden / dfnum)


def _each(*checks: Callable[[Any], None]) -> Callable[..., None]:
    """Return the check of several parameters, given one for each."""

    def check(*values: Any) -> None:
        for one, value in zip(checks, values, strict=True):
            one(value)

    return check


def _negative_binomial(bits: Bits, n: Any, p: Any) -> Array:
    """A Poisson count from group 1, whose mean is a gamma variate."""
    return _poisson(bits.group(1), np.minimum(_gamma(bits, n, (1 - p) / p), _LARGEST_MEAN))


def _check_negative_binomial(n: Any, p: Any) -> None:
    _require(np.greater(n, 0), "n <= 0 or n is NaN")
    _require((p > 0) & (p <= 1), "p <= 0, p > 1 or p is NaN")
    _require((1 - p) / p * (n + 10 * np.sqrt(n)) <= _LARGEST_MEAN, "n too large or p too small")


def _vonmises(bits: Bits, mu: Any, kappa: Any) -> Array:
    """Best and Fisher's rejection, with lanes as for ``_poisson``. Normal for a huge ``kappa``."""

    def attempt(bits: Bits, turn: int, kappa: Any) -> tuple[Array, Array]:
        # Their s, as a quotient that neither cancels nor overflows for a small kappa.
        inverse = 2 * kappa / (1 + np.sqrt(1 + 4 * kappa * kappa))
        angle = np.pi * (2 * bits.lane(2 * turn) - 1)
        # The proposal is a wrapped Cauchy, whose half angle has a Cauchy tangent.
        angle = 2 * np.arctan(np.tan(angle / 2) * np.sqrt((1 - inverse) / (1 + inverse)))
        y = (1 + np.sqrt(1 + 4 * kappa * kappa)) / 2 - kappa * np.cos(angle)
        return angle, np.log(y / bits.lane(2 * turn + 1)) + 1 < y

    huge = bits.xp.greater(kappa, 1e6)
    angle = _until_accepted(bits, attempt, np.minimum(kappa, 1e6))
    if huge.any():
        angle = np.where(huge, _normal(bits.group(1)) / np.sqrt(np.maximum(kappa, 1e6)), angle)
    return (angle + mu + np.pi) % (2 * np.pi) - np.pi


def _wald(bits: Bits, mean: Any, scale: Any) -> Array:
    """Michael, Schucany and Haas: a normal gives two roots, and u from lane 1 picks one."""
    y = _normal(bits) ** 2 * (mean / (2 * scale))
    ratio = 1 + y + np.sqrt(y * (y + 2))
    return np.where(bits.lane(1) * (1 + ratio) <= ratio, mean / ratio, mean * ratio)


def _zipf(bits: Bits, a: Any) -> Array:
    """Devroye's rejection, with lanes as for ``_poisson``, among the values that fit int64."""

    def attempt(bits: Bits, turn: int, b: Any) -> tuple[Array, Array]:
        span = np.expm1(-b * np.log(_LARGEST_MEAN))
        k = np.floor(np.exp(np.log1p(bits.lane(2 * turn) * span) / -b))
        height = bits.lane(2 * turn + 1) * k * np.expm1(-b * np.log1p(1 / k))
        return k, (k > _LARGEST_MEAN) | (height < np.expm1(-b * np.log(2)))

    return _until_accepted(bits, attempt, np.minimum(a - 1, 1024)).astype(np.int64)


def _logseries(bits: Bits, p: Any) -> Array:
    """Kemp's: geometric from lane 0, with the chance ``(1 - p) ** u`` from lane 1."""
    return _geometric(bits, np.exp(np.log1p(-p) * bits.lane(1)))


def _hypergeometric(bits: Bits, ngood: Any, nbad: Any, nsample: Any) -> Array:
    """Stadlober's ratio of uniforms, with lanes as for ``_poisson``.

    It counts the rarer kind, in the smaller of the sample and the rest.
    """
    from scipy.special import gammaln

    def attempt(bits: Bits, turn: int, rare: Any, total: Any, n: Any) -> tuple[Array, Array]:
        def weight(k: Any) -> Any:
            others = gammaln(n - k + 1) + gammaln(total - rare - n + k + 1)
            return -(gammaln(k + 1) + gammaln(rare - k + 1) + others)

        u, v, p = bits.lane(2 * turn), bits.lane(2 * turn + 1), rare / np.maximum(total, 1)
        variance = n * p * (1 - p) * (total - n) / np.maximum(total - 1, 1)
        width = np.sqrt(8 / np.e * (variance + 0.5)) + 3 - np.sqrt(12 / np.e)
        k = np.floor(n * p + 0.5 + width * (v - 0.5) / u)
        fits = 2 * np.log(u) <= weight(k) - weight(np.floor((n + 1) * (rare + 1) / (total + 2)))
        return k, ~((k >= 0) & (k <= np.minimum(n, rare)) & fits)

    total = ngood + nbad
    rare, n = np.minimum(ngood, nbad), np.minimum(nsample, total - nsample)
    k = _until_accepted(bits, attempt, rare * 1.0, total * 1.0, n * 1.0).astype(np.int64)
    k = np.where(bits.xp.greater(ngood, nbad), n - k, k)
    return np.where(bits.xp.less(n, nsample), ngood - k, k)


def _check_hypergeometric(ngood: Any, nbad: Any, nsample: Any) -> None:
    for name, value in (("ngood", ngood), ("nbad", nbad)):
        _require((value >= 0) & (value < _LARGEST_URN), f"{name} < 0 or {name} >= {_LARGEST_URN}")
    _require((nsample >= 0) & (nsample <= ngood + nbad), "nsample < 0 or ngood + nbad < nsample")


def _dirichlet(bits: Bits, alpha: Array, k: int) -> Array:
    """Gamma variates over the sum of their row of ``k``. A row of zeros stays so, as in NumPy."""
    if not bits.size:
        return alpha
    logs = _log_gamma(bits, alpha).reshape(-1, k)
    shares = np.exp(logs - np.maximum(logs.max(1, keepdims=True), np.finfo(float).min))
    return shares / np.maximum(shares.sum(1, keepdims=True), 1)


def _shared_out(bits: Bits, n: Any, weights: Array, take: Callable[..., Array]) -> Array:
    """Share counts among each row of weights, by halving ranges whose lengths are powers of two.

    ``take(bits, left, right, n)`` gives a left half's count, from the lanes of the right half's
    first element.
    """
    xp, (rows, k) = bits.xp, weights.shape
    sums = [np.concatenate([weights, xp.zeros((rows, 2 ** (k - 1).bit_length() - k), int)], 1)]
    while sums[-1].shape[1] > 1:
        sums.append(sums[-1][:, ::2] + sums[-1][:, 1::2])
    counts = xp.zeros(sums[0].shape, np.int64)
    counts[:, 0] = n[::k] if np.ndim(n) else n
    for level in reversed(range(len(sums) - 1)):
        half = 2**level
        places = xp.arange(0, rows * k, k)[:, None] + xp.arange(half, k, 2 * half)
        pairs = places.shape[1]
        left, right = (counts[:, first :: 2 * half][:, :pairs] for first in (0, half))
        sides = (sums[level][:, first::2][:, :pairs].ravel() for first in (0, 1))
        taken = take(bits.only(places.ravel()), *sides, left.ravel()).reshape(left.shape)
        right[...] = left - taken
        left[...] = taken
    return counts[:, :k]


def _multinomial(bits: Bits, n: Any, pvals: Array, k: int) -> Array:
    """Binomial halves. The last outcome has whatever chance the others leave."""

    def take(bits: Bits, left: Array, right: Array, n: Array) -> Array:
        return _binomial(bits, n, left / np.where(left > 0, left + right, 1))

    chances = pvals.reshape(-1, k).copy()
    chances[:, -1] = np.maximum(1 - chances[:, :-1].sum(1), 0)
    return _shared_out(bits, n, chances, take)


def _check_multinomial(n: Any, pvals: Array, k: int) -> None:
    _not_negative("n")(n)
    _require((pvals >= 0) & (pvals <= 1), "pvals < 0, pvals > 1 or pvals contains NaNs")
    _require(pvals[..., :-1].sum(-1) <= 1 + 1e-12, "sum(pvals[:-1]) > 1.0")


def _urn(bits: Bits, colors: Array, nsample: int, k: int) -> Array:
    """Hypergeometric halves."""
    if not bits.size:
        return colors
    return _shared_out(bits, nsample, colors.reshape(-1, k), _hypergeometric)


def _check_urn(colors: Array, nsample: int, k: int) -> None:
    fits = np.all(colors >= 0) and colors.sum(dtype=float) < _LARGEST_URN
    _require(fits, f"colors < 0 or sum(colors) >= {_LARGEST_URN}")
    _require(0 <= nsample <= int(colors.sum()), "nsample < 0 or nsample > sum(colors)")


def _as_word(value: Any) -> Array:
    """Return integers modulo ``2**64``."""
    return np.uint64(value % 2**64) if isinstance(value, int) else value.astype(np.uint64)


def _integers(bits: Bits, low: Any, high: Any, endpoint: bool, *limits: int) -> Array:
    """``low + w % width``, where turn t takes w from lane t, and rejects ``w < 2**64 % width``."""

    def attempt(bits: Bits, turn: int, width: Any) -> tuple[Array, Array]:
        w = bits.lane(turn, "word")
        return w - w // width * width, w < -width % width  # A width of 0 stands for 2**64.

    with np.errstate(over="ignore"):
        width = _as_word(high) - _as_word(low) + np.uint64(endpoint)
    values = _until_accepted(bits, attempt, width)
    values += _as_word(low)
    return values


def _less(a: Any, b: Any) -> Any:
    """Compare integers. Unlike NumPy, CuPy takes no Python integer beyond an array's dtype."""
    if isinstance(a, int) == isinstance(b, int):
        return np.bool(a < b) if isinstance(a, int) else a < b
    number, array = (a, b) if isinstance(a, int) else (b, a)
    if np.iinfo(array.dtype).min <= number <= np.iinfo(array.dtype).max:
        number = array.dtype.type(number)
        return number < array if array is b else array < number
    return np.full_like(array, (number < 0) == (array is b), bool)


def _check_integers(low: Any, high: Any, endpoint: bool, least: int, most: int) -> None:
    _require(~_less(low, least), f"low is out of bounds for the dtype, which starts at {least}")
    _require(
        ~_less(most + 1 - endpoint, high),
        f"high is out of bounds for the dtype, which ends at {most}",
    )
    ordered = ~_less(high, low) if endpoint else _less(low, high)
    _require(ordered, "low > high" if endpoint else "low >= high")


def _distinct(bits: Bits, high: int) -> Array:
    """The first distinct values among the draw's integers below ``high``. Only for a whole tensor."""
    length = bits.size
    while True:
        length *= 2
        values = _integers(bits._replace(length=length), 0, high, False)
        firsts = np.sort(np.unique(values, return_index=True)[1])
        if len(firsts) >= bits.size:
            return values[firsts[: bits.size]]


WORDS = Sampler(lambda bits: bits.lane(0, "word"))
SINGLE = Sampler(lambda bits: bits.lane(0, "single"))
DOUBLE = Sampler(lambda bits: bits.lane(0, "double"))
UNIFORM = Sampler(
    lambda bits, low, high: _affine(bits.lane(0, "double"), low, high - low), _check_uniform
)
STANDARD_NORMAL = Sampler(_normal)
NORMAL = Sampler(
    lambda bits, loc, scale: _affine(_normal(bits), loc, scale), _not_negative("scale")
)
LOGNORMAL = Sampler(lambda *args: np.exp(NORMAL.sample(*args)), _not_negative("sigma"))
EXPONENTIAL = Sampler(_exponential, _not_negative("scale"))
LAPLACE = Sampler(_laplace, _not_negative("scale"))
GAMMA = Sampler(_gamma, _check_gamma)
CHISQUARE = Sampler(lambda bits, df: _gamma(bits, df / 2, 2.0), _positive("df"))
RAYLEIGH = Sampler(
    lambda bits, scale: np.sqrt(_exponential(bits, 2.0)) * scale, _not_negative("scale")
)
WEIBULL = Sampler(_weibull, _not_negative("a"))
PARETO = Sampler(lambda bits, a: np.expm1(_exponential(bits, 1.0) / a), _positive("a"))
GUMBEL = Sampler(
    lambda bits, loc, scale: loc - np.log(_exponential(bits, 1.0)) * scale, _not_negative("scale")
)
LOGISTIC = Sampler(_logistic, _not_negative("scale"))
CAUCHY = Sampler(lambda bits: np.tan(np.pi * (bits.lane(0) - 0.5)))
T = Sampler(_student, _positive("df"))
TRIANGULAR = Sampler(_triangular, _check_triangular)
GEOMETRIC = Sampler(_geometric, lambda p: _require((p > 0) & (p <= 1), "p <= 0, p > 1 or p is NaN"))
BETA = Sampler(_beta, lambda a, b: _require(~np.less_equal(np.fmin(a, b), 0), "a <= 0 or b <= 0"))
POISSON = Sampler(
    _poisson,
    lambda lam: _require((lam >= 0) & (lam <= _LARGEST_MEAN), "lam < 0, too large or NaN"),
)
BINOMIAL = Sampler(_binomial, _check_binomial)
F = Sampler(_f, _each(_positive("dfnum"), _positive("dfden")))
NONCENTRAL_CHISQUARE = Sampler(_noncentral_chisquare, _each(_positive("df"), _not_negative("nonc")))
NONCENTRAL_F = Sampler(
    _noncentral_f, _each(_positive("dfnum"), _positive("dfden"), _not_negative("nonc"))
)
NEGATIVE_BINOMIAL = Sampler(_negative_binomial, _check_negative_binomial)
POWER = Sampler(lambda bits, a: np.exp(np.log(bits.lane(0)) / a), _positive("a"))
VONMISES = Sampler(_vonmises, _not_negative("kappa"))
WALD = Sampler(_wald, _each(_positive("mean"), _positive("scale")))
ZIPF = Sampler(_zipf, lambda a: _require(np.greater(a, 1), "a <= 1 or a is NaN"))
LOGSERIES = Sampler(_logseries, lambda p: _require((p >= 0) & (p < 1), "p < 0, p >= 1 or p is NaN"))
HYPERGEOMETRIC = Sampler(_hypergeometric, _check_hypergeometric)
DIRICHLET = Sampler(_dirichlet, lambda alpha, k: _not_negative("alpha")(alpha))
MULTINOMIAL = Sampler(_multinomial, _check_multinomial)
MULTIVARIATE_HYPERGEOMETRIC = Sampler(_urn, _check_urn)
INTEGERS = Sampler(_integers, _check_integers)
DISTINCT = Sampler(_distinct)


def _again(sampler: Sampler, ticket: Any, spec: Any, *parameters: Any) -> Any:
    """Repeat a draw with other parameters. A gradient holds its bits fixed, and so needs no copy of them."""
    return apply(DRAW, ticket, *parameters, sampler=sampler, spec=spec)


for _sampler in (NORMAL, LAPLACE):
    DRAW.differentiate(
        case={"sampler": _sampler},
        a=lambda g: g,
        b=lambda g, sampler, ticket, spec: g * _again(sampler, ticket, spec, 0.0, 1.0),
    )
DRAW.differentiate(
    case={"sampler": UNIFORM},
    a=lambda g, ticket, spec: g * (1 - _again(DOUBLE, ticket, spec)),
    b=lambda g, ticket, spec: g * _again(DOUBLE, ticket, spec),
)
DRAW.differentiate(
    case={"sampler": LOGNORMAL},
    a=lambda g, out: g * out,
    b=lambda g, out, ticket, spec: g * out * _again(STANDARD_NORMAL, ticket, spec),
)
DRAW.differentiate(
    case={"sampler": EXPONENTIAL},
    a=lambda g, ticket, spec: g * _again(EXPONENTIAL, ticket, spec, 1.0),
)
DRAW.differentiate(
    case={"sampler": GAMMA}, b=lambda g, a, ticket, spec: g * _again(GAMMA, ticket, spec, a, 1.0)
)
