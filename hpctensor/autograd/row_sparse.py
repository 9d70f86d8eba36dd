"""RowSparse: the gradient of a table that was looked up with ``sparse=True``."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np

from hpctensor.autograd.table_rows import Rows
from hpctensor.autograd.tape import wanted
from hpctensor.comm.collectives import AxisGroup
from hpctensor.comm.mesh import ProcessMesh
from hpctensor.core.buffer import Buffer
from hpctensor.core.dispatch import writable
from hpctensor.core.observe.profile import attributed
from hpctensor.core.operands import SCALARS, as_tensor, is_operand
from hpctensor.core.state import need_values
from hpctensor.core.tensor import DTensor, wrap
from hpctensor.core.views import read_only
from hpctensor.layout.placements import Placement
from hpctensor.layout.spec import DTensorSpec
from hpctensor.layout.split import Shape, Split
from hpctensor_kernels import Array

_NAME = "a sparse gradient"


class RowSparse:
    """A table of which few rows are not zero, with the methods of PyTorch's sparse COO tensors.

    A rank lists the rows of its own block, each once and in order, so it is always coalesced. It can
    be scaled, and added to others and to tensors. For all else there is ``to_dense``.
    """

    is_sparse, requires_grad, ndim = True, False, 2
    __array_ufunc__ = None

    def __init__(self, spec: DTensorSpec, addends: Iterable[Rows] = ()) -> None:
        """The ``addends`` may have any layouts on the spec's mesh, and are summed when first needed."""
        self._spec, self._addends = spec.replace(partial=()), list(addends)

    @property
    def spec(self) -> DTensorSpec:
        """That of the dense table."""
        return self._spec

    @property
    def mesh(self) -> ProcessMesh:
        """The mesh that it lives on."""
        mesh: ProcessMesh = self._spec.mesh
        return mesh

    @property
    def placements(self) -> tuple[Placement, ...]:
        """One placement for each mesh axis."""
        return self._spec.placements

    @property
    def shape(self) -> Shape:
        """That of the dense table."""
        return self._spec.shape

    @property
    def dtype(self) -> "np.dtype[Any]":
        """The type of the elements."""
        return self._spec.dtype

    @property
    def data(self) -> Self:
        """This gradient, which has no history."""
        return self

    def coalesce(self) -> Self:
        """Return this gradient. It communicates only to take a sum that ``no_sync`` has put off."""
        self._rows()
        return self

    def is_coalesced(self) -> bool:
        """Tell whether each row is listed once, as it is unless ``no_sync`` has put a sum off."""
        return len(self._addends) < 2 and all(x.spec is self._spec for x in self._addends)

    def indices(self) -> DTensor:
        """Return the ascending ids, read-only, with shape (1, n). Collective if the rows are sharded."""
        ids = self._rows().ids
        return self._listed(ids[None], (Split.whole(1), self._split()))

    def values(self) -> DTensor:
        """Return the rows of ``indices``, read-only. Collective if the table's rows are sharded."""
        return self._listed(self._rows().values, (self._split(), self._spec.splits[1]))

    _indices, _values = indices, values

    def _nnz(self) -> int:
        return self._split().extent

    def to_dense(self) -> DTensor:
        """Return the whole table as a new tensor, in its placements."""
        need_values("to_dense")
        return wrap(self._rows().block(), self._spec)

    def numpy(self, root: int | None = None) -> Any:
        """Assemble the whole table, as :meth:`DTensor.numpy` does. Collective."""
        return self.to_dense().numpy(root)

    def copy(self) -> "RowSparse":
        """Return a gradient that later changes to this one don't reach."""
        return RowSparse(self._spec, self._addends)

    __copy__ = copy

    def detach(self) -> Self:
        """Return this gradient, which has no history."""
        return self

    def _rows(self) -> Rows:
        """Return this rank's rows. Collective, unless it ``is_coalesced``."""
        if not (self._addends and self.is_coalesced()):
            self._addends = [attributed(_NAME, self._total, self._spec)]
        return self._addends[0]

    def _total(self, spec: DTensorSpec) -> Rows:
        self._compact()
        return Rows.joined([x.moved(spec) for x in self._addends] or [Rows.none(spec)])

    def _compact(self) -> None:
        """Sum the addends that are laid out alike, which needs no other rank."""
        self.mesh.backend.activate()
        alike: dict[DTensorSpec, list[Rows]] = {}
        for addend in self._addends:
            alike.setdefault(addend.spec, []).append(addend)
        self._addends = list(map(Rows.joined, alike.values()))

    def _dense_addends(self) -> list[DTensor]:
        """Return tensors that add up to this. Those that can stay pending sums do."""
        self._compact()
        found = []
        for addend in self._addends:
            pending = set(addend.spec.partial) - set(self._spec.tiling.axes)
            rows = attributed(_NAME, addend.moved, self._spec.replace(partial=tuple(pending)))
            found.append(wrap(rows.block(), rows.spec))
        return found or [self.to_dense()]

    def _placed(self, spec: DTensorSpec) -> "RowSparse":
        """Return a copy with another layout, dtype or device. It moves when it is first needed."""
        if spec.mesh is self.mesh:
            return RowSparse(spec, self._addends)
        bring = spec.mesh.backend.bring
        return RowSparse(spec, (
            Rows(DTensorSpec.of(spec.mesh, x.splits, x.dtype, x.partial), bring(ids), bring(values))
            for x, ids, values in self._addends
        ))  # fmt: skip

    def _on_host(self) -> tuple[Array, Array]:
        """Return all ids and their whole rows, on every rank. Collective."""
        whole = self._placed(DTensorSpec.replicated(self.mesh, self.shape, self.dtype))._rows()
        return self.mesh.backend.to_host(whole.ids), self.mesh.backend.to_host(whole.values)

    def _split(self) -> Split:
        """Return how the list of all rows is cut: as the table's rows are."""
        self.mesh.require_member("listing the rows of a sparse gradient")
        need_values("listing the rows of a sparse gradient")
        split, count = self._spec.splits[0], len(self._rows().ids)
        counts = AxisGroup(self.mesh, split.axes).all_gather(np.array(count), "metadata")
        order, stops = np.argsort(split.table[:, 0], kind="stable"), np.empty_like(counts)
        stops[order] = counts[order].cumsum()
        return Split(split.axes, np.stack([stops - counts, stops], 1))

    def _listed(self, block: Array, splits: tuple[Split, Split]) -> DTensor:
        spec = DTensorSpec.of(self.mesh, splits, block.dtype)
        return read_only(wrap(self.mesh.backend.xp.ascontiguousarray(block), spec))

    def _change(self, function: Callable[[Array], Array]) -> Self:
        """Replace the values by a function of them."""
        spec, ids, values = self._rows()
        self.mesh.backend.activate()
        self._addends = [Rows(spec, ids, function(values).astype(spec.dtype, copy=False))]
        return self

    def __imul__(self, factor: Any) -> Self:
        number = _number(factor, self.dtype)
        return self._change(lambda values: values * number)

    def __itruediv__(self, divisor: Any) -> Self:
        number = _number(divisor, self.dtype)
        return self._change(lambda values: values / number)

    def __mul__(self, factor: Any) -> "RowSparse":
        return self.coalesce().copy().__imul__(factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> "RowSparse":
        return self.coalesce().copy().__itruediv__(divisor)

    def __neg__(self) -> "RowSparse":
        return self * -1

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, RowSparse):
            return self.to_dense() + other if is_operand(other) else NotImplemented
        self._require_like(other)
        spec = self._spec.replace(dtype=np.result_type(self.dtype, other.dtype))
        return RowSparse(spec, self._addends + other._addends).coalesce()

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        return self + -other if isinstance(other, RowSparse) else self.to_dense() - other

    def __rsub__(self, other: Any) -> Any:
        return other - self.to_dense()

    def __setitem__(self, index: Any, value: Any) -> None:
        if index is not Ellipsis or not isinstance(value, SCALARS) or value != 0:
            raise TypeError("a sparse gradient can only be cleared, by [...] = 0: use .to_dense()")
        self._addends = []

    def _update(self, target: DTensor, function: Any) -> DTensor:
        """Do ``target += self`` or ``target -= self``, at the cost of the listed rows."""
        if function not in (np.add, np.subtract):
            self.__array__()
        self._require_like(target)
        fits = target._writeable and np.can_cast(self.dtype, target.dtype, "same_kind")
        if wanted(target) or not fits:
            updated: DTensor = function(target, self.to_dense(), out=target)
            return updated
        block = writable(target, function.__name__)
        rows = self.coalesce()._placed(target._spec)._rows()
        write_rows(target, rows._replace(values=function(block[rows.offsets], rows.values)))
        return target

    def _require_like(self, other: "DTensor | RowSparse") -> None:
        if other.mesh is not self.mesh or other.shape != self.shape:
            raise ValueError(
                f"a sparse gradient of shape {self.shape} on {self.mesh} can't be added to a table "
                f"of shape {other.shape} on {other.mesh}"
            )

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("this takes dense tensors, not a sparse gradient: use its .to_dense()")

    # Python's own ``==`` would compare identities, and say nothing.
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __array__
    __abs__ = __pow__ = __matmul__ = __rmatmul__ = __getitem__ = __array__
    __hash__ = object.__hash__

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            hint = ": use its .to_dense() or .values()" if hasattr(DTensor, name) else ""
            raise AttributeError(f"a sparse gradient has no attribute {name!r}{hint}")

    def __deepcopy__(self, memo: object) -> "RowSparse":
        return self.copy()

    def __reduce__(self) -> Any:
        if not self.mesh.is_alone:
            raise TypeError(
                f"a sparse gradient on {self.mesh} can't be pickled: pickle .indices().numpy() and "
                ".values().numpy() instead"
            )
        return from_host, (self.mesh, self.shape, *self._on_host())

    def __repr__(self) -> str:
        return (
            f"RowSparse(shape={self.shape}, dtype={self.dtype}, placements={list(self.placements)}, "
            f"mesh={self.mesh}, with {sum(len(x.ids) for x in self._addends)} rows on this rank)"
        )


#: What a leaf's ``grad`` may be.
Gradient = DTensor | RowSparse


def from_host(mesh: ProcessMesh, shape: Shape, ids: Array, values: Array) -> RowSparse:
    """Return a replicated gradient, given its distinct, ascending ids and their rows."""
    spec, bring = DTensorSpec.replicated(mesh, shape, values.dtype), mesh.backend.bring
    return RowSparse(spec, [] if mesh.rank is None else [Rows(spec, bring(ids), bring(values))])


def _number(value: Any, dtype: "np.dtype[Any]") -> Any:
    if not is_operand(value) or np.ndim(value):
        raise TypeError("a sparse gradient can only be scaled by one number: use its .to_dense()")
    number = as_tensor(value).item() if not isinstance(value, SCALARS) else value
    if np.iscomplexobj(number) and dtype.kind != "c":
        raise TypeError("a real sparse gradient can't be scaled by a complex number")
    return number


class RowLog(Buffer):
    """A buffer that notes which rows are written, so that only those need be sent to replicas."""

    def __init__(self) -> None:
        super().__init__(dense=False)
        #: What each ``write_rows`` has written, or None after any other write.
        self.writes: list[Rows] | None = []

    def written(self) -> None:
        """See :meth:`Buffer.written`."""
        super().written()
        self.writes = None


def write_rows(table: DTensor, rows: Rows, *, recorded: bool = False) -> None:
    """Overwrite some rows of a table, which has their layout. See ``writable`` for ``recorded``."""
    writable(table, "writing rows", recorded=recorded)[rows.offsets] = rows.values
    buffer = table._buffer
    earlier = buffer.writes if isinstance(buffer, RowLog) else None
    buffer.written()
    if isinstance(buffer, RowLog) and earlier is not None:
        buffer.writes = [*earlier, rows]
