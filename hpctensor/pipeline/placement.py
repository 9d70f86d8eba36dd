"""Getting tensors onto stages: a layer's state for good, and anything else on loan for one step."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hpctensor.autograd import backward as engine
from hpctensor.autograd.graph import Edge, Leaf, edge_of
from hpctensor.autograd.row_sparse import Gradient, RowSparse, from_host
from hpctensor.autograd.table_rows import Rows
from hpctensor.comm.mesh import ProcessMesh
from hpctensor.core.operands import as_tensor
from hpctensor.core.tensor import DTensor, Scalar, wrap
from hpctensor.core.trees import leaves, map_leaves
from hpctensor.layout.spec import DTensorSpec
from hpctensor.layout.split import Split
from hpctensor.nn import Module, Parameter
from hpctensor.nn.parameter import converted
from hpctensor.ops.create.creation import empty


def spec_on(mesh: ProcessMesh, spec: DTensorSpec) -> DTensorSpec:
    """Return a spec on another mesh, cut as before along the axes of the same name and extent."""
    old = spec.mesh
    extents = dict(zip(mesh.dim_names, mesh.shape, strict=True))
    splits = []
    for split in spec.splits:
        kept = [a for a in split.axes if extents.get(old.dim_names[a]) == old.shape[a]]
        axes = [mesh.axis_index(old.dim_names[a]) for a in kept]
        same = old.parts(kept) == old.parts(split.axes)
        splits.append(
            Split(axes, split.ranges) if same else Split.balanced(mesh, axes, split.extent)
        )
    return DTensorSpec.of(mesh, splits, spec.dtype)


def blank(spec: DTensorSpec) -> DTensor:
    """Return what a rank outside its mesh has of a tensor."""
    return empty(spec.shape, spec.dtype, placements=spec)


class GradientMeta(NamedTuple):
    """What the ranks outside a stage must know of a gradient there, whose sum may be pending."""

    sparse: bool
    #: For it, or for each addend of a sparse one: every dim's axes and ranges, and the Partial axes.
    layouts: list[tuple[Any, tuple[int, ...]]]

    @staticmethod
    def of(gradient: Gradient) -> "GradientMeta":
        """Describe a gradient."""
        parts: Any = gradient._addends if isinstance(gradient, RowSparse) else [gradient]
        layouts = [([(s.axes, s.ranges) for s in x.spec.splits], x.spec.partial) for x in parts]
        return GradientMeta(gradient.is_sparse, layouts)

    def blank(self, home: DTensorSpec) -> Gradient:
        """Return what a rank outside the mesh has of it. ``home`` is its spec once it is summed."""
        specs = [
            home.replace(splits=[Split(*split) for split in splits], partial=partial)
            for splits, partial in self.layouts
        ]
        if self.sparse:
            return RowSparse(home, map(Rows.none, specs))
        return wrap(home.mesh.backend.empty(specs[0].local_shape, home.dtype), specs[0])


class Homes:
    """Moves layers to their stages. What several share stays with the first that has it."""

    def __init__(self) -> None:
        self._homes: dict[int, tuple[Parameter, ProcessMesh]] = {}
        self._moved: dict[int, tuple[DTensor, DTensor]] = {}

    def move(self, layer: Module, mesh: ProcessMesh) -> None:
        """Move a layer's parameters and buffers, in place. Collective over both meshes."""
        for parameter in layer.parameters():
            _, home = self._homes.setdefault(id(parameter), (parameter, mesh))
            if parameter.mesh is not home:
                parameter.place_(spec_on(home, parameter.spec))
        for module in layer.modules():
            for name, old in module._own_buffers():
                if id(old) not in self._moved:
                    new = old if old.mesh is mesh else converted(old, spec_on(mesh, old.spec))
                    self._moved[id(old)] = self._moved[id(new)] = old, new
                setattr(module, name, self._moved[id(old)][1])


def batch_size(batch: Any) -> int:
    """Return the length that a batch's arrays and tensors share, leaving out those with no dims."""
    lengths = {len(x) for x in leaves(batch) if isinstance(x, DTensor | np.ndarray) and x.ndim}
    if not lengths:
        raise TypeError(
            "a Pipe needs a tensor or an array to cut into micro-batches, on every rank"
        )
    if len(lengths) > 1:
        raise ValueError(
            f"a Pipe cuts all tensors of a batch along dim 0, but they have lengths {sorted(lengths)}"
        )
    return lengths.pop()


class Loans:
    """The copies that stages work with during one step: micro-batches, and tied weights.

    Each is a leaf on its stage. After the step its gradient goes back the way that it came, so a
    tied weight has one owner, one gradient and one optimizer state. All of this is collective.
    """

    def __init__(self, stages: Sequence[ProcessMesh]) -> None:
        self._stages = stages
        #: The history of each copy, its own leaf, and the history of its original.
        self._debts: list[tuple[Edge, Leaf, Edge | None]] = []
        #: This rank's modules with the name, the original and the copy of each borrowed attribute.
        self._swaps: list[tuple[Module, str, DTensor, DTensor]] = []

    def micro_batch(self, batch: Any, rows: range, mesh: ProcessMesh) -> Any:
        """Return some rows of a batch on a stage, spread evenly over the axes that cut the batch."""

        def cut(x: Any) -> Any:
            if not isinstance(x, DTensor | np.ndarray):
                return x
            part = as_tensor(x[rows.start : rows.stop] if x.ndim else x, mesh)
            spec = spec_on(mesh, part.spec)
            if x.ndim:
                first = Split.balanced(mesh, spec.splits[0].axes, len(rows))
                spec = spec.replace(splits=(first, *spec.splits[1:]))
            return self._copy(part, spec)

        return map_leaves(cut, batch)

    def bound(self, function: Any, mesh: ProcessMesh) -> Any:
        """Return a function, and for a ``functools.partial`` one with its tensors on a stage."""
        if not isinstance(function, partial):
            return function
        args, keywords = map_leaves(
            lambda x: self._copy(x, spec_on(mesh, x.spec)) if isinstance(x, DTensor) else x,
            (function.args, function.keywords),
        )
        return partial(function.func, *args, **keywords)

    def borrow(self, layers: Iterable[Module], mesh: ProcessMesh) -> None:
        """Copy to a mesh the tensors that some layers on it have, and that lie elsewhere."""
        copies: dict[int, DTensor] = {}
        for module in {id(m): m for layer in layers for m in layer.modules()}.values():
            for name, x in module._own(DTensor):
                # Any other tensor on a stage is one that a layer has made, and other ranks lack.
                known = isinstance(x, Parameter) or name in module._persistent
                if x.mesh is not mesh and (known or x.mesh not in self._stages):
                    if id(x) not in copies:
                        copies[id(x)] = self._copy(x, spec_on(mesh, x.spec))
                    if mesh.rank is not None:
                        self._swaps.append((module, name, x, copies[id(x)]))

    def _copy(self, tensor: DTensor, spec: DTensorSpec) -> DTensor:
        moved = tensor.reshard(spec)
        moved = moved[()] if type(tensor) is Scalar else moved
        edge = edge_of(moved)
        copy = Parameter(moved, False) if isinstance(tensor, Parameter) else moved.detach()
        if edge is not None:
            self._debts.append((edge, copy.requires_grad_()._track.leaf, edge_of(tensor)))
        return copy

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Give this rank's modules the copies in place of the originals."""
        for module, name, _, copy in self._swaps:
            vars(module)[name] = copy
        try:
            yield
        finally:
            for module, name, original, _ in self._swaps:
                vars(module)[name] = original

    def check(self) -> None:
        """Raise if a layer has changed a copy, since that would be lost."""
        for module, name, _, copy in self._swaps:
            if vars(module).get(name) is not copy or copy._buffer.changed:
                raise RuntimeError(
                    f"{type(module).__name__} changes its {name!r}, of which this stage has only a "
                    "copy: make that a buffer, and keep all layers that share it on one rank. A "
                    "loss_fn has only copies, so it must keep its totals in numbers or NumPy arrays"
                )

    def owed(self) -> dict[int, Any]:
        """Return by number the copies that have a gradient on this rank, with a sparse one's rows."""
        return {
            at: leaf.grad._on_host() if leaf.grad.is_sparse else None
            for at, (_, leaf, _) in enumerate(self._debts)
            if leaf.grad is not None
        }

    def repay(self, owed: dict[int, Any]) -> None:
        """Send the gradients of some copies on to their sources."""
        seeds: list[engine.Seed] = []
        for at, rows in sorted(owed.items()):
            edge, leaf, original = self._debts[at]
            if rows is not None and original is not None:  # They have come with the report.
                seeds.append((original, from_host(original.spec.mesh, edge.spec.shape, *rows)))
            else:
                seeds.append((edge, blank(edge.spec) if leaf.grad is None else leaf.grad))
        engine.accumulate(seeds, False)
