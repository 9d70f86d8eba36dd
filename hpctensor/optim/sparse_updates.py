"""An optimizer's update of only those rows of a table that a sparse gradient lists."""

from typing import Any

import numpy as np

from hpctensor.autograd.row_sparse import RowSparse, write_rows
from hpctensor.autograd.table_rows import Rows
from hpctensor.comm.collectives import AxisGroup
from hpctensor.core.dispatch import readable, writable
from hpctensor.core.observe.profile import attributed
from hpctensor.core.state import need_values
from hpctensor.core.tensor import DTensor
from hpctensor_kernels.optimizer_update import Update


def refusal(name: str) -> RuntimeError:
    """Return the error of an optimizer that has met a sparse gradient."""
    return RuntimeError(
        f"{name} does not support sparse gradients: give the tables to SparseAdam, SGD or Adagrad, "
        "or make them with sparse=False"
    )


def update_rows(
    update: Update, p: DTensor, g: RowSparse, state: tuple[Any, ...], options: tuple[Any, ...]
) -> None:
    """Gather the rows of a parameter and its state, run the dense update on them, and put them back.

    State that is sparse itself is updated in all its rows, as if their gradient were zero.
    """
    spec = p._spec
    rows = (g if g.spec is spec else g._placed(spec))._rows()
    spec.mesh.backend.activate()
    for kept in state:
        if isinstance(kept, RowSparse):
            rows = _among(rows, kept._rows())
    offsets, blocks = rows.offsets, list[Any]()
    for x in (p, *state):
        if isinstance(x, RowSparse):
            blocks.append(_among(x._rows(), rows).values)
        else:
            blocks.append(x if x is None else writable(x, update.name)[offsets])
    sets = [[blocks[0], rows.values, *blocks[1:]]]
    attributed(update.name, update, spec.mesh.backend, sets, options)
    for x, block in zip((p, *state), blocks, strict=True):
        if isinstance(x, RowSparse):
            x._addends = [Rows(x.spec, rows.ids, block)]
        elif x is not None:
            write_rows(x, Rows(x._spec, rows.ids, block))


def nonzero_rows(table: DTensor) -> RowSparse:
    """List the rows of a table that are not all zeros. Collective if its columns are sharded."""
    spec, mesh = table._spec, table.mesh
    if mesh.rank is None:
        return RowSparse(spec)
    need_values("listing the rows of a table", mesh)
    block = readable(table, "listing the rows of a table")
    mesh.backend.activate()
    used = (block != 0).sum(1)
    offsets = np.flatnonzero(AxisGroup(mesh, spec.splits[1].axes).all_reduce(used))
    return RowSparse(spec, [Rows(spec, offsets + spec.box[0][0], block[offsets])])


def _among(rows: Rows, others: Rows) -> Rows:
    """Return a copy of some rows, with zeros for those that only the others list."""
    ids = np.unique(np.concatenate([rows.ids, others.ids]))
    values = rows.spec.mesh.backend.xp.zeros((len(ids), rows.values.shape[1]), rows.spec.dtype)
    values[np.searchsorted(ids, rows.ids)] = rows.values
    return Rows(rows.spec, ids, values)
