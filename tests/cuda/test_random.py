"""Every sampler makes the CPU's values on the GPU, from scalars, 0-d arrays and whole ones."""

import numpy as np
import pytest

from hpctensor.random import samplers
from hpctensor.random.stream import Bits, Sampler, Ticket
from hpctensor_kernels import cpu, cuda
from tests.random.test_distributions import ROWS

STARTS, LENGTH = np.array([5, 2**40 + 2]), 150
CASES = [(name, parameters) for name, parameters, *_ in ROWS]
CASES += [
    ("WORDS", ()),
    ("DOUBLE", ()),
    ("STANDARD_NORMAL", ()),
    ("INTEGERS", (0, 2**64 - 1, True)),
]
#: Those that draw vectors, with the parameters of 100 vectors of 3.
VECTORS = {
    "DIRICHLET": lambda rows: (rows([0.3, 1.0, 4.0]), 3),
    "MULTINOMIAL": lambda rows: (40, rows([0.2, 0.5, 0.3]), 3),
    "MULTIVARIATE_HYPERGEOMETRIC": lambda rows: (rows([30, 5, 60]), 41, 3),
}


def sample(backend, name, parameters, shape):
    if shape is not None:
        arrays = (backend.bring(np.full(shape, x)) for x in parameters[:2])
        parameters = (*arrays, *parameters[2:])
    sampler = getattr(samplers, name)
    sampler.check(*parameters, *[0, 2**64 - 1] * (name == "INTEGERS"))
    made = sampler.sample(Bits(Ticket(11, 3), backend.bring(STARTS), LENGTH), *parameters)
    assert isinstance(made, backend.xp.ndarray)
    return backend.to_host(made)


@pytest.mark.parametrize("shape", [None, (), (2 * LENGTH,)], ids=str)
@pytest.mark.parametrize(("name", "parameters"), CASES)
def test_the_devices_agree(name, parameters, shape):
    found, expected = (sample(backend, name, parameters, shape) for backend in (cuda, cpu))
    np.testing.assert_allclose(found, expected, 1e-11, 1e-14, strict=True)
    if name in ("WORDS", "SINGLE", "DOUBLE", "UNIFORM", "INTEGERS"):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("backend", [cpu, cuda], ids=["cpu", "cuda"])
@pytest.mark.parametrize("dtype", ["u1", "i8", "u8"])
def test_array_bounds_meet_integers_of_any_size(backend, dtype):
    bounds, limits = backend.bring(np.array([3, 9], dtype)), (-(2**63), 2**64 - 1)
    for low, high in [(-(2**63), bounds), (2, bounds), (bounds, 10), (bounds, 2**64)]:
        samplers.INTEGERS.check(low, high, False, *limits)
    for low, high in [(2**64, bounds), (3, bounds), (bounds, 9), (bounds, -(2**63))]:
        with pytest.raises(ValueError, match="low >= high"):
            samplers.INTEGERS.check(low, high, False, *limits)


@pytest.mark.parametrize("name", VECTORS)
def test_the_devices_agree_on_vectors(name):
    def vectors(backend):
        parameters = VECTORS[name](lambda row: backend.bring(np.tile(row, 2 * LENGTH // 3)))
        bits = Bits(Ticket(11, 3), backend.bring(STARTS), LENGTH)
        return backend.to_host(getattr(samplers, name).sample(bits, *parameters))

    np.testing.assert_allclose(vectors(cuda), vectors(cpu), 1e-11, 1e-14, strict=True)


def test_distinct_values():
    draws = (Bits(Ticket(11, 3), backend.bring(STARTS[:1]), 40) for backend in (cuda, cpu))
    found, expected = (samplers.DISTINCT.sample(bits, 50).tolist() for bits in draws)
    assert found == expected and len(set(found)) == 40


def test_no_sampler_is_left_out():
    named = {name for name, value in vars(samplers).items() if isinstance(value, Sampler)}
    assert named - {name for name, _ in CASES} - set(VECTORS) == {"DISTINCT", "_sampler"}
