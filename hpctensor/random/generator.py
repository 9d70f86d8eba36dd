"""Generator: NumPy's methods for drawing from distributions."""

import warnings
from typing import Any, Self

import numpy as np

from hpctensor.autograd.custom_gradients import without_gradient
from hpctensor.core.op import gathers, warn_of_gather
from hpctensor.core.operands import as_tensor, first_tensor
from hpctensor.core.state import user_frame
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec, as_shape
from hpctensor.ops.elementwise.ufunc import deliver, output
from hpctensor.random import samplers
from hpctensor.random.distributions import Laws
from hpctensor.random.source import count, home, parameter
from hpctensor.random.stream import Sampler
from hpctensor_kernels.dtypes import FLOAT32, accumulator, is_half, parse_dtype


class Generator(Laws):
    """A source of random tensors, which are the same for any layout and any number of ranks.
    Its methods communicate as the functions of the same names do.

    Every rank must make the same calls, and each call is one draw. ``size=None`` gives a scalar, or
    the shape that the parameters broadcast to. ``mesh`` and ``placements`` are as for ``zeros``; by
    default, a result takes the layout of a sharded parameter of its shape.

    Each rank makes only its own block. Array parameters move to the result's layout, and the ranks
    then agree that they are valid; otherwise nothing communicates.

    Parameters
    ----------
    seed : int, sequence of int, SeedSequence or BitGenerator, optional
        Without one, the ranks of the default mesh agree on a fresh key, which is collective. So is
        taking the key from one of NumPy's bit generators, which has no other use.
    """

    def __init__(self, seed: Any = None) -> None:
        super().__init__()
        self._seed(seed)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(Philox4x32-10)"

    @property
    def bit_generator(self) -> Self:
        """The generator itself, which has the ``state`` and ``spawn`` of a bit generator."""
        return self

    def _standard(
        self,
        name: str,
        sampler: Sampler,
        given: tuple[Any, ...],
        size: Any,
        dtype: Any,
        out: Any,
        mesh: Any,
        placements: Any,
    ) -> DTensor:
        if (dtype := parse_dtype(dtype)) not in (np.float32, np.float64) and not is_half(dtype):
            raise TypeError(f"{name}: dtype must be float32, float64 or a half type, not {dtype}")
        if out is not None:
            placements = output(out, name).spec.replace(partial=())
            if out.dtype != dtype:
                raise TypeError(f"{name}: out has dtype {out.dtype}, but dtype is {dtype}")
        drawn = self._draw(sampler, given, size, accumulator(dtype), mesh, placements)
        if is_half(dtype) and name == "random":  # Rounding to the nearest could give 1.
            steps = 2 / float(np.finfo(dtype).eps)
            drawn = np.floor(drawn * steps) / steps
        return deliver(drawn.astype(dtype, copy=False), out, name)

    def random(
        self,
        size: Any = None,
        dtype: Any = float,
        out: Any = None,
        *,
        mesh: Any = None,
        placements: Any = None,
    ) -> DTensor:
        """Return uniform floats in ``[0, 1)``. Nothing communicates."""
        sampler = samplers.SINGLE if accumulator(parse_dtype(dtype)) == FLOAT32 else samplers.DOUBLE
        return self._standard("random", sampler, (), size, dtype, out, mesh, placements)

    def standard_normal(
        self,
        size: Any = None,
        dtype: Any = float,
        out: Any = None,
        *,
        mesh: Any = None,
        placements: Any = None,
    ) -> DTensor:
        """Return normal values with mean 0 and variance 1. Nothing communicates."""
        sampler = samplers.STANDARD_NORMAL
        return self._standard("standard_normal", sampler, (), size, dtype, out, mesh, placements)

    def standard_exponential(
        self,
        size: Any = None,
        dtype: Any = float,
        method: str = "zig",
        out: Any = None,
        *,
        mesh: Any = None,
        placements: Any = None,
    ) -> DTensor:
        """Return exponential values with mean 1, whatever the ``method``. Nothing communicates."""
        name, sampler = "standard_exponential", samplers.EXPONENTIAL
        return self._standard(name, sampler, (1.0,), size, dtype, out, mesh, placements)

    def standard_gamma(
        self,
        shape: Any,
        size: Any = None,
        dtype: Any = float,
        out: Any = None,
        *,
        mesh: Any = None,
        placements: Any = None,
    ) -> DTensor:
        """Return gamma-distributed values with scale 1. Only array parameters communicate."""
        mesh = home(mesh, placements, shape, out)
        given = parameter(shape, float, mesh), 1.0
        return self._standard(
            "standard_gamma", samplers.GAMMA, given, size, dtype, out, mesh, placements
        )

    def uniform(
        self,
        low: Any = 0.0,
        high: Any = 1.0,
        size: Any = None,
        *,
        mesh: Any = None,
        placements: Any = None,
    ) -> DTensor:
        """Return uniform floats in ``[low, high)``. Only array parameters communicate."""
        return self._sample(samplers.UNIFORM, (low, high), size, mesh, placements)

    def normal(
        self,
        loc: Any = 0.0,
        scale: Any = 1.0,
        size: Any = None,
        *,
        mesh: Any = None,
        placements: Any = None,
    ) -> DTensor:
        """Return normal values. Only array parameters communicate."""
        return self._sample(samplers.NORMAL, (loc, scale), size, mesh, placements)

    def lognormal(
        self,
        mean: Any = 0.0,
        sigma: Any = 1.0,
        size: Any = None,
        *,
        mesh: Any = None,
        placements: Any = None,
    ) -> DTensor:
        """Return values whose logarithm is normal. Only array parameters communicate."""
        return self._sample(samplers.LOGNORMAL, (mean, sigma), size, mesh, placements)

    def exponential(
        self, scale: Any = 1.0, size: Any = None, *, mesh: Any = None, placements: Any = None
    ) -> DTensor:
        """Return exponential values with mean ``scale``. Only array parameters communicate."""
        return self._sample(samplers.EXPONENTIAL, (scale,), size, mesh, placements)

    def laplace(
        self,
        loc: Any = 0.0,
        scale: Any = 1.0,
        size: Any = None,
        *,
        mesh: Any = None,
        placements: Any = None,
    ) -> DTensor:
        """Return double exponential values. Only array parameters communicate."""
        return self._sample(samplers.LAPLACE, (loc, scale), size, mesh, placements)

    def gamma(
        self,
        shape: Any,
        scale: Any = 1.0,
        size: Any = None,
        *,
        mesh: Any = None,
        placements: Any = None,
    ) -> DTensor:
        """Return gamma-distributed values. Only array parameters communicate."""
        return self._sample(samplers.GAMMA, (shape, scale), size, mesh, placements)

    def beta(
        self, a: Any, b: Any, size: Any = None, *, mesh: Any = None, placements: Any = None
    ) -> DTensor:
        """Return beta-distributed values. Only array parameters communicate."""
        return self._sample(samplers.BETA, (a, b), size, mesh, placements)

    def chisquare(
        self, df: Any, size: Any = None, *, mesh: Any = None, placements: Any = None
    ) -> DTensor:
        """Return chi-square values. Only array parameters communicate."""
        return self._sample(samplers.CHISQUARE, (df,), size, mesh, placements)

    def poisson(
        self, lam: Any = 1.0, size: Any = None, *, mesh: Any = None, placements: Any = None
    ) -> DTensor:
        """Return Poisson counts with mean ``lam``. Only array parameters communicate."""
        return self._sample(samplers.POISSON, (lam,), size, mesh, placements, int)

    def binomial(
        self, n: Any, p: Any, size: Any = None, *, mesh: Any = None, placements: Any = None
    ) -> DTensor:
        """Return the successes in ``n`` trials. Only array parameters communicate."""
        mesh = home(mesh, placements, n, p)
        values = count(n, mesh), parameter(p, float, mesh)
        return self._draw(samplers.BINOMIAL, values, size, int, mesh, placements)

    def integers(
        self,
        low: Any,
        high: Any = None,
        size: Any = None,
        dtype: Any = int,
        endpoint: bool = False,
        *,
        mesh: Any = None,
        placements: Any = None,
    ) -> DTensor:
        """Return uniform integers in ``[low, high)``, or ``[0, low)``. Only array bounds communicate."""
        if (dtype := parse_dtype(dtype)).kind not in "biu":
            raise TypeError(f"integers: dtype must be an integer or bool, not {dtype}")
        limits = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        mesh = home(mesh, placements, low, high)
        bounds = [parameter(x, None, mesh) for x in ((0, low) if high is None else (low, high))]
        if size is not None and 0 in as_shape(size) and all(isinstance(x, int) for x in bounds):
            bounds = [0, 1]  # NumPy accepts an empty range when nothing is drawn from it.
        values = *bounds, bool(endpoint), *limits
        return self._draw(samplers.INTEGERS, values, size, dtype, mesh, placements)

    def multivariate_normal(
        self,
        mean: Any,
        cov: Any,
        size: Any = None,
        check_valid: str = "warn",
        tol: float = 1e-8,
        *,
        method: str = "svd",
        mesh: Any = None,
        placements: Any = None,
    ) -> DTensor:
        """Return normal vectors, along a last dim. Every rank assembles ``cov`` and factors it.

        The values are ``mean + z @ factor.T`` for standard normal ``z``, so layouts agree up to rounding.
        """
        mesh = home(mesh, placements, mean, cov)
        mean = as_tensor(mean, mesh)
        if isinstance(cov, DTensor) and gathers(
            cov.spec, DTensorSpec.replicated(mesh, cov.shape, cov.dtype)
        ):
            warn_of_gather("multivariate_normal", cov.spec)
        given, cov = (
            cov,
            np.asarray(cov) if first_tensor(cov) is None else as_tensor(cov, mesh).numpy(),
        )
        if "c" in (mean.dtype.kind, cov.dtype.kind):
            raise TypeError("multivariate_normal: mean and cov must not be complex")
        if mean.ndim != 1 or cov.shape != mean.shape * 2:
            raise ValueError(
                f"multivariate_normal: mean and cov must have shapes (n,) and (n, n), not {mean.shape} "
                f"and {cov.shape}"
            )
        factor = _factor(cov.astype(float), method, check_valid, tol)
        shape = (*(() if size is None else as_shape(size)), len(cov))
        z = self.standard_normal(shape, mesh=mesh)
        message = "multivariate_normal has no gradient with respect to cov"
        values: DTensor = without_gradient(message, z @ factor.T, given) + mean.astype(float)
        return values.reshard(placements)


def _factor(cov: Any, method: str, check_valid: str, tol: float) -> Any:
    """Return a matrix whose product with its transpose is ``cov``."""
    if method not in ("svd", "eigh", "cholesky") or check_valid not in ("warn", "raise", "ignore"):
        raise ValueError(
            "multivariate_normal: method must be 'svd', 'eigh' or 'cholesky', and check_valid "
            f"'warn', 'raise' or 'ignore', not {method!r} and {check_valid!r}"
        )
    if method == "cholesky":
        return np.linalg.cholesky(cov)
    # The symmetric root is unique, where eigenvectors differ between builds of LAPACK.
    values, vectors = np.linalg.eigh(cov)
    factor = vectors * np.sqrt(abs(values)) @ vectors.T
    if check_valid != "ignore" and not np.allclose(factor @ factor.T, cov, tol, tol):
        message = "multivariate_normal: covariance is not symmetric positive-semidefinite"
        if check_valid == "raise":
            raise ValueError(message)
        warnings.warn(message, RuntimeWarning, stacklevel=user_frame()[1])
    return factor


def default_rng(seed: Any = None) -> Generator:
    """Return a new generator, or ``seed`` if that is one. Collective only without a seed."""
    return seed if isinstance(seed, Generator) else Generator(seed)
