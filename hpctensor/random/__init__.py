"""Random tensors whose values depend on the seed alone, never on the layout or the number of ranks.

``default_rng`` is the way in. The other functions are NumPy's older interface, on one global
generator. The streams are not NumPy's: ``hpctensor.random.stream`` defines them.
"""

from hpctensor.random.generator import Generator, default_rng
from hpctensor.random.legacy import GLOBAL as _GLOBAL
from hpctensor.random.legacy import RandomState

__all__ = [
    "Generator", "RandomState", "beta", "binomial", "chisquare", "choice", "default_rng",
    "exponential", "gamma", "get_state", "laplace", "lognormal", "multivariate_normal", "normal",
    "permutation", "poisson", "rand", "randint", "randn", "random", "random_sample", "seed",
    "set_state", "shuffle", "standard_exponential", "standard_normal", "uniform",
]  # fmt: skip

beta = _GLOBAL.beta
binomial = _GLOBAL.binomial
chisquare = _GLOBAL.chisquare
choice = _GLOBAL.choice
exponential = _GLOBAL.exponential
gamma = _GLOBAL.gamma
get_state = _GLOBAL.get_state
laplace = _GLOBAL.laplace
lognormal = _GLOBAL.lognormal
multivariate_normal = _GLOBAL.multivariate_normal
normal = _GLOBAL.normal
permutation = _GLOBAL.permutation
poisson = _GLOBAL.poisson
rand = _GLOBAL.rand
randint = _GLOBAL.randint
randn = _GLOBAL.randn
random = _GLOBAL.random
random_sample = _GLOBAL.random_sample
seed = _GLOBAL.seed
set_state = _GLOBAL.set_state
shuffle = _GLOBAL.shuffle
standard_exponential = _GLOBAL.standard_exponential
standard_normal = _GLOBAL.standard_normal
uniform = _GLOBAL.uniform
