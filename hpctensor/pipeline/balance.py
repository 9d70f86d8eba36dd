"""Cutting layers into stages so that the costliest stage costs as little as it can."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from hpctensor.autograd import backward as engine
from hpctensor.autograd.graph import edge_of
from hpctensor.autograd.transforms import enable_grad, no_grad
from hpctensor.comm.collectives import AxisGroup
from hpctensor.comm.mesh import default_mesh
from hpctensor.core.assign import assign
from hpctensor.core.operands import as_tensor
from hpctensor.core.state import setting
from hpctensor.core.tensor import DTensor
from hpctensor.core.trees import leaves, map_leaves
from hpctensor.nn import Module
from hpctensor.pipeline.simulation import positive
from hpctensor.pipeline.skips import STASH
from hpctensor.pipeline.stage import feed, generators


def balance_by_cost(costs: Iterable[float], stages: int) -> list[int]:
    """Return how many layers each stage gets, so that the costliest stage is as cheap as can be.

    Of the cuts that achieve that, it is the most even. Nothing communicates.

    Parameters
    ----------
    costs : iterable of float
        One for each layer.
    stages : int
    """
    each = np.array(list(costs), float)
    if each.ndim != 1 or not (np.isfinite(each) & (each >= 0)).all():
        raise ValueError(f"costs must be finite numbers that are not negative, not {each.tolist()}")
    if positive("stages", stages) > len(each):
        raise ValueError(f"can't balance {len(each)} layers over {stages} stages: each needs one")
    totals, at = np.concatenate([[0], each.cumsum()]), np.arange(len(each) + 1)
    spans = np.where(at[:, None] < at, totals - totals[:, None], np.inf)  # From layer i up to j.
    limit, _ = _cheapest(spans, stages, np.maximum)
    return _cheapest(np.where(spans <= limit, spans**2, np.inf), stages, np.add)[1]


def _cheapest(spans: Any, stages: int, combine: np.ufunc) -> tuple[float, list[int]]:
    """Return the least combined cost of some stages that cover all layers, and their lengths."""
    best, starts = spans[0], []
    for _ in range(stages - 1):
        options = combine(best[:, None], spans)
        best = options.min(0)
        starts.append(options.argmin(0))
    cuts = [len(spans) - 1]
    for start in reversed(starts):
        cuts.append(start[cuts[-1]])
    return best[-1], np.diff([0, *cuts[::-1]]).tolist()


def balance_by_size(layers: Iterable[Module], stages: int, sample: Any = None) -> list[int]:
    """Balance the bytes of the layers' parameters and buffers. The layers are left as they were.

    Parameters
    ----------
    layers : Sequential or iterable of Module
        Of a generator, one layer is looked at at a time.
    stages : int
    sample : array_like or tuple, optional
        A micro-batch. With it the layers are run, which is collective, and their outputs count too.
    """

    def size(layer: Module, call: Callable[[], tuple[Any, list[DTensor]]]) -> float:
        outputs = [] if sample is None else leaves(call()[0])
        held = [*layer.parameters(), *layer.buffers(), *outputs]
        # The extra byte spreads layers that hold nothing evenly.
        return 1 + sum(x.nbytes for x in held if isinstance(x, DTensor))

    with no_grad():
        return balance_by_cost(_measured(layers, sample, size), stages)


def balance_by_time(
    layers: Iterable[Module], stages: int, sample: Any, *, repeats: int = 3
) -> list[int]:
    """Balance the measured time of forward and backward. The layers are left as they were.

    Collective over the default mesh, all of whose ranks run every layer and get the same answer.

    Parameters
    ----------
    layers : Sequential or iterable of Module
        Of a generator, one layer is looked at at a time.
    stages : int
    sample : array_like or tuple
        A micro-batch.
    repeats : int, optional
        A layer's time is the best of this many runs, after one that compiles.
    """
    mesh, runs = default_mesh(), 1 + positive("repeats", repeats)

    def seconds(layer: Module, call: Callable[[], tuple[Any, list[DTensor]]]) -> float:
        times = []
        for _ in range(runs):
            start = time.perf_counter()
            made, inputs = call()
            seeds = [engine.seed(x, edge, None) for x in leaves(made) if (edge := edge_of(x))]
            sources = [edge for x in (*inputs, *layer.parameters()) if (edge := edge_of(x))]
            engine.gradients(seeds, sources, False, settled=False)
            mesh.backend.synchronize()
            times.append(time.perf_counter() - start)
        return min(times[1:])

    with enable_grad():
        costs = _measured(layers, sample, seconds)
    return balance_by_cost(np.median(AxisGroup(mesh).share(costs), 0), stages)


def _measured(layers: Iterable[Module], sample: Any, measure: Callable[..., float]) -> list[float]:
    """Return ``measure(layer, call)`` for each layer. ``call()`` runs it on what it would be given.

    That returns all that the layer made, and the leaves that stood for its inputs.
    """
    costs = []
    given = made = (map_leaves(_as_input, sample), dict[Any, Any]())

    def call() -> tuple[Any, list[DTensor]]:
        nonlocal made
        sources = map_leaves(_as_leaf, given)
        # Copies, since a layer may write to its input.
        value, skips = map_leaves(lambda x: x.copy() if isinstance(x, DTensor) else x, sources)
        earlier = set(skips)
        with setting(STASH, skips=skips):
            made = feed(layer, value), skips
        stashed = [x for key, x in skips.items() if key not in earlier]
        return (made[0], stashed), [x for x in leaves(sources) if isinstance(x, DTensor)]

    with _unchanged(generators([])):
        for layer in layers:
            if not isinstance(layer, Module):
                raise TypeError(f"balancing takes instances of Module, not {layer!r}")
            with _unchanged(generators([layer])[1:], [] if sample is None else [*layer.buffers()]):
                costs.append(measure(layer, call))
            given = made
    return costs


def _as_input(value: Any) -> Any:
    return as_tensor(value) if isinstance(value, np.ndarray) else value


def _as_leaf(value: Any) -> Any:
    if not isinstance(value, DTensor):
        return value
    return value.detach().requires_grad_(value.requires_grad)


@contextmanager
def _unchanged(sources: Sequence[Any], buffers: Sequence[DTensor] = ()) -> Iterator[None]:
    """Undo the draws from some generators, and the writes to some buffers."""
    states = [source.state for source in sources]
    with no_grad():
        copies = [(x, x.copy()) for x in buffers if x._writeable]
    try:
        yield
    finally:
        for source, state in zip(sources, states, strict=True):
            source.state = state
        with no_grad():
            for buffer, copy in copies:
                assign(buffer, copy)
