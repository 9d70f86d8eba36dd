"""Gradients that don't follow from the operators that computed a value: given apart, or refused."""

from collections.abc import Callable
from typing import Any

from hpctensor.autograd.graph import edge_of
from hpctensor.autograd.tape import attach, wanted
from hpctensor.core.dispatch import apply
from hpctensor.core.op import Op, Plan, operator
from hpctensor.core.tensor import DTensor
from hpctensor.core.trees import leaves
from hpctensor.layout.spec import DTensorSpec
from hpctensor_kernels import Array


def with_gradient(name: str, derivative: Callable[..., Any]) -> Callable[..., DTensor]:
    """Return ``f(value, *operands)``, which gives a composite's value a gradient of its own.

    It is for composites with steps whose gradients are singular, although that of the whole is not.
    ``derivative(g, *operands)`` returns one for each operand. For higher derivatives, it must not
    use an operand that was computed from the others without a history, if those are ``wanted``.
    """

    def plan(value: DTensorSpec, *given: DTensorSpec) -> Plan:
        return Plan(lambda block, *_: block, value)

    op = Op(name, plan)
    op.differentiate_jointly(lambda g, given: [None, *derivative(g, *given)])
    return lambda value, *given: apply(op, value, *given) if wanted(*given) else value


def without_gradient(name: str, result: DTensor, *sources: Any) -> DTensor:
    """Make backward raise at a result that used the values of tensors as plain numbers."""
    if not wanted(*leaves(sources)):
        return result

    def refuse(gradient: DTensor) -> Any:
        raise NotImplementedError(f"{name}: .detach() what is meant to be a constant")

    copy = result.copy("K")
    attach(name, [copy], [edge_of(x) for x in (result, *leaves(sources))], refuse)
    return copy


@operator("check")
def PROVIDED(x: DTensorSpec, holds: DTensorSpec, *, error: type[Exception], message: str) -> Plan:
    """Copy a tensor if a scalar is true, and otherwise raise. Unlike ``if``, ht.explain can follow it."""

    def kernel(block: Array, holds: Array) -> Array:
        if not holds:
            raise error(message)
        return block

    return Plan(kernel, x)


PROVIDED.differentiate(x=lambda g: g)
PROVIDED.elementwise = True


def differentiable_if(x: DTensor, holds: Any, message: str) -> DTensor:
    """Return a tensor's values, whose derivatives raise unless a scalar is true."""
    return apply(_GUARDED, x, holds, message=message) if wanted(x) else x


@operator("check")
def _GUARDED(x: DTensorSpec, holds: DTensorSpec, *, message: str) -> Plan:
    return Plan(lambda block, _: block, x)


_GUARDED.differentiate(
    x=lambda g, holds, message: apply(
        PROVIDED, g, holds, error=NotImplementedError, message=message
    )
)


def first_order_only(name: str, value: DTensor) -> DTensor:
    """Make higher derivatives raise at a value that was computed to have only the first one right."""
    if not wanted(value):
        return value

    def forward(tangent: DTensor) -> list[DTensor]:
        return [without_gradient(f"{name} has no second derivative", tangent, value)]

    copy = value.copy("K")
    attach(name, [copy], [edge_of(value)], lambda g: [g], forward=forward)
    return copy
