"""The methods of a tensor that have PyTorch's names. Each only forwards to autograd."""

from typing import Any, Self

from hpctensor.core.table import SPECIALS


class GradientMethods:
    """The part of DTensor that concerns gradients."""

    __slots__ = ()
    #: Only the gradient of a table that was looked up with ``sparse=True`` is.
    is_sparse = False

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

    def to_local(self, *, grad_placements: Any = None, mesh: Any = None) -> Any:
        """Return a copy of this rank's block, or addend, as a tensor of its own that gradients cross.

        Backward through it is collective. :func:`from_local` leads back.

        Parameters
        ----------
        grad_placements : sequence of placements, optional
            How the ranks' gradients make up this tensor's. Along a Replicate axis they must by
            default be equal, or backward raises. Give Partial there to have them added up.
        mesh : ProcessMesh, optional
            Of this rank alone: by default the default mesh if that is one, and else ``mesh.alone()``.
        """
        return SPECIALS["to local"](self, mesh, grad_placements)

    def to_dense(self) -> Self:
        """Return this tensor. A sparse gradient's method of this name fills in its zeros."""
        return self

    def detach(self) -> Any:
        """Return a tensor with the same memory and no history."""
        return SPECIALS["detach"](self)
