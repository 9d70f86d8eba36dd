"""Parameter: a tensor that modules own and optimizers change."""

import copy
from typing import TYPE_CHECKING, Any, Self

from hpctensor.autograd.graph import Track, set_track
from hpctensor.autograd.row_sparse import Gradient, RowSparse
from hpctensor.autograd.transforms import no_grad
from hpctensor.comm.mesh import ProcessMesh, default_mesh
from hpctensor.core.assign import assign
from hpctensor.core.distribute import layout_for
from hpctensor.core.operands import as_tensor
from hpctensor.core.state import need_values
from hpctensor.core.tensor import DTensor, Scalar
from hpctensor.layout.dist_attr import DistAttr
from hpctensor.layout.placements import Replicate
from hpctensor.layout.spec import DTensorSpec, as_shape
from hpctensor.ops.create.creation import empty


class Parameter(DTensor):
    """A leaf tensor that a module lists among its parameters when it is made an attribute.

    Unlike other tensors, it takes attributes of your own, such as ``p.lr_scale = 0.1``.

    Parameters
    ----------
    data : array_like
        A tensor keeps its placements, and shares its memory. Anything else is copied, and
        replicated on the default mesh.
    requires_grad : bool, optional
    mesh : ProcessMesh, optional
    placements : sequence of placements or DistAttr, optional
        With either of these, the parameter is a copy that is placed so.
    """

    __slots__ = ()
    _guarded = True

    def __init__(
        self, data: Any, requires_grad: bool = True, *, mesh: Any = None, placements: Any = None
    ) -> None:
        if not isinstance(data, DTensor) or mesh is not None or placements is not None:
            data = as_tensor(data, _home(mesh, placements))
            with no_grad():
                data = data.reshard(state_spec(data.shape, data.dtype, mesh, placements))
        need_values("making a Parameter")
        self._track = None
        self._take(data.reshard([Replicate()] * data.mesh.ndim) if type(data) is Scalar else data)
        self.requires_grad = requires_grad

    @property
    def data(self) -> DTensor:
        """The values, without a history. Setting it copies values in, and keeps the layout."""
        values: DTensor = self.detach()
        return values

    @data.setter
    def data(self, values: Any) -> None:
        values = as_tensor(values, self.mesh)
        if values.shape != self.shape:
            raise ValueError(
                f"a Parameter of shape {self.shape} can't take data of shape {values.shape}: make a new one"
            )
        with no_grad():
            assign(self, values if values.mesh is self.mesh else values.reshard(self.spec))

    def place_(self, placements: Any, mesh: ProcessMesh | None = None) -> Self:
        """Move the values, and any gradient, to other placements. Collective over both meshes.

        The parameter stays the same object, so tied weights and optimizers follow it. Views that
        were taken of it before must not be used again.
        """
        spec = layout_for(mesh, placements, self.shape, self.dtype, self.mesh)
        self._become(_without_partial(spec))
        return self

    def _become(self, spec: DTensorSpec) -> None:
        """Change the layout or the dtype in place."""
        if spec is self.spec:
            return
        self._require_values("placing a Parameter", write=True)
        leaf = self._track and self._track.leaf
        self._take(converted(self, spec))
        if leaf is not None:
            # The leaf lives on, so that a backward pass that is still to come reaches it.
            leaf.specs, leaf.grad_spec = (spec,), spec
            leaf.grad = None if leaf.grad is None else _converted_gradient(leaf.grad, spec)
            set_track(self, Track(leaf, 0, leaf))

    def _take(self, tensor: DTensor) -> None:
        tensor._require_values("making a Parameter")
        twin = tensor.detach()
        self._local, self._spec = twin._local, twin._spec
        self._buffer, self._view, self._base = twin._buffer, twin._view, None

    def __deepcopy__(self, memo: Any) -> "Parameter":
        made = object.__new__(type(self))
        Parameter.__init__(made, self.data.copy(), self.requires_grad)
        memo[id(self)] = made
        for name, value in {**getattr(self, "_yours", {}), **getattr(self, "__dict__", {})}.items():
            setattr(made, name, copy.deepcopy(value, memo))
        return made

    # Users mark parameters with attributes. A __dict__ would keep a plain leaf from becoming one.
    if not TYPE_CHECKING:

        def __setattr__(self, name, value):
            if hasattr(type(self), name) or hasattr(self, "__dict__"):
                object.__setattr__(self, name, value)
            else:
                self._yours = {**getattr(self, "_yours", {}), name: value}

        def __getattr__(self, name):
            if name != "_yours" and name in (attributes := getattr(self, "_yours", ())):
                return attributes[name]
            return object.__getattribute__(self, name)

        def __delattr__(self, name):
            if name in getattr(self, "_yours", ()):
                del self._yours[name]
            else:
                object.__delattr__(self, name)

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


def converted(tensor: DTensor, spec: DTensorSpec) -> DTensor:
    """Return a C-ordered copy with another layout or dtype, and no history."""
    with no_grad():
        return tensor.astype(spec.dtype, copy=False).reshard(spec)


def _converted_gradient(gradient: Gradient, spec: DTensorSpec) -> Gradient:
    """A sparse gradient stays so, unless it moves to other ranks."""
    if isinstance(gradient, RowSparse) and gradient.mesh.on("cpu") is spec.mesh.on("cpu"):
        return gradient._placed(spec).coalesce()
    return converted(gradient.to_dense(), spec)


def state_spec(shape: Any, dtype: Any, mesh: Any, placements: Any) -> DTensorSpec:
    """Return the spec that a layer's arguments ask for: by default float32, and replicated."""
    shape, dtype = as_shape(shape), "float32" if dtype is None else dtype
    if placements is None and not isinstance(mesh, DistAttr | DTensorSpec):
        return DTensorSpec.replicated(_home(mesh, None), shape, dtype)
    return _without_partial(layout_for(mesh, placements, shape, dtype))


def blank(spec: DTensorSpec) -> Parameter:
    """Return a parameter whose values are not set."""
    return Parameter(empty(spec.shape, spec.dtype, placements=spec))


def bias_for(weight: DTensor) -> Parameter:
    """Return a blank parameter that is cut as a weight's first dim is."""
    return blank(weight.spec.replace(splits=weight.spec.splits[:1]))


def _home(mesh: Any, placements: Any) -> ProcessMesh:
    named = next((x.mesh for x in (placements, mesh) if hasattr(x, "mesh")), mesh)
    named = default_mesh() if named is None else named
    if not isinstance(named, ProcessMesh):
        raise TypeError(f"mesh must be a ProcessMesh, not {named!r}")
    return named


def _without_partial(spec: DTensorSpec) -> DTensorSpec:
    if spec.partial:
        raise ValueError("a Parameter holds values, not a pending sum: use Shard or Replicate")
    return spec
