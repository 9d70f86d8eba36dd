"""Runs the CPU's loop tables by NumPy, so that a test of many different kernels compiles nothing.

Everything up to the machine code is the real thing. Unlike that, it checks each access's bounds.
"""

import ctypes
import threading
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
from numpy.lib.array_utils import byte_bounds

from hpctensor.jit.record.trie import TRIE, Trie
from hpctensor_kernels.cpu import launch, printer, wavefront
from hpctensor_kernels.formula import interpret


def _view(array, offset, shape, strides, dtype):
    first, stop = byte_bounds(array)
    memory = (ctypes.c_char * (stop - first)).from_address(first)
    return np.ndarray(shape, dtype, memory, array.ctypes.data + offset - first, strides)


def _run(kernel, motions, loops, row, arrays, params):
    views = []
    for k, dtype in enumerate(kernel.accesses):
        array, offset, *outer, inner = row[loops + k * (2 + loops) :][: 2 + loops]
        inner = {printer.UNIT: dtype.itemsize, printer.FIXED: 0}.get(motions[k], inner)
        views.append(_view(arrays[array], offset, row[:loops], (*outer, inner), dtype))
    # A reduction's values go to a scratch array first. Its own view repeats along the folded dims.
    totals = {
        item.access: (views[item.access], item.combine) for item in kernel.stores if item.combine
    }
    for access, (view, _) in totals.items():
        views[access] = np.empty(view.shape, view.dtype)
    plain = tuple(item._replace(combine=None) for item in kernel.stores)
    with np.errstate(all="ignore"):
        interpret(replace(kernel, stores=plain), views, params)
    for access, (view, combine) in totals.items():
        dims = tuple(dim for dim, stride in enumerate(view.strides) if not stride)
        total = view[tuple(slice(1 if dim in dims else None) for dim in range(view.ndim))]
        fold = getattr(np, combine)
        total[...] = fold(total, fold.reduce(views[access], dims, view.dtype, keepdims=True))


def forget_segments(monkeypatch):
    """Plan and bind all segments anew, and keep other tests from finding them."""
    for name, value in vars(Trie()).items():
        monkeypatch.setattr(TRIE, name, value)


def install(monkeypatch):
    """Interpret the kernels that are bound from now on."""
    forget_segments(monkeypatch)
    stages, now, bind = [], threading.local(), wavefront.bind

    def build(source, signature):
        def kernel(table, *args):
            for row in table.tolist():
                _run(*source, row, args, args[len(source[0].arrays) :])

        return kernel

    def pointer(source, signature):
        stages.append(source)
        return next(k for k in reversed(range(len(stages))) if stages[k] is source)

    def call(number, entry, bases, scalars):
        (kernel, motions, loops), row = stages[number], now.table[entry // now.table.strides[0]]
        offsets = row[loops + len(kernel.accesses) * (2 + loops) :]
        pairs = zip(kernel.params, offsets, strict=False)
        params = [np.frombuffer(now.scalars, dtype, 1, at)[0] for dtype, at in pairs]
        _run(kernel, motions, loops, row.tolist(), now.arrays, params)

    def advance(plan, moves, table, bases, scalars, limits):
        now.table, now.scalars = table, scalars
        wavefront._advance(plan, moves, table, bases, scalars, limits)

    def scratch(shape, dtype):
        now.arrays.append(np.full(shape, 255, dtype))  # As floats, these are NaN.
        return now.arrays[-1]

    def bound(*args):
        run = bind(*args)

        def noting(arrays, scalars):
            now.arrays = list(arrays)
            run(arrays, scalars)

        return noting

    sources = SimpleNamespace(**vars(printer))
    sources.source = sources.stage_source = lambda *args: args
    for module in (launch, wavefront):
        monkeypatch.setattr(module, "printer", sources)
        monkeypatch.setattr(module, "compiler", SimpleNamespace(build=build, pointer=pointer))
    for name, value in {
        "address": lambda array: 0,
        "call": call,
        "bind": bound,
        "_driver": lambda: advance,
        "POOL": SimpleNamespace(empty=scratch),
    }.items():
        monkeypatch.setattr(wavefront, name, value)
