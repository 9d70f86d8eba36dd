"""Derivatives of linear solves, by more solves, without a tape of how the solution was found.

If ``A @ x == b``, a change of ``A`` and ``b`` changes ``x`` by the inverse of ``A`` times the change
of the residual ``b - A @ x``. That is the tangent. One solve with ``A.H`` turns the gradient of ``x``
into that of the residual, and autograd carries it on to ``b`` and to whatever the operator captures.
Those solves get their derivatives in the same way, and so on to any order.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from hpctensor.autograd import backward as engine
from hpctensor.autograd.cotangents import spread
from hpctensor.autograd.graph import FORWARD, Edge, edge_of, serials, taped
from hpctensor.autograd.saved import Saved, save
from hpctensor.autograd.tape import attach
from hpctensor.autograd.transforms import alias_of, detach, enable_grad, no_grad
from hpctensor.core.state import STATE, setting
from hpctensor.core.tensor import DTensor
from hpctensor.scipy.sparse.linalg.pullback import Product, history_of
from hpctensor_kernels.dtypes import is_inexact


class Frozen(NamedTuple):
    """An operator as it was at the time of a solve, although the program may have changed it since.

    Its functions take a vector, and whether the operator's adjoint is meant.
    """

    #: Solves or raises. It is called under ``no_grad``.
    solve: Callable[[DTensor, bool], DTensor]
    #: Multiplies, with the derivatives of the vector and of what the operator captures.
    times: Callable[[DTensor, bool], DTensor]


def with_adjoint(
    name: str,
    x: DTensor,
    product: Product | None,
    b: DTensor,
    freeze: Callable[[], Frozen],
    *,
    adjoint: bool = False,
) -> DTensor:
    """Return ``x``, which was solved for under ``no_grad``, with the derivatives of a solution.

    ``product(x)`` gives ``b``, and is None if the operator is constant. If any derivative is wanted,
    ``freeze()`` is called now. It returns that operator, or if ``adjoint`` its adjoint.

    If ``x`` has a history already, that is of unknowns which are given, and which solves leave out.
    """
    if not STATE.recording:
        return x
    since = next(serials)
    image = None if product is None else history_of(product(x))
    if not any(edges := [edge_of(b), image, edge_of(x)]):
        return x
    sources = _sources(taped(image), since)
    x = detach(x)
    solution = _Solution(name, freeze(), adjoint, image is not None, edges[2] is not None, sources)
    forward = partial(solution.tangent, x, product, FORWARD.levels)
    attach(name, [x], [*edges, *sources], solution.gradients, any_order=True, forward=forward)
    if sources and (edge := taped(edge_of(x))) is not None:
        solution.keep(x, edge)
    return x


def _sources(image: Edge | None, since: int) -> list[Edge]:
    """Return an edge to each result of the nodes from which a product's history starts."""
    nodes = [edge.node for edge in engine.other_sources(image, [], since)] if image else []
    return [
        Edge(node, index, (), spec)
        for node in nodes
        for index, spec in enumerate(node.specs)
        if is_inexact(spec.dtype)
    ]


class _Solution:
    """The derivatives of one solve. Its edges are ``b``, the product, the given unknowns and ``sources``.

    The product was recorded with the solution as a constant, which serves for first derivatives.
    Higher ones need how the solution changes too, so they go round it, straight to its ``sources``.
    """

    def __init__(
        self, name: str, A: Frozen, adjoint: bool, varies: bool, given: bool, sources: list[Edge]
    ) -> None:
        self._name, self._A, self._adjoint = name, A, adjoint
        self._varies, self._given, self._sources = varies, given, sources
        self._kept: tuple[Saved, Any] | None = None

    def keep(self, x: DTensor, edge: Edge) -> None:
        """Save the solution. Its node holds this object, so that is referred to weakly."""
        saved = save(x)
        saved.always_copy = True
        self._kept = saved, weakref.ref(edge.node)

    def _solved(self, b: DTensor, adjoint: bool) -> DTensor:
        with no_grad():
            x = self._A.solve(b, adjoint)
        product = (lambda z: self._A.times(z, adjoint)) if self._varies else None
        return with_adjoint(self._name, x, product, b, lambda: self._A, adjoint=adjoint)

    def gradients(self, g: DTensor) -> list[Any]:
        """Return the gradient of each edge."""
        y = self._solved(g, not self._adjoint)
        if not STATE.recording or self._kept is None:
            return [y, -y if self._varies else None, g]
        saved, node = self._kept
        x = saved.revived(Edge(node(), 0, (), saved.spec))
        with enable_grad():
            start = alias_of(y, history=True)
            image = self._A.times(start, not self._adjoint)
        found: list[Any] = []
        if (end := taped(edge_of(image))) is not None:
            inputs = [*self._sources, *filter(None, [taped(edge_of(start))])]
            found = engine.gradients(
                [(end, -x)], inputs, True, create_graph=STATE.taping, independent=True
            )
        return [y, None, g - image if self._given else None, *found[: len(self._sources)]]

    def tangent(
        self, x: DTensor, product: Any, levels: tuple[Any, ...], *given: Any
    ) -> list[DTensor]:
        """Return the solution's tangent, from those of the edges."""
        of_b, of_product, of_given = given[:3]
        change = spread(0, x.spec) if of_b is None else of_b
        if of_product is not None:  # It is found again, since enclosing calls need x's own changes.
            level, again = levels[len(FORWARD.levels)], save(x).revived(edge_of(x))
            with setting(FORWARD, levels=(*FORWARD.levels, level)):
                slope = level.tangent(history_of(product(again)))
            change = change if slope is None else change - slope
        if of_given is None:
            return [self._solved(change, self._adjoint)]
        change = change - self._A.times(of_given, self._adjoint)
        return [of_given + self._solved(change, self._adjoint)]
