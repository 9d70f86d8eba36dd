"""Twelve programs in the plain style of a scientist's script, for the tests and the benchmark.

Each is a module with ``main(np, n, steps, jit=lambda f: f)``. ``np`` is NumPy or hpctensor, and
``jit`` decorates the step, which is called ``steps`` times. It returns a dict of arrays, numbers
and lists of them. The decorator goes on the step as ``main(ht, n, steps, ht.jit)``, and on the
whole program as ``ht.jit(main)(ht, n, steps)``. No program is written to suit ``ht.jit``.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tests.programs import (
    adi,
    euler,
    fdtd,
    lattice_boltzmann,
    mandelbrot,
    multigrid,
    nbody,
    particle_in_cell,
    polynomial,
    spectral,
    stencil_1d,
    wave,
)

#: The results hang only on correctly rounded elementwise arithmetic and on maxima, so they have
#: NumPy's bits however the work is split or fused.
EXACT = 0.0
#: Sums, matrix products and FFTs may add in another order. Each step then errs by a few units in
#: the last place, and no run is long enough to be chaotic. This allows 450, of the largest value.
REORDERED = 1e-13


class Size(NamedTuple):
    n: int
    steps: int


class Program(NamedTuple):
    """A program, with its sizes for the tests and for the benchmark.

    An array has about 10,000 elements at the ``small`` size, and 4M at the ``large`` one. For the
    N-body program these count pairs, and for lattice Boltzmann sites, of nine populations each.
    """

    name: str
    main: Callable
    tolerance: float
    test: Size
    small: Size
    large: Size | None
    time_loop: bool = True


def _program(module, tolerance, test, small, large, **options):
    sizes = Size(*test), Size(*small), large and Size(*large)
    return Program(module.__name__.rpartition(".")[2], module.main, tolerance, *sizes, **options)


PROGRAMS = [
    _program(euler, EXACT, (13, 6), (100, 60), (2048, 5)),
    _program(lattice_boltzmann, REORDERED, (13, 4), (100, 40), (2048, 3)),
    _program(nbody, REORDERED, (13, 4), (100, 100), (2048, 7)),
    _program(particle_in_cell, REORDERED, (131, 4), (10_000, 100), (1 << 22, 5)),
    _program(spectral, REORDERED, (14, 4), (100, 60), (2048, 5)),
    _program(fdtd, EXACT, (13, 8), (100, 200), (2048, 11)),
    _program(multigrid, EXACT, (11, 2), (97, 20), (2049, 5)),
    _program(adi, EXACT, (7, 2), (100, 7), (2048, 3)),
    _program(polynomial, EXACT, (23, 2), (10_000, 40), (1 << 22, 3), time_loop=False),
    _program(wave, EXACT, (19, 6), (100, 200), (2048, 7)),
    _program(mandelbrot, EXACT, (13, 8), (100, 100), (2048, 7)),
    _program(stencil_1d, EXACT, (101, 20), (10_000, 10_000), None),
]


def gathered(results):
    """Return a program's results as NumPy arrays. Collective, if there are tensors among them."""

    def gather(value):
        if isinstance(value, list):
            return np.array([gather(item) for item in value])
        return value.numpy() if hasattr(value, "numpy") else np.asarray(value)

    return {name: gather(value) for name, value in results.items()}


def assert_agree(actual, expected, tolerance):
    """Compare gathered results. The tolerance is a fraction of each one's largest magnitude."""
    assert list(actual) == list(expected)
    for name, array in expected.items():
        assert np.isfinite(array).all() and array.any(), f"NumPy's {name} would prove nothing"
        atol = tolerance * np.abs(array).max()
        np.testing.assert_allclose(actual[name], array, 0, atol, err_msg=name, strict=True)
