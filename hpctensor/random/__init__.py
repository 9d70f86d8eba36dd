"""Random tensors whose values depend on the seed alone, never on the layout or the number of ranks.

``default_rng`` is the way in. The other functions are NumPy's older interface, on one global
generator. The streams are not NumPy's: ``hpctensor.random.stream`` defines them.
"""

from numpy.random import SeedSequence

from hpctensor.random.generator import Generator, default_rng
from hpctensor.random.legacy import GLOBAL as _GLOBAL
from hpctensor.random.legacy import RandomState

__all__ = [
    "Generator", "RandomState", "SeedSequence", "beta", "binomial", "chisquare", "choice",
    "default_rng", "exponential", "gamma", "geometric", "get_state", "gumbel", "laplace",
    "logistic", "lognormal", "multivariate_normal", "normal", "pareto", "permutation", "poisson",
    "rand", "randint", "randn", "random", "random_sample", "rayleigh", "seed", "set_state",
    "shuffle", "standard_cauchy", "standard_exponential", "standard_gamma", "standard_normal",
    "standard_t", "triangular", "uniform", "weibull",
]  # fmt: skip

beta = _GLOBAL.beta
binomial = _GLOBAL.binomial
chisquare = _GLOBAL.chisquare
choice = _GLOBAL.choice
exponential = _GLOBAL.exponential
gamma = _GLOBAL.gamma
geometric = _GLOBAL.geometric
get_state = _GLOBAL.get_state
gumbel = _GLOBAL.gumbel
laplace = _GLOBAL.laplace
logistic = _GLOBAL.logistic
lognormal = _GLOBAL.lognormal
multivariate_normal = _GLOBAL.multivariate_normal
normal = _GLOBAL.normal
pareto = _GLOBAL.pareto
permutation = _GLOBAL.permutation
poisson = _GLOBAL.poisson
rand = _GLOBAL.rand
randint = _GLOBAL.randint
randn = _GLOBAL.randn
random = _GLOBAL.random
random_sample = _GLOBAL.random_sample
rayleigh = _GLOBAL.rayleigh
seed = _GLOBAL.seed
set_state = _GLOBAL.set_state
shuffle = _GLOBAL.shuffle
standard_cauchy = _GLOBAL.standard_cauchy
standard_exponential = _GLOBAL.standard_exponential
standard_gamma = _GLOBAL.standard_gamma
standard_normal = _GLOBAL.standard_normal
standard_t = _GLOBAL.standard_t
triangular = _GLOBAL.triangular
uniform = _GLOBAL.uniform
weibull = _GLOBAL.weibull
