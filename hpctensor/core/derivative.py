"""How an operator declares its gradient."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class Derivative(NamedTuple):
    """A function from the gradient of an operator's result to those of the operands at ``places``.

    Its first parameter is that gradient, or for several results a tuple with None for unused ones.
    The names of the others say what it needs, and only that is saved:

    - an operand's name, that of the planner's ``*args``, or ``operands`` for all of them; with
      ``_spec`` added, just the spec, and with ``_order``, the dims in memory order;
    - ``out`` for the result, and ``out_spec``; of several results, ``extras`` for all but the first;
    - a static argument's name, for which it needs a default if callers may leave that out;
    - ``needs``, which tells for each of ``places`` whether that gradient is wanted.

    It is written in public operators, so placements can't make it wrong, and recording it gives
    derivatives of higher order. It must be linear in the gradient: forward mode transposes it.
    It may return None for zero, and need not undo broadcasting or casts. For complex values it
    follows PyTorch: a holomorphic function multiplies by the conjugate of its derivative. It must
    not write to its arguments.
    """

    function: Callable[..., Any]
    places: tuple[int, ...]
    #: Whether it returns a sequence, with an entry for each of ``places``.
    joint: bool
    wants: tuple[str, ...]
    #: It is for the calls whose static arguments have these values, where None is one left out.
    case: Mapping[str, Any]

    @staticmethod
    def of(
        function: Callable[..., Any],
        places: tuple[int, ...],
        joint: bool,
        case: Mapping[str, Any] | None,
    ) -> "Derivative":
        """Read what a function needs from its parameters."""
        wants = tuple(inspect.signature(function).parameters)[1:]
        return Derivative(function, places, joint, wants, case or {})
