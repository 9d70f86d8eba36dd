"""Deferred batch norm: running statistics that are updated once, with those of the whole batch."""

from collections.abc import Iterable
from typing import Any

from hpctensor.autograd.transforms import no_grad
from hpctensor.core.assign import assign
from hpctensor.core.tensor import DTensor
from hpctensor.nn import BatchNorm1d, Module
from hpctensor.nn.norms import _BatchNorm
from hpctensor.ops.create.creation import zeros_like


class Deferral:
    """Pools the statistics of a layer's micro-batches, from its making until ``end``.

    Meanwhile the layer has momentum 1, so that it leaves each micro-batch's in its running ones.
    The totals are tensors, since a recomputation's changes to those are undone.
    """

    def __init__(self, layer: _BatchNorm) -> None:
        self._layer, self._momentum = layer, layer.momentum
        self._before = [x.copy() for x in self._running]
        self._mean, self._squares, self._count = (zeros_like(x, float) for x in self._running)
        self._handle = layer.register_forward_hook(self._add, prepend=True)
        layer.momentum = 1.0

    @property
    def _running(self) -> list[DTensor]:
        layer = self._layer
        return [layer.running_mean, layer.running_var, layer.num_batches_tracked]

    def _add(self, layer: _BatchNorm, args: Any, result: DTensor) -> None:
        if count := result.size // max(layer.num_features, 1):
            with no_grad():
                gap, share = layer.running_mean - self._mean, count / (self._count + count)
                self._squares += layer.running_var * (count - 1.0) + gap * gap * self._count * share
                self._mean += gap * share
                self._count += count

    def end(self, commit: bool) -> None:
        """Give the layer its momentum and its statistics back, and perhaps update those."""
        self._handle.remove()
        self._layer.momentum = self._momentum
        mean, variance, batches = self._before
        with no_grad():
            if commit and float(self._count):
                rate = 1 / (batches + 1) if self._momentum is None else self._momentum
                mean = mean * (1 - rate) + self._mean * rate
                variance = variance * (1 - rate) + self._squares / (self._count - 1) * rate
                batches = batches + 1
            for running, value in zip(self._running, (mean, variance, batches), strict=True):
                assign(running, value)


def fewest_rows(model: Module) -> int:
    """Return how small a micro-batch may be. One row of shape ``(1, C)`` has no variance."""
    norms = (m for m in model.modules() if isinstance(m, BatchNorm1d))
    return 1 + any(norm.training or not norm.track_running_stats for norm in norms)


def defer(layers: Iterable[Module]) -> list[Deferral]:
    """Start deferring each batch norm within some layers that would update its statistics."""
    norms = {id(m): m for layer in layers for m in layer.modules() if isinstance(m, _BatchNorm)}
    return [Deferral(norm) for norm in norms.values() if norm.training and norm.track_running_stats]
