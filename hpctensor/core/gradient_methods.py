"""The methods of a tensor that have PyTorch's names. Each only forwards to autograd."""

from typing import Any, Self

from hpctensor.core.table import SPECIALS


class GradientMethods:
    """The part of DTensor that concerns gradients."""

    __slots__ = ()

    @property
    def requires_grad(self) -> bool:
        """Whether gradients flow to this tensor."""
        return bool(SPECIALS["requires grad"](self))

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        SPECIALS["require grad"](self, wanted)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Make this tensor a leaf whose ``grad`` backward fills, or stop that. Return the tensor."""
        self.requires_grad = requires_grad
        return self

    @property
    def is_leaf(self) -> bool:
        """Whether this tensor was not computed from one that requires a gradient."""
        return bool(SPECIALS["is leaf"](self))

    @property
    def grad(self) -> Any:
        """For a leaf, the sum of the gradients that have reached it, in its placements; else None."""
        return SPECIALS["grad"](self)

    @grad.setter
    def grad(self, gradient: Any) -> None:
        SPECIALS["set grad"](self, gradient)

    def backward(
        self,
        gradient: Any = None,
        retain_graph: bool | None = False,
        create_graph: bool = False,
        inputs: Any = None,
    ) -> None:
        """Add this tensor's gradient to the ``grad`` of every leaf behind it. Collective.

        Parameters
        ----------
        gradient : array_like, optional
            The gradient of this tensor itself. By default ones, whatever its shape.
        retain_graph : bool, optional
            Keep the saved values, so that backward can run through them again.
        create_graph : bool, optional
            Record this pass too, so that the gradients can be differentiated in turn. It keeps the
            saved values, which those need.
        inputs : tensor or iterable of tensors, optional
            The only leaves that get a gradient. Work that leads to none of them is skipped.
        """
        SPECIALS["backward"](self, gradient, retain_graph, create_graph, inputs)

    def detach(self) -> Any:
        """Return a tensor with the same memory and no history."""
        return SPECIALS["detach"](self)
