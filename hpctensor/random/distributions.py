"""The less common distributions of a generator."""

from typing import Any

from hpctensor.core.tensor import DTensor
from hpctensor.random import samplers
from hpctensor.random.choices import Picks
from hpctensor.random.source import home, parameter
from hpctensor.random.stream import Sampler


class Laws(Picks):
    """The methods of a generator that are one draw with real parameters."""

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
