"""What the last stage makes of its micro-batches: the whole batch's loss, or its output."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from hpctensor import nn
from hpctensor.autograd.backward import Passes, Seed
from hpctensor.autograd.cotangents import spread
from hpctensor.autograd.graph import Edge, edge_of
from hpctensor.autograd.transforms import no_grad
from hpctensor.core.operands import as_tensor
from hpctensor.core.state import STATE
from hpctensor.core.tensor import DTensor
from hpctensor.core.trees import leaves, repack, unpack
from hpctensor.nn import functional as F
from hpctensor.ops.elementwise.operators import where
from hpctensor.ops.index.takes import take
from hpctensor.ops.shape.joining import concatenate, stack
from hpctensor_kernels.dtypes import is_float

Reduction = str | Callable[[Any], Any] | None
_IGNORED = -100
#: The losses whose mean divides by the weights of the targets that count, and by the elements.
_OF_CLASSES = F.cross_entropy, nn.CrossEntropyLoss, F.nll_loss, nn.NLLLoss
_OF_ELEMENTS = (
    F.mse_loss, nn.MSELoss, F.l1_loss, nn.L1Loss, F.binary_cross_entropy, nn.BCELoss,
    F.binary_cross_entropy_with_logits, nn.BCEWithLogitsLoss,
)  # fmt: skip


class Result(Protocol):
    """Collects the last stage's outputs."""

    def add(self, micro_batch: int, output: Any, passes: Passes) -> None:
        """Take a micro-batch's output. ``passes`` are the stage's backward passes."""

    def seeds(self, micro_batch: int) -> list[Seed]:
        """Return where a micro-batch's backward starts."""

    def whole(self) -> Any:
        """Return the result for the whole batch."""


class Output:
    """The outputs, joined along dim 0."""

    def __init__(self) -> None:
        self._parts: dict[int, Any] = {}

    def add(self, micro_batch: int, output: Any, passes: Passes) -> None:
        """See :meth:`Result.add`."""
        self._parts[micro_batch] = output

    def seeds(self, micro_batch: int) -> list[Seed]:
        """See :meth:`Result.seeds`."""
        return []

    def whole(self) -> Any:
        """See :meth:`Result.whole`."""
        return joined([self._parts.pop(at) for at in sorted(self._parts)])


def joined(parts: Sequence[Any]) -> Any:
    """Concatenate tensors, also in containers. Anything else is one value if all agree, or a list."""
    first, contents = parts[0], [unpack(part) for part in parts]
    if isinstance(first, DTensor):
        return concatenate(parts) if first.ndim else stack(parts)
    if all(each and contents[0] and each[0] == contents[0][0] for each in contents):
        keys, items = zip(*filter(None, contents), strict=True)
        return repack(first, keys[0], [joined(item) for item in zip(*items, strict=True)])
    same = not any(contents) and all(np.array_equal(part, first) for part in parts)
    return first if same else list(parts)


class Loss:
    """The sum of the micro-batches' losses, each weighted with its share of the whole batch's terms."""

    def __init__(
        self, function: Any, reduction: Reduction, targets: Sequence[Any], rows: Sequence[range]
    ) -> None:
        self._function, self._reduction = function, reduction
        self._targets, self._rows = targets, rows
        self._total: Any = 0.0
        self._seeds: dict[int, list[Seed]] = {}

    @functools.cached_property
    def _counts(self) -> Sequence[float]:
        """What each micro-batch's loss divides by."""
        lengths = [len(rows) for rows in self._rows]
        if self._reduction == "sum" or len(lengths) == 1:
            return [1] * len(lengths)
        if callable(self._reduction):
            with no_grad():
                counts = [float(self._reduction(target)) for target in self._targets]
            return counts if any(counts) else lengths
        if self._reduction is None:
            ignored = map(_ignored, self._targets)
            if len({count / length for count, length in zip(ignored, lengths, strict=True)}) > 1:
                raise ValueError(
                    f"y has the label {_IGNORED}, so tell train_step what loss_fn divides by: "
                    f"reduction=lambda y: (y != {_IGNORED}).sum() if it ignores that, or else 'mean'"
                )
        return lengths

    def add(self, micro_batch: int, output: Any, passes: Passes) -> None:
        """See :meth:`Result.add`."""
        count = self._counts[micro_batch]  # First, since a loss may write to its target.
        function = self._function
        if not count:  # Its mean would be NaN.
            if not (isinstance(self._reduction, _Classes) and self._reduction.smooths):
                return
            function, count = self._reduction.total, 1
        share = 1.0 if self._reduction == "sum" else count / sum(self._counts)
        loss = function(output, self._targets[micro_batch])
        edge = loss_edge(loss)
        with no_grad():
            self._total = self._total + loss.sum() * share
            self._seeds[micro_batch] = [] if edge is None else [(edge, spread(share, loss.spec))]

    def seeds(self, micro_batch: int) -> list[Seed]:
        """See :meth:`Result.seeds`."""
        return self._seeds.pop(micro_batch, [])

    def whole(self) -> Any:
        """See :meth:`Result.whole`."""
        return self._total


def loss_edge(loss: Any) -> Edge | None:
    """Check what a loss function has returned, and return its history."""
    if not isinstance(loss, DTensor) or loss.size != 1 or not is_float(loss.dtype):
        found = f"{loss.dtype} {loss.shape}" if isinstance(loss, DTensor) else repr(loss)
        raise TypeError(f"loss_fn must return a tensor of one real number, not {found}")
    edge = edge_of(loss)
    if STATE.recording and edge is None:
        raise RuntimeError(
            "the loss does not require a gradient: to evaluate it only, use ht.no_grad()"
        )
    return edge if STATE.recording else None


def dense_gradient(leaf: Any) -> DTensor | None:
    """Return what has reached a leaf, if there is one, as a tensor."""
    return None if leaf is None or leaf.grad is None else leaf.grad.to_dense()


def reduction_of(function: Any, given: Reduction) -> Reduction:
    """Check a ``reduction``, or read it from a loss of ``nn`` or a ``functools.partial`` of one."""
    partial = isinstance(function, functools.partial)
    options = function.keywords if partial else getattr(function, "__dict__", {})
    if given is None:
        inner = function.func if partial else function
        # A subclass or a hook may compute anything.
        plain = isinstance(function, nn.Module) and not (function._hooks or function._pre_hooks)
        kind = type(function) if plain else inner
        classes = any(kind is loss for loss in _OF_CLASSES)
        if not (classes or any(kind is loss for loss in _OF_ELEMENTS)):
            return None
        if options.get("reduction") == "sum":
            return "sum"
        return _Classes(options) if classes else "mean"
    if not callable(given) and given not in ("mean", "sum"):
        raise ValueError(f"reduction must be 'mean', 'sum' or a function of y, not {given!r}")
    return given


def _ignored(target: Any) -> int:
    labels = [x for x in leaves(target) if isinstance(x, DTensor) and x.dtype.kind == "i"]
    return sum(int((x == _IGNORED).sum()) for x in labels)


class _Classes:
    """Cross-entropy or NLL with some options. A call returns what its mean divides by."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self.smooths = options.get("weight") is not None and options.get("label_smoothing")

    def __call__(self, target: DTensor) -> Any:
        if target.dtype.kind not in "iu":
            return len(target)
        counted = target != self._options.get("ignore_index", _IGNORED)
        if (weight := self._options.get("weight")) is None:
            return counted.sum()
        return where(counted, take(as_tensor(weight), where(counted, target, 0)), 0).sum()

    def total(self, output: Any, target: DTensor) -> DTensor:
        """Return the sum of the terms. With label smoothing, a class of weight 0 has some too."""
        names = self._options.keys() & {"weight", "ignore_index", "label_smoothing"}
        return F.cross_entropy(
            output, target, reduction="sum", **{k: self._options[k] for k in names}
        )
