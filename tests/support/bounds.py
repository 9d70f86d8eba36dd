"""Checks that the CPU's kernels stay inside their arrays, which the machine code does not."""

from types import SimpleNamespace

import numpy as np

from hpctensor.jit.record.trie import TRIE, Trie
from hpctensor_kernels.cpu import launch, wavefront


def forget_segments(monkeypatch):
    """Plan and bind all segments anew, and keep other tests from finding them."""
    for name, value in vars(Trie()).items():
        monkeypatch.setattr(TRIE, name, value)


def check(nests, arrays, strides):
    for nest in nests:
        for place in (place for place in nest.places if place.array < len(strides)):
            array = arrays[place.array]
            for dim, (start, n) in enumerate(zip(place.start, array.shape, strict=True)):
                moves = [by[dim] * (m - 1) for by, m in zip(place.steps, nest.shape, strict=True)]
                low, high = (start + sum(end(move, 0) for move in moves) for end in (min, max))
                stride = strides[place.array][dim]
                assert not stride or 0 <= low <= high < n, (place, nest.shape, array.shape)
                assert n == 1 or not stride or stride == array.strides[dim]


def install(monkeypatch):
    """Check the kernels that are bound from now on. Unwritten temporaries of a chain read as NaN."""
    forget_segments(monkeypatch)
    bind, bind_stages = launch.bind, wavefront.bind

    def checked(kernel, nests, strides):
        run = bind(kernel, nests, strides)
        return lambda *args: check(nests, args, strides) or run(*args)

    def checked_stages(stages, strides, params):
        run, nests = bind_stages(stages, strides, params), [stage.nest for stage in stages]
        return lambda arrays, scalars: check(nests, arrays, strides) or run(arrays, scalars)

    monkeypatch.setattr(launch, "bind", checked)
    monkeypatch.setattr(wavefront, "bind", checked_stages)
    poisoned = SimpleNamespace(empty=lambda shape, dtype: np.full(shape, 255, dtype))
    monkeypatch.setattr(wavefront, "POOL", poisoned)
