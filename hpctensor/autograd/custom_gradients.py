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
    ``derivative(g, *operands)`` returns one for each operand.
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
