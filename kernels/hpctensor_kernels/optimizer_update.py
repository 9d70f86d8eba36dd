"""Updates: scalar expressions that change many sets of like blocks in place, as an optimizer does."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any, cast

import numpy as np

from hpctensor_kernels import Array, Backend
from hpctensor_kernels.expr import Expr, Kernel, Store
from hpctensor_kernels.formula import interpret, joined, steps_along, viewer, whole_nest

_Shape = tuple[int, ...]


class Update:
    """A function of blocks and then options, which returns the new values of all blocks but one.

    The second block is only read. Any later one may be None, and its new value is then ignored.
    Options that are floats are run-time values. The others are bools or None, and are compiled in.
    """

    def __init__(self, build: Callable[..., tuple[Expr | None, ...]]) -> None:
        self.build, self.name = build, build.__name__

    def __call__(
        self, backend: Backend, sets: Sequence[Sequence[Array]], options: Sequence[Any]
    ) -> None:
        """Update sets of blocks, which have one dtype, are None in the same places, and don't overlap.

        Half precision is computed as single, and a complex number counts as two real ones.
        """
        backend.activate()
        dtype = sets[0][0].dtype
        if dtype.kind == "c":
            for part in ("real", "imag"):
                parts = [[x if x is None else getattr(x, part) for x in blocks] for blocks in sets]
                self(backend, parts, options)
        elif dtype.char == "e":
            for blocks in sets:
                wide = [x if x is None else x.astype(np.float32) for x in blocks]
                self(backend, [wide], options)
                for k, block in enumerate(blocks):
                    if block is not None and k != 1:
                        block[...] = wide[k]
        else:
            present = tuple([x is not None for x in sets[0]])
            kinds = [float if type(x) is float else x for x in options]
            run = _prepare(self, cast(Hashable, backend), dtype, present, *kinds)
            run(
                [[x for x in blocks if x is not None] for blocks in sets if blocks[0].size],
                [dtype.type(x) for x in options if type(x) is float],
            )

    def kernel(
        self, dtype: "np.dtype[Any]", present: Sequence[bool], kinds: Sequence[Any]
    ) -> Kernel:
        """Return the kernel for blocks that are present or not, and options with ``float`` for floats."""
        loads = [
            Expr("load", dtype, value=sum(present[:k])) if here else None
            for k, here in enumerate(present)
        ]
        options = [
            Expr("param", dtype, value=kinds[:k].count(float)) if kind is float else kind
            for k, kind in enumerate(kinds)
        ]
        pairs = zip([loads[0], *loads[2:]], self.build(*loads, *options), strict=True)
        stores = tuple(Store(old.value, new) for old, new in pairs if old and new)
        arrays = (dtype,) * sum(present)
        return Kernel(arrays, (dtype,) * kinds.count(float), arrays, stores)


@lru_cache(maxsize=256)
def _prepare(
    update: Update, backend: Backend, dtype: "np.dtype[Any]", present: tuple[bool, ...], *kinds: Any
) -> Callable[[list[list[Array]], list[Any]], None]:
    kernel = update.kernel(dtype, present, kinds)
    if dtype.char == "g":  # No compiler has long doubles, and only the host does.

        def by_numpy(sets: list[list[Array]], params: list[Any]) -> None:
            for blocks in sets:
                interpret(kernel, blocks, params)

        return by_numpy
    together, key = backend.bind_many(kernel), cast(Hashable, backend)

    def run(sets: list[list[Array]], params: list[Any]) -> None:
        dense = []
        for blocks in sets:
            if together and all(x.flags.c_contiguous for x in blocks):
                dense.append(blocks)
            else:
                launch, views = _alone(key, kernel, blocks[0].shape, *[x.strides for x in blocks])
                launch(*[view(x) for view, x in zip(views, blocks, strict=True)], *params)
        if together and dense:
            together(dense, params)

    return run


@lru_cache(maxsize=1024)
def _alone(
    backend: Backend, kernel: Kernel, shape: _Shape, *strides: _Shape
) -> tuple[Callable[..., None], list[Callable[[Array], Array]]]:
    loops, steps = joined(shape, [steps_along(shape, shape, by) for by in strides])
    views = [viewer(by, loops, row) for by, row in zip(strides, steps, strict=True)]
    return backend.bind(kernel, [whole_nest(loops, len(strides))], steps), views
