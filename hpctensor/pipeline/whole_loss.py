"""A loss of unknown form, which is evaluated on the whole batch and so needs no weights.

A schedule may want a micro-batch's gradient before later outputs exist. Those are filled in with
copies of a known row, which changes nothing if each row's gradient depends only on that row and on
the targets. The last evaluation has the real outputs, and checks that. Only its side effects, such
as counting the right answers, are kept.
"""

import warnings
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from hpctensor.autograd import backward as engine
from hpctensor.autograd.cotangents import spread
from hpctensor.autograd.graph import Edge, edge_of
from hpctensor.autograd.replay import undone
from hpctensor.autograd.transforms import no_grad
from hpctensor.core.state import STATE, setting
from hpctensor.core.tensor import DTensor
from hpctensor.core.trees import leaves, map_leaves
from hpctensor.layout.split import Split
from hpctensor.ops.elementwise.casts import finfo
from hpctensor.pipeline.results import Loss, dense_gradient, joined, loss_edge
from hpctensor.pipeline.schedules import Action
from hpctensor.random.stream import BATCH

_ADVICE = "Say what it does with its terms by reduction='mean', 'sum' or a function of y"


class WholeLoss:
    """The loss of the joined outputs. ``by_parts`` takes over if they have no rows to join."""

    def __init__(
        self, function: Any, target: Any, rows: Sequence[range], actions: Sequence[Action],
        by_parts: Loss,
    ) -> None:  # fmt: skip
        """``actions`` are those of the last stage."""
        self._function, self._target, self._rows, self._by_parts = function, target, rows, by_parts
        order = [action for action in actions if action.kind != "W"]
        #: The micro-batches whose forward a backward follows.
        self._due = {a.micro_batch for a, b in pairwise(order) if a.kind + b.kind == "FB"}
        self._joins = True
        #: By micro-batch: its output as new leaves, their edges in the stage, and their gradients.
        self._outputs: dict[int, Any] = {}
        self._edges: dict[int, list[Edge]] = {}
        self._gradients: dict[int, list[DTensor | None]] = {}
        self._total: Any = None

    def add(self, micro_batch: int, output: Any, passes: engine.Passes) -> None:
        """See :meth:`Result.add`."""
        if (
            not self._outputs
            and self._joins
            and not _has_rows(output, len(self._rows[micro_batch]))
        ):
            self._joins = False
            warnings.warn(
                "the Pipe's output has no row for each sample, so loss_fn is taken to be a mean over "
                f"rows. {_ADVICE}",
                RuntimeWarning,
                stacklevel=1,
            )
        if not self._joins:
            self._by_parts.add(micro_batch, output, passes)
            return
        self._edges[micro_batch] = [
            e for x in leaves(output) if STATE.recording and (e := edge_of(x))
        ]
        self._outputs[micro_batch] = map_leaves(_as_leaf, output)
        complete = len(self._outputs) == len(self._rows)
        if complete:
            self._evaluate(micro_batch, passes)
        elif micro_batch in self._due:
            with undone(self._function, _tensors(output)[0].mesh):
                self._evaluate(micro_batch, None)

    def _evaluate(self, latest: int, passes: engine.Passes | None) -> None:
        """Find the outputs' gradients. The last time, ``passes`` gives all other leaves theirs too."""
        parts = [
            self._outputs[at] if at in self._outputs else self._filler(latest, at)
            for at in range(len(self._rows))
        ]
        if len({tuple(x.shape[1:] for x in _tensors(part)) for part in parts}) > 1:
            raise ValueError(
                f"the micro-batches' outputs differ in shape, so loss_fn can't see them joined. {_ADVICE}"
            )
        target = map_leaves(lambda x: x.copy() if isinstance(x, DTensor) else x, self._target)
        with setting(BATCH, rows=range(self._rows[-1].stop)):
            loss = self._function(joined(parts), target)
        edge = loss_edge(loss)
        with no_grad():
            self._total = loss.sum()
        if edge is None:
            return
        seeds = [(edge, spread(1, loss.spec))]
        ends = {
            at: list(filter(None, map(edge_of, leaves(output))))
            for at, output in self._outputs.items()
            if passes or at not in self._gradients
        }
        starts = [end for own in ends.values() for end in own]
        if passes is None:
            found = iter(engine.gradients(seeds, starts, False))
        else:
            passes.run(seeds, [end.node for end in starts])
            found = map(dense_gradient, [end.node for end in starts])
            self._outputs = dict.fromkeys(self._outputs)
        for at, own in ends.items():
            gradients = [next(found) for _ in own]
            used = self._gradients.setdefault(at, gradients)
            if used is not gradients and not all(map(_agree, used, gradients)):
                raise ValueError(
                    "loss_fn couples the rows of a batch, as a root of a mean or a contrastive loss does, "
                    "so a backward pass can't start before all forwards have ended, and the gradients "
                    "are now incomplete: give the Pipe schedule='gpipe'. Or pass reduction='mean', to "
                    "train on the mean of the micro-batches' own losses"
                )

    def _filler(self, known: int, missing: int) -> Any:
        def fill(x: Any) -> Any:
            if not isinstance(x, DTensor):
                return x
            count = len(x) // len(self._rows[known]) * len(self._rows[missing])
            first = Split.balanced(x.mesh, x.spec.splits[0].axes, count)
            return spread(x.detach()[:1], x.spec.replace(splits=(first, *x.spec.splits[1:])))

        return map_leaves(fill, self._outputs[known])

    def seeds(self, micro_batch: int) -> list[engine.Seed]:
        """See :meth:`Result.seeds`."""
        if not self._joins:
            return self._by_parts.seeds(micro_batch)
        pairs = zip(self._edges.pop(micro_batch), self._gradients[micro_batch], strict=True)
        return [(edge, gradient) for edge, gradient in pairs if gradient is not None]

    def whole(self) -> Any:
        """See :meth:`Result.whole`."""
        return self._total if self._joins else self._by_parts.whole()


def _tensors(output: Any) -> list[DTensor]:
    return [x for x in leaves(output) if isinstance(x, DTensor)]


def _has_rows(output: Any, count: int) -> bool:
    """Tell whether all tensors have a row for each sample, or several, as flattened tokens do."""
    tensors = _tensors(output)
    return bool(tensors) and all(
        x.ndim and (len(x) == count or (x.ndim <= 2 and len(x) and not len(x) % count))
        for x in tensors
    )


def _as_leaf(x: Any) -> Any:
    if not isinstance(x, DTensor):
        return x
    return x.detach().requires_grad_(STATE.recording and x.requires_grad)


def _agree(used: DTensor | None, right: DTensor | None) -> bool:
    """Compare two gradients up to rounding. Those that are not finite are so for the unsplit model too."""
    if used is None or right is None:
        return used is right
    if not right.size:
        return True
    with no_grad():
        error, size = float(abs(used - right).max()), float(abs(right).max())
    return error <= 16 * float(finfo(right.dtype).eps) * size or not np.isfinite(size)
