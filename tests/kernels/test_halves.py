"""Generated kernels convert to and from the half types to NumPy's own bits."""

import numpy as np
import pytest

from hpctensor_kernels import cpu
from hpctensor_kernels.dtypes import parse_dtype
from hpctensor_kernels.formula import Formula
from hpctensor_kernels.halves import conversion

pytestmark = pytest.mark.parametrize("name", ["float16", "bfloat16"])


def assert_same_bits(found, expected):
    numbers = ~np.isnan(expected)
    assert found.dtype == expected.dtype and np.isnan(found[~numbers]).all()
    assert found[numbers].tobytes() == expected[numbers].tobytes()


@np.errstate(all="ignore")
def test_every_value_and_every_tie_with_its_neighbours(name):
    half = parse_dtype(name)
    every = np.arange(1 << 16, dtype=np.uint16).view(half)
    assert_same_bits(Formula(lambda x: x)(cpu, every), every.astype("f4"))
    portable = Formula(lambda bits: conversion(bits.view(half), np.dtype("f4")))
    assert_same_bits(portable(cpu, every.view(np.uint16)), every.astype("f4"))

    exact = every.astype("f8")
    ties = np.r_[(exact[1:] + exact[:-1]) / 2, 65520, 1e5, 3.4e38, 1e300, 1e-300]
    for wide in "f8", "f4":
        middle = ties.astype(wide)
        values = np.r_[
            every.astype(wide), middle, np.nextafter(middle, 0), np.nextafter(middle, np.inf)
        ]
        assert_same_bits(Formula(lambda x: x.cast(half))(cpu, values), values.astype(half))
    assert_same_bits(Formula(lambda x: conversion(x, half))(cpu, values), values.astype(half))
