"""An update in place must load and store through one pointer, or its loop does not vectorise."""

import re

import numpy as np

from hpctensor_kernels.cpu import launch
from hpctensor_kernels.expr import Expr, Kernel, Store
from hpctensor_kernels.loops import Nest, Place


def test_only_a_store_to_the_loaded_elements_shares_their_pointer(monkeypatch):
    sources, build = [], launch.compiler.build
    monkeypatch.setattr(launch.compiler, "build", lambda *a: sources.append(a[0]) or build(*a))
    array = np.arange(8.0)
    load = Expr("load", array.dtype, value=0)
    kernel = Kernel((array.dtype,), (), (array.dtype,) * 2, (Store(1, load + load),))
    for start, pointers in [(0, 1), (4, 2)]:
        nest = Nest((4,), (Place(0, (0,), ((1,),)), Place(0, (start,), ((1,),))))
        launch.bind(kernel, [nest], [array.strides])(array)
        assert len(set(re.findall(r"(p\d+)_1, i1", sources[-1]))) == pointers
    assert array.tolist() == [0, 2, 4, 6, 0, 4, 8, 12]
