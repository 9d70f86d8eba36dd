"""Gradients of linear solves, by the adjoint system, without a tape of how the solution was found.

If ``A @ x == b``, a change of ``A`` and ``b`` changes ``x`` by the inverse of ``A`` times the change
of the residual ``b - A @ x``. So one solve with ``A.H`` turns the gradient of ``x`` into that of the
residual, and autograd carries it on to ``b`` and to whatever the operator captures.
"""

from collections.abc import Callable
from typing import Any

from hpctensor.autograd.graph import edge_of
from hpctensor.autograd.tape import attach
from hpctensor.autograd.transforms import detach
from hpctensor.core.state import STATE
from hpctensor.core.tensor import DTensor
from hpctensor.scipy.sparse.linalg.pullback import Product, history_of


def with_adjoint(
    name: str, x: DTensor, product: Product, b: DTensor, adjoint_solver: Callable[[], Product]
) -> DTensor:
    """Return ``x``, which was solved for under ``no_grad``, with the history of a solution.

    ``product(x)`` is ``A @ x``, of ``b``'s shape. If any gradient is wanted, ``adjoint_solver()`` is
    called now. It returns the function that backward calls, which solves ``A.H @ y == g`` for ``y``
    or raises. That must solve with ``A`` as it is now, although the program may change it meanwhile.

    If ``x`` has a history already, that is of unknowns which are given, and which ``y`` leaves out.
    """
    if not STATE.recording:
        return x
    edges = [edge_of(b), history_of(product(x)), edge_of(x)]
    if any(edges):
        solve = adjoint_solver()

        def backward(gradient: DTensor) -> list[Any]:
            y = solve(gradient)
            return [y, None if edges[1] is None else -y, gradient]

        x = detach(x)
        attach(name, [x], edges, backward)
    return x
