"""Updates: scalar expressions that change many sets of like blocks in place, as an optimizer does."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from itertools import count
from typing import Any, cast

from hpctensor_kernels import Array, Backend
from hpctensor_kernels.dtypes import DType, accumulator, is_half
from hpctensor_kernels.expr import Expr, Kernel, Store, where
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
        """Update sets of blocks, which are alike in dtypes and in being None, and don't overlap.

        A complex number counts as two real ones. Half types are computed in float32, and such a set
        may end with one more block: a master copy of the first in float32, which is updated too.
        """
        backend.activate()
        dtype = sets[0][0].dtype
        if dtype.kind == "c":
            for part in ("real", "imag"):
                parts = [[x if x is None else getattr(x, part) for x in blocks] for blocks in sets]
                self(backend, parts, options)
        else:
            dtypes = tuple([None if x is None else x.dtype for x in sets[0]])
            kinds = [float if type(x) is float else x for x in options]
            run, scalar = (
                _prepare(self, cast(Hashable, backend), dtypes, *kinds),
                accumulator(dtype).type,
            )
            run(
                [[x for x in blocks if x is not None] for blocks in sets if blocks[0].size],
                [scalar(x) for x in options if type(x) is float],
            )

    def kernel(self, dtypes: Sequence[DType | None], kinds: Sequence[Any]) -> Kernel:
        """Return the kernel for blocks of some dtypes or None, and options with ``float`` for floats."""
        arrays = tuple(dtype for dtype in dtypes if dtype is not None)
        work, places = accumulator(arrays[0]), count()
        loads = [None if d is None else Expr("load", d, value=next(places)) for d in dtypes]
        options = [
            Expr("param", work, value=kinds[:k].count(float)) if kind is float else kind
            for k, kind in enumerate(kinds)
        ]
        master = loads.pop() if len(dtypes) + len(kinds) > self.build.__code__.co_argcount else None
        values: list[Any] = [None if x is None else x.widened() for x in loads]
        if master is not None:
            # An element that something else has written is no longer its master's, rounded.
            current = master.cast(arrays[0]).widened().eq(values[0])
            values[0] = where(current, master, values[0])
        news = self.build(*values, *options)
        pairs = zip([master, loads[0], *loads[2:]], [news[0], *news], strict=True)
        stores = tuple(Store(old.value, new.cast(old.dtype)) for old, new in pairs if old and new)
        return Kernel(arrays, (work,) * kinds.count(float), arrays, stores)


@lru_cache(maxsize=256)
def _prepare(
    update: Update, backend: Backend, dtypes: tuple[DType | None, ...], *kinds: Any
) -> Callable[[list[list[Array]], list[Any]], None]:
    kernel = update.kernel(dtypes, kinds)
    dtype = kernel.arrays[0]
    if dtype.char == "g":  # No compiler has long doubles, and only the host does.

        def by_numpy(sets: list[list[Array]], params: list[Any]) -> None:
            for blocks in sets:
                interpret(kernel, blocks, params)

        return by_numpy
    together = None if is_half(dtype) else backend.bind_many(kernel)  # It takes one dtype.
    key = cast(Hashable, backend)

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
