"""Adding gradients to a leaf's ``grad``, and ``no_sync``, which leaves their sums over ranks pending."""

import threading
from collections.abc import Collection, Iterable

import numpy as np

from hpctensor.autograd.addends import pending_sum
from hpctensor.autograd.buckets import Buckets
from hpctensor.autograd.graph import Leaf, edge_of, sever
from hpctensor.autograd.row_sparse import Gradient, RowSparse
from hpctensor.core.state import STATE, GradMode
from hpctensor.core.tensor import DTensor


class _Unsynced(threading.local):
    #: For each ``no_sync`` that is open: its leaves, or None for all.
    scopes: tuple[Collection[Leaf] | None, ...] = ()


UNSYNCED = _Unsynced()


def is_unsynced(leaf: Leaf) -> bool:
    """Tell whether a backward pass is to leave the sum of a leaf's gradient pending."""
    scopes = UNSYNCED.scopes
    return bool(scopes) and any(leaves is None or leaf in leaves for leaves in scopes)


def is_pending(leaf: Leaf) -> bool:
    """Tell whether a leaf's ``grad`` has yet to be summed over ranks, or put in its layout."""
    if isinstance(gradient := leaf.grad, RowSparse):
        return not gradient.is_coalesced()
    return gradient is not None and gradient._spec is not leaf.grad_spec


def add_to(leaf: Leaf, gradient: Gradient, owned: bool, buckets: Buckets, defer: bool) -> None:
    """Add to a leaf's ``grad``: at once if the sum is to be ``defer``-red, and else by ``flush``."""
    before = leaf.grad
    if isinstance(gradient, RowSparse):
        if not isinstance(before, DTensor):
            addends = gradient._addends if before is None else before._addends + gradient._addends
            leaf.grad = sparse = RowSparse(leaf.grad_spec, addends)
            if defer:
                sparse._compact()
            else:
                sparse.coalesce()
        elif defer or is_pending(leaf) or edge_of(before) is not None:
            *others, last = gradient._dense_addends()
            for addend in others:
                add_to(leaf, addend, True, buckets, True)
            add_to(leaf, last, True, buckets, defer)
        else:
            gradient._update(before, np.add)
        return
    if isinstance(before, RowSparse):
        leaf.grad = None
        for addend in before._dense_addends():
            add_to(leaf, addend, True, buckets, True)
        before = leaf.grad
    if before is not None and (is_pending(leaf) or (defer and gradient._spec.partial)):
        assert isinstance(before, DTensor)
        if edge_of(before) is None and (total := pending_sum(before, gradient)) is not None:
            gradient, owned = total, True
            leaf.grad = before = None
        elif is_pending(leaf):
            leaf.grad = before.reshard(leaf.grad_spec)
    if defer and before is None and gradient._spec.partial:
        plain = owned and gradient._view is None and type(gradient) is DTensor
        leaf.grad = gradient if plain else gradient.reshard(gradient._spec)
    elif defer:  # A later addend must find this one in ``grad``, and not waiting in a bucket.
        _store(leaf, gradient.reshard(leaf.grad_spec))
    else:
        buckets.deliver(gradient, owned, leaf.grad_spec, lambda total: _store(leaf, total))


def _store(leaf: Leaf, total: DTensor) -> None:
    if leaf.grad is None:
        leaf.grad = total
    elif STATE.recording:
        leaf.grad = leaf.grad + total
    elif edge_of(leaf.grad) is not None:  # Its history would no longer be true of it.
        sever(total := leaf.grad + total)
        leaf.grad = total
    else:
        leaf.grad += total


def synchronize(leaves: Iterable[Leaf | None]) -> None:
    """Take the pending sums of some leaves' gradients. Small ones share an all-reduce."""
    if pending := [leaf for leaf in leaves if leaf is not None and is_pending(leaf)]:
        buckets = Buckets()
        with GradMode(False):
            for leaf in pending:
                if (gradient := leaf.grad) is not None:
                    leaf.grad = None
                    add_to(leaf, gradient, True, buckets, False)
            buckets.flush()
