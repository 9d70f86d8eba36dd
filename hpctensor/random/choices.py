"""Shuffling and choosing: indices come from one draw, and ``take`` fetches the values."""

import math
import operator as builtin_operator
from collections.abc import MutableSequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from hpctensor.autograd.custom_gradients import PROVIDED
from hpctensor.core.dispatch import apply
from hpctensor.core.distribute import layout_for, reshard
from hpctensor.core.operands import as_tensor
from hpctensor.core.table import FUNCTIONS
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec, as_shape
from hpctensor.ops.elementwise.ufunc import deliver
from hpctensor.random import samplers
from hpctensor.random.source import Source, home
from hpctensor_kernels.dtypes import is_float

#: Up to this many distinct values, from at least 16 times as many, are found without a sort.
_FEW = 1 << 16


def _count(x: Any) -> int | None:
    """Return the integer that stands for a range, or None for an array."""
    return None if isinstance(x, list | tuple | range) or np.ndim(x) else builtin_operator.index(x)


def _placed(x: DTensor, placements: Any) -> DTensor:
    spec = x.spec if placements is None else layout_for(x.mesh, placements, x.shape, x.dtype)
    return x if spec is x.spec else reshard(x, spec, None)


class Picks(Source):
    """The methods of a generator that pick from a population."""

    def _order(self, n: int, mesh: Any) -> DTensor:
        words = self._draw(samplers.WORDS, (), n, np.uint64, mesh, None)
        order: DTensor = FUNCTIONS["argsort"](words, kind="stable")
        return order

    def permutation(
        self, x: Any, axis: int = 0, *, mesh: Any = None, placements: Any = None
    ) -> DTensor:
        """Return ``arange(x)``, or an array, in random order. It communicates as argsort and take do.

        The order is the stable argsort of one draw's words.
        """
        mesh = home(mesh, placements, x)
        if isinstance(x, int | np.integer) or (isinstance(x, DTensor) and not x.ndim):
            normalize_axis_index(axis, 1)
            return _placed(self._order(max(builtin_operator.index(x), 0), mesh), placements)
        x = as_tensor(x, mesh)
        order = self._order(x.shape[normalize_axis_index(axis, x.ndim)], mesh)
        return _placed(FUNCTIONS["take"](x, order, axis), placements)

    def permuted(self, x: Any, *, axis: int | None = None, out: Any = None) -> DTensor:
        """Shuffle each line along an axis by itself, or all elements. It communicates as argsort does."""
        x = as_tensor(x, home(None, None, x, out))
        if axis is None:
            result = self.permutation(x.reshape(-1)).reshape(x.shape)
        else:
            axis = normalize_axis_index(axis, x.ndim)
            spec = None if x.spec.is_replicated else x.spec.replace(partial=())
            words = self._draw(samplers.WORDS, (), x.shape, np.uint64, x.mesh, spec)
            order = FUNCTIONS["argsort"](words, axis, kind="stable")
            result = FUNCTIONS["take_along_axis"](x, order, axis)
        return deliver(result, out, "permuted", "safe")

    def shuffle(self, x: Any, axis: int = 0) -> None:
        """Reorder a tensor in place, as ``permutation`` would. It communicates as that does.

        A NumPy array or a list gets the same order on every rank.
        """
        if isinstance(x, DTensor | np.ndarray) and x.ndim:
            shuffled = self.permutation(x, axis)
            x[...] = shuffled if isinstance(x, DTensor) else shuffled.numpy()
        elif isinstance(x, MutableSequence):
            items = list(x)
            for place, index in enumerate(self.permutation(len(x), axis).tolist()):
                x[place] = items[index]
        else:
            raise TypeError("shuffle needs a list, or a tensor or an array with at least one dim")

    def choice(
        self,
        a: Any,
        size: Any = None,
        replace: bool = True,
        p: Any = None,
        axis: int = 0,
        shuffle: bool = True,
        *,
        mesh: Any = None,
        placements: Any = None,
    ) -> DTensor:
        """Sample from ``arange(a)``, or along an axis of an array, which communicates as take does.

        Probabilities ``p`` add a scan and a search, and ``replace=False`` a sort of the population,
        unless few of its items are wanted. The sample is always in random order.
        """
        mesh, shape = home(mesh, placements, a, p), () if size is None else as_shape(size)
        try:
            n = _count(a)
        except TypeError:
            raise ValueError(f"choice: a must be a sequence or an integer, not {a!r}") from None
        items = as_tensor(a, mesh) if n is None else None
        n = n if items is None else items.shape[normalize_axis_index(axis, items.ndim)]
        assert n is not None
        k = math.prod(shape)
        if k and n <= 0:
            raise ValueError(
                "choice: a must be positive, or not empty, unless no samples are taken"
            )
        if k > max(n, 0) and not replace:
            raise ValueError(f"choice: cannot take {k} of {n} items when replace is False")
        p = None if p is None else _probabilities(as_tensor(p, mesh), n)
        if k and not replace:
            indices = self._distinct(n, k, p, mesh).reshape(shape)
            indices = indices.reshard()
        elif p is None or not k:
            bounds = 0, max(n, 1), False, 0, 2**63 - 1
            indices = self._draw(samplers.INTEGERS, bounds, shape, int, mesh, None)
        else:
            # Sums of integers are exact, so they don't depend on the layout.
            stops = FUNCTIONS["cumsum"]((p * 2.0**62).astype(int))
            bounds = 0, stops[-1], False, 0, 2**63 - 1
            points = self._draw(samplers.INTEGERS, bounds, shape, int, mesh, None)
            indices = FUNCTIONS["searchsorted"](stops, points, side="right")
        chosen = indices if items is None else FUNCTIONS["take"](items, indices, axis)
        if not chosen.ndim:
            chosen = chosen[()] if size is None else FUNCTIONS["asarray"](chosen)
        return _placed(chosen, placements)

    def _distinct(self, n: int, k: int, p: DTensor | None, mesh: Any) -> DTensor:
        first: DTensor
        if p is not None:
            # The first arrivals of a race, in which each item runs at its own rate.
            enough = (p > 0).sum() >= k
            p = apply(
                PROVIDED,
                p,
                enough,
                error=ValueError,
                message="choice: fewer non-zero entries in p than size",
            )
            times = self._draw(samplers.EXPONENTIAL, (1.0,), n, float, mesh, None)
            first = FUNCTIONS["argsort"](-p / times, kind="stable")[:k]
        elif k <= min(_FEW, n // 16):
            whole = DTensorSpec.replicated(mesh, (k,), int)
            first = self._draw(samplers.DISTINCT, (n,), k, int, mesh, whole)
        else:
            first = self._order(n, mesh)[:k]
        return first


def _probabilities(p: DTensor, n: int) -> DTensor:
    if p.shape != (n,):
        raise ValueError(f"choice: p must have one dim of the population's size {n}, not {p.shape}")
    precision = max(np.finfo(p.dtype if is_float(p.dtype) else float).eps, np.finfo(float).eps)
    p = p.astype(float, casting="same_kind", copy=False)
    valid = (p >= 0).all() & (abs(p.sum() - 1) <= math.sqrt(precision))
    checked: DTensor = apply(
        PROVIDED, p, valid, error=ValueError, message="choice: p must be non-negative and sum to 1"
    )
    return checked
