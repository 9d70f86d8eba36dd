"""The less common distributions of a generator."""

import builtins
import operator
from typing import Any

import numpy as np

from hpctensor.comm.mesh import ProcessMesh
from hpctensor.core.distribute import layout_for
from hpctensor.core.operands import as_tensor
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec, as_shape
from hpctensor.layout.split import Split
from hpctensor.random import samplers
from hpctensor.random.choices import Picks
from hpctensor.random.source import count, home, parameter
from hpctensor.random.stream import Sampler
from hpctensor.sharding.rule import broadcast_shape


class Laws(Picks):
    """The methods of a generator that are one draw from a sampler."""

    def _sample(
        self,
        sampler: Sampler,
        given: tuple[Any, ...],
        size: Any,
        mesh: Any,
        placements: Any,
        dtype: Any = float,
    ) -> DTensor:
        mesh = home(mesh, placements, *given)
        values = tuple(parameter(value, float, mesh) for value in given)
        return self._draw(sampler, values, size, dtype, mesh, placements)

    def rayleigh(
        self, scale: Any = 1.0, size: Any = None, *, mesh: Any = None, placements: Any = None
    ) -> DTensor:
        """Return Rayleigh values. Only array parameters communicate."""
        return self._sample(samplers.RAYLEIGH, (scale,), size, mesh, placements)

    def weibull(
        self, a: Any, size: Any = None, *, mesh: Any = None, placements: Any = None
    ) -> DTensor:
        """Return Weibull values. Only array parameters communicate."""
        return self._sample(samplers.WEIBULL, (a,), size, mesh, placements)

    def pareto(
        self, a: Any, size: Any = None, *, mesh: Any = None, placements: Any = None
    ) -> DTensor:
        """Return Lomax values. Only array parameters communicate."""
        return self._sample(samplers.PARETO, (a,), size, mesh, placements)

    def gumbel(
        self,
        loc: Any = 0.0,
        scale: Any = 1.0,
        size: Any = None,
        *,
        mesh: Any = None,
        placements: Any = None,
    ) -> DTensor:
        """Return Gumbel values. Only array parameters communicate."""
        return self._sample(samplers.GUMBEL, (loc, scale), size, mesh, placements)

    def logistic(
        self,
        loc: Any = 0.0,
        scale: Any = 1.0,
        size: Any = None,
        *,
        mesh: Any = None,
        placements: Any = None,
    ) -> DTensor:
        """Return logistic values. Only array parameters communicate."""
        return self._sample(samplers.LOGISTIC, (loc, scale), size, mesh, placements)

    def standard_cauchy(
        self, size: Any = None, *, mesh: Any = None, placements: Any = None
    ) -> DTensor:
        """Return standard Cauchy values. Nothing communicates."""
        return self._sample(samplers.CAUCHY, (), size, mesh, placements)

    def standard_t(
        self, df: Any, size: Any = None, *, mesh: Any = None, placements: Any = None
    ) -> DTensor:
        """Return values of Student's t. Only array parameters communicate."""
        return self._sample(samplers.T, (df,), size, mesh, placements)

    def triangular(
        self,
        left: Any,
        mode: Any,
        right: Any,
        size: Any = None,
        *,
        mesh: Any = None,
        placements: Any = None,
    ) -> DTensor:
        """Return values from a triangular density. Only array parameters communicate."""
        return self._sample(samplers.TRIANGULAR, (left, mode, right), size, mesh, placements)

    def geometric(
        self, p: Any, size: Any = None, *, mesh: Any = None, placements: Any = None
    ) -> DTensor:
        """Return the trials up to the first success. Only array parameters communicate."""
        return self._sample(samplers.GEOMETRIC, (p,), size, mesh, placements, int)

    def f(
        self, dfnum: Any, dfden: Any, size: Any = None, *, mesh: Any = None, placements: Any = None
    ) -> DTensor:
        """Return values of Fisher's F. Only array parameters communicate."""
        return self._sample(samplers.F, (dfnum, dfden), size, mesh, placements)

    def noncentral_chisquare(
        self, df: Any, nonc: Any, size: Any = None, *, mesh: Any = None, placements: Any = None
    ) -> DTensor:
        """Return noncentral chi-square values. Only array parameters communicate."""
        return self._sample(samplers.NONCENTRAL_CHISQUARE, (df, nonc), size, mesh, placements)

    def noncentral_f(
        self,
        dfnum: Any,
        dfden: Any,
        nonc: Any,
        size: Any = None,
        *,
        mesh: Any = None,
        placements: Any = None,
    ) -> DTensor:
        """Return noncentral F values. Only array parameters communicate."""
        return self._sample(samplers.NONCENTRAL_F, (dfnum, dfden, nonc), size, mesh, placements)

    def power(
        self, a: Any, size: Any = None, *, mesh: Any = None, placements: Any = None
    ) -> DTensor:
        """Return values with density ``a * x**(a - 1)`` on ``[0, 1]``. Only array parameters communicate."""
        return self._sample(samplers.POWER, (a,), size, mesh, placements)

    def vonmises(
        self, mu: Any, kappa: Any, size: Any = None, *, mesh: Any = None, placements: Any = None
    ) -> DTensor:
        """Return von Mises angles in ``[-pi, pi]``. Only array parameters communicate."""
        return self._sample(samplers.VONMISES, (mu, kappa), size, mesh, placements)

    def wald(
        self, mean: Any, scale: Any, size: Any = None, *, mesh: Any = None, placements: Any = None
    ) -> DTensor:
        """Return inverse Gaussian values. Only array parameters communicate."""
        return self._sample(samplers.WALD, (mean, scale), size, mesh, placements)

    def negative_binomial(
        self, n: Any, p: Any, size: Any = None, *, mesh: Any = None, placements: Any = None
    ) -> DTensor:
        """Return the failures before ``n`` successes. Only array parameters communicate."""
        return self._sample(samplers.NEGATIVE_BINOMIAL, (n, p), size, mesh, placements, int)

    def zipf(
        self, a: Any, size: Any = None, *, mesh: Any = None, placements: Any = None
    ) -> DTensor:
        """Return values of the zeta distribution. Only array parameters communicate."""
        return self._sample(samplers.ZIPF, (a,), size, mesh, placements, int)

    def logseries(
        self, p: Any, size: Any = None, *, mesh: Any = None, placements: Any = None
    ) -> DTensor:
        """Return values of the logarithmic series. Only array parameters communicate."""
        return self._sample(samplers.LOGSERIES, (p,), size, mesh, placements, int)

    def hypergeometric(
        self,
        ngood: Any,
        nbad: Any,
        nsample: Any,
        size: Any = None,
        *,
        mesh: Any = None,
        placements: Any = None,
    ) -> DTensor:
        """Return the good items in a sample without replacement. Only array parameters communicate."""
        mesh = home(mesh, placements, ngood, nbad, nsample)
        values = tuple(count(value, mesh) for value in (ngood, nbad, nsample))
        return self._draw(samplers.HYPERGEOMETRIC, values, size, int, mesh, placements)

    def _vectors(
        self, sampler: Sampler, values: tuple[Any, ...], size: Any, dtype: Any, placements: Any
    ) -> DTensor:
        """Draw vectors along a last dim, each whole on one rank. Their length is the last parameter."""
        tensors = [x for x in values if isinstance(x, DTensor)]
        *batch, k = broadcast_shape([x.shape for x in tensors])
        mesh = tensors[0].mesh
        rows = DTensorSpec(mesh, None, batch if size is None else size, dtype)
        spec = wanted = rows.replace(splits=(*rows.splits, Split.whole(k)))
        if placements is not None:
            wanted = layout_for(mesh, placements, spec.shape, dtype)
            spec = spec if wanted.splits[-1].axes else wanted
        made = self._draw(sampler, (*values, k), spec.shape, dtype, mesh, spec)
        return made if spec is wanted else made.reshard(wanted)

    def dirichlet(
        self, alpha: Any, size: Any = None, *, mesh: Any = None, placements: Any = None
    ) -> DTensor:
        """Return Dirichlet vectors, along a last dim. Every rank assembles ``alpha``."""
        alpha = _vector(alpha, float, home(mesh, placements, alpha), "dirichlet: alpha")
        return self._vectors(samplers.DIRICHLET, (alpha,), size, float, placements)

    def multinomial(
        self, n: Any, pvals: Any, size: Any = None, *, mesh: Any = None, placements: Any = None
    ) -> DTensor:
        """Return how often each outcome comes in ``n`` trials, along a last dim that each rank assembles."""
        mesh = home(mesh, placements, n, pvals)
        n, pvals = count(n, mesh), parameter(pvals, float, mesh)
        if not np.ndim(pvals) or not pvals.shape[-1]:
            raise ValueError("multinomial: pvals must have a last dim, which must not be empty")
        n = n[..., None] if isinstance(n, DTensor) else n
        return self._vectors(samplers.MULTINOMIAL, (n, pvals), size, int, placements)

    def multivariate_hypergeometric(
        self,
        colors: Any,
        nsample: int,
        size: Any = None,
        method: str = "marginals",
        *,
        mesh: Any = None,
        placements: Any = None,
    ) -> DTensor:
        """Return the items of each color in a sample without replacement. Every rank assembles ``colors``."""
        name = "multivariate_hypergeometric"
        colors = as_tensor(colors, mesh := home(mesh, placements, colors))
        if method not in ("marginals", "count"):
            raise ValueError(f"{name}: method must be 'marginals' or 'count', not {method!r}")
        if (colors.size and colors.dtype.kind not in "iu") or not hasattr(nsample, "__index__"):
            raise ValueError(f"{name}: colors and nsample must be integers")
        values = _vector(colors.astype(int), int, mesh, f"{name}: colors"), operator.index(nsample)
        return self._vectors(samplers.MULTIVARIATE_HYPERGEOMETRIC, values, size, int, placements)

    def bytes(self, length: int) -> builtins.bytes:
        """Return random bytes, the same on every rank: one draw's words. Nothing communicates."""
        (length,), mesh = as_shape(length), home(None, None)
        spec = DTensorSpec.replicated(mesh, (-(-length // 8),), np.uint64)
        words = self._draw(samplers.WORDS, (), None, np.uint64, mesh, spec).numpy()
        return builtins.bytes(words.astype("<u8"))[:length]


def _vector(value: Any, dtype: Any, mesh: ProcessMesh, name: str) -> Any:
    if np.ndim(vector := parameter(value, dtype, mesh)) != 1:
        raise ValueError(f"{name} must have one dim, not shape {np.shape(vector)}")
    return vector
