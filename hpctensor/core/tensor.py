"""DTensor: a global array of which this rank holds one block."""

import operator
import textwrap
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn, Self, final

import numpy as np

from hpctensor.comm.mesh import ProcessMesh
from hpctensor.core.buffer import UNSHARED, Buffer
from hpctensor.core.gradient_methods import GradientMethods
from hpctensor.core.methods import ArrayMethods
from hpctensor.core.printing import printed
from hpctensor.core.state import STATE, WATCHERS, explaining
from hpctensor.core.table import SPECIALS, TAKE_LIKE, counterpart
from hpctensor.layout.dist_attr import Placements
from hpctensor.layout.geometry import Geometry
from hpctensor.layout.placements import Placement
from hpctensor.layout.selection import Selection
from hpctensor.layout.spec import DTensorSpec
from hpctensor.layout.split import Shape
from hpctensor_kernels import Array

_ndarray = np.ndarray


@final
@dataclass(slots=True, eq=False)
class View:
    """How a tensor lies in its buffer, unless it is a whole C-ordered array of its own. It never changes."""

    geometry: Geometry
    #: Which elements of its base it has. That base is then no selection itself.
    selection: Selection | None = None
    writeable: bool = True
    #: For a view of a base that is no selection, how gradients take it again: see Alias.
    again: Any = None
    #: Whether it isn't C-ordered, so that dispatch must work out the order of each result.
    permuted: bool = field(init=False)

    def __post_init__(self) -> None:
        self.permuted = self.geometry.permuted


class DTensor(ArrayMethods, GradientMethods):
    """An array that is spread over the ranks of a mesh, with NumPy's attributes and methods.

    Make one with a creation function, ``shard_tensor`` or ``from_local``. The class is also
    ``ndarray``, and takes its arguments. Every rank of the mesh must make the same calls on it;
    reading attributes, ``repr`` and ``str`` never communicate.
    """

    # The last is for a subclass that takes the user's attributes, and is otherwise unset.
    __slots__ = ("__weakref__", "_base", "_buffer", "_local", "_spec", "_track", "_view", "_yours")

    _local: Array  # None in a result that is pending, and in a stand-in of ht.explain.
    _spec: DTensorSpec
    _buffer: Buffer
    _view: View | None
    _base: "DTensor | None"  # The tensor that this one is a view of.
    _track: Any  # The history, if this tensor owns its buffer and requires a gradient.
    #: Whether recorded writes are refused, as they are for parameters.
    _guarded = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        made: Self = SPECIALS["ndarray"](*args, **kwargs) if cls is DTensor else _new(cls)
        return made

    def __init__(self, *args: object, **kwargs: object) -> None:
        if type(self) is not DTensor:
            raise TypeError(f"{type(self).__name__} can't be called as ndarray is: wrap a tensor")

    @property
    def spec(self) -> DTensorSpec:
        """The mesh, shape and dtype, and the exact ranges that each rank holds."""
        return self._spec

    @property
    def mesh(self) -> ProcessMesh:
        """The mesh that the tensor lives on."""
        mesh: ProcessMesh = self._spec.mesh
        return mesh

    device = mesh

    @property
    def placements(self) -> tuple[Placement, ...]:
        """One placement for each mesh axis."""
        return self._spec.placements

    @property
    def local_slices(self) -> tuple[slice, ...]:
        """Where this rank's block lies in the global tensor."""
        return self._spec.local_slices

    @property
    def shape(self) -> Shape:
        """The global shape. Setting it reshapes in place, and communicates as ``reshape`` does."""
        return self._spec.shape

    @shape.setter
    def shape(self, shape: Any) -> None:
        SPECIALS["set shape"](self, shape)

    @property
    def dtype(self) -> "np.dtype[Any]":
        """The type of the elements."""
        return self._spec.dtype

    @property
    def ndim(self) -> int:
        """The number of dims."""
        return self._spec.ndim

    @property
    def size(self) -> int:
        """The global number of elements."""
        return self._spec.size

    @property
    def itemsize(self) -> int:
        """The size of one element in bytes."""
        return self._spec.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The global size in bytes."""
        return self._spec.nbytes

    @property
    def strides(self) -> tuple[int, ...]:
        """The strides that NumPy's global array would have."""
        return self._geometry.strides

    @property
    def base(self) -> "DTensor | None":
        """The tensor whose memory this one views, if any."""
        owner = self._owner
        if type(owner) is Former and (successor := owner.successor()) is not None:
            owner = successor
        return None if owner is self else owner

    @property
    def _owner(self) -> "DTensor":
        """The end of the chain of bases, which holds the history."""
        owner = self
        while owner._base is not None:
            owner = owner._base
        return owner

    @property
    def _former(self) -> "DTensor | None":
        """What this tensor was, if it owned its memory when its shape was set."""
        return None if self.base is not None or (owner := self._owner) is self else owner

    @property
    def _geometry(self) -> Geometry:
        return self._view.geometry if self._view else Geometry.dense(self.shape, self.itemsize)

    @property
    def _writeable(self) -> bool:
        return self._view is None or self._view.writeable

    def _shared(self) -> Buffer:
        """Return the buffer, which a new tensor gets only once it needs an identity."""
        if self._buffer is UNSHARED:
            self._buffer = Buffer()
        return self._buffer

    def _require_values(self, action: str, *, write: bool = False, alone: bool = False) -> None:
        """Finish the recorded work that a use of the block must follow. Collective, unless ``alone``."""
        if WATCHERS and STATE.recorder is not None:
            STATE.recorder.require(self, action, write, alone)
        if (log := self._buffer.log) is not None:  # It is another thread's.
            log.wait(self._buffer, action)
        if self._local is None:
            raise RuntimeError(
                f"{action}: this tensor has no values, since it was made under ht.explain, or by "
                "work under ht.jit that failed"
            )

    def _note_read(self) -> None:
        if STATE.reads is not None:
            STATE.reads.append(self)

    @property
    def local(self) -> Array:
        """This rank's block, a NumPy or CuPy array, without a copy. Nothing communicates.

        Under ``ht.jit``, a sharded tensor with pending work needs :func:`flush` first.
        """
        self._require_values("reading .local", write=True, alone=True)
        self._note_read()
        if self._spec.partial:
            raise ValueError(
                f"a tensor with placements {list(self.placements)} is a pending sum, so its blocks "
                "are addends and not values: call .reshard with placements other than Partial first"
            )
        if self._buffer.stale:
            raise RuntimeError(
                "this tensor is tied to a reshaped copy, and a write to one has not reached the "
                "other, which takes communication: use .copy() on every rank first"
            )
        self._spec.mesh.backend.activate()
        (buffer := self._shared()).exposed = True
        if not buffer.plain:
            SPECIALS["shield"](buffer)
        return self._local

    def reshard(
        self, placements: Placements | DTensorSpec | None = None, mesh: ProcessMesh | None = None
    ) -> "DTensor":
        """Return a copy with other placements, and their default ranges. Collective over both meshes.

        Parameters
        ----------
        placements : sequence of placements, DistAttr or DTensorSpec, optional
            A spec gives its exact ranges. By default the leading dims are sharded.
        mesh : ProcessMesh, optional
            By default the tensor's own.
        """
        result: DTensor = SPECIALS["reshard"](self, placements, mesh)
        return result

    def to_device(self, device: ProcessMesh | str, /, stream: None = None) -> "DTensor":
        """Return the tensor on a mesh or device: itself if it is there, and else a copy.

        Parameters
        ----------
        device : ProcessMesh, "cpu" or "cuda"
            A name keeps the layout, and each rank copies its own block. A move to a mesh of other
            ranks or axes is collective over both, and gives the default placements.
        stream : None
        """
        if stream is not None:
            raise ValueError("to_device: stream must be None")
        here = self.mesh
        mesh = here.on(device) if isinstance(device, str) else device
        if not isinstance(mesh, ProcessMesh):
            raise TypeError(f"to_device takes a ProcessMesh, 'cpu' or 'cuda', not {device!r}")
        if mesh is here:
            return self
        if not here.is_twin(mesh):
            return self.reshard(None, mesh)
        spec = self._spec
        return self.reshard(DTensorSpec.of(mesh, spec.splits, spec.dtype, spec.partial))

    def numpy(self, root: int | None = None) -> Any:
        """Assemble the global value as a new NumPy array, in host memory. Collective.

        Parameters
        ----------
        root : int, optional
            Assemble it only on the rank with this ``mesh.rank``; the others get None.
        """
        self._note_read()
        return SPECIALS["numpy"](self, root)

    def to_numpy(self) -> Any:
        """Do what :meth:`numpy` does, under the name that xarray looks for. Collective."""
        return self.numpy()

    def tolist(self) -> Any:
        """Return the global value as nested lists. Collective."""
        return self.numpy().tolist()

    def tobytes(self, order: str = "C") -> bytes:
        """Return the bytes of the global value. Collective."""
        turned = order == "A" and self.flags.f_contiguous
        data: bytes = self.numpy().tobytes("F" if turned else order)
        return data

    def item(self, *index: Any) -> Any:
        """Return one element as a Python scalar. Collective, unless the tensor is replicated."""
        if index:
            index = index[0] if len(index) == 1 and isinstance(index[0], tuple) else index
            flat = len(index) == 1 and self.ndim != 1
            if flat and not -self.size <= index[0] < self.size:
                raise IndexError(f"index {index[0]} is out of bounds for size {self.size}")
            return self[
                np.unravel_index(index[0] % self.size, self.shape) if flat else index
            ].item()
        spec = self._spec
        if spec.size != 1:
            raise ValueError("can only convert an array of size 1 to a Python scalar")
        if (
            self._buffer.plain
            and not WATCHERS
            and not spec.ndim
            and not spec.partial
            and spec.local_shape == ()
        ):
            return self._local.item()
        return self.numpy().item()

    def _number(self) -> Any:
        if self._spec.ndim:
            raise TypeError("only 0-dimensional arrays can be converted to Python scalars")
        return self.item()

    def __float__(self) -> float:
        return float(self._number())

    def __int__(self) -> int:
        return int(self._number())

    def __complex__(self) -> complex:
        return complex(self._number())

    def __index__(self) -> int:
        if self.ndim or self.dtype.kind not in "iu":
            raise TypeError("only integer scalar arrays can be converted to a scalar index")
        return operator.index(self.item())

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ValueError(
                f"the truth value of an array with {self.size} elements is ambiguous: use .any() or .all()"
            )
        return bool(self.item())

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator["DTensor"]:
        if not self.ndim:
            raise TypeError("iteration over a 0-d array")
        return (self[i] for i in range(len(self)))

    def __contains__(self, value: object) -> bool:
        return bool((self == value).any())

    def __copy__(self) -> "DTensor":
        return self.copy("K")

    def __deepcopy__(self, memo: object) -> "DTensor":
        copy = self.detach().copy("K") if self.requires_grad else self.copy("K")
        return copy.requires_grad_(self.requires_grad and self.is_leaf)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a DTensor can't be pickled: pickle t.numpy() or t.local instead")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> "np.ndarray[Any, Any]":
        if not self._spec.is_replicated:
            raise TypeError(
                f"a tensor with placements {list(self.placements)} is not whole on any one rank, so "
                "it does not convert to a NumPy array by itself: call .numpy() on every rank"
                + " (to cast it, use .astype)"
                * (dtype is not None)
            )
        self.mesh.require_member("converting to a NumPy array")
        block = self.local
        host = self.mesh.backend.to_host(block)
        if copy is False and host is not block:
            raise ValueError(
                "unable to avoid a copy: the tensor is on a GPU, and NumPy's array is not"
            )
        return np.array(host, dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        ours = getattr(counterpart(ufunc), method, None)
        if ours is None:
            raise TypeError(
                f"numpy.{ufunc.__name__}.{method} is not supported on distributed tensors"
            )
        return ours(*inputs, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        ours = counterpart(function)
        if function not in TAKE_LIKE:
            return ours(*args, **kwargs)
        with self.mesh:  # This tensor was given as ``like=``, which NumPy has taken out.
            made = ours(*args, **kwargs)
        return made.to_device(self.mesh) if isinstance(made, DTensor) else made

    @property
    def _shown(self) -> Array | str:
        """The block, or why it can't be shown without communicating."""
        if self._spec.is_replicated and self._buffer.log is not None and not explaining():
            self._require_values("printing a tensor", alone=True)
        if self._local is None or self._buffer.log is not None:
            return "<pending>"
        if self.mesh.rank is None:
            return "<outside the mesh>"
        if self._spec.partial:
            return "<a pending sum>"
        if self._buffer.stale:
            return "<behind a tied copy>"
        return self._local if self.ndim else self.mesh.backend.to_host(self._local)

    def __repr__(self) -> str:
        block = self._shown
        text = block if isinstance(block, str) else printed(block, ", ")
        where = ", ".join(f"{start}:{stop}" for start, stop in self._spec.box)
        return (
            f"DTensor(shape={self.shape}, dtype={self.dtype}, placements={list(self.placements)}, "
            f"mesh={self.mesh},\n  local block [{where}] on rank {self.mesh.me}:\n"
            f"{textwrap.indent(text, '  ')})"
        )

    def __str__(self) -> str:
        block = self._shown
        if isinstance(block, str) or not self._spec.is_replicated:
            return repr(self)
        return printed(block, " ") if self.ndim else str(block)

    def __format__(self, specification: str) -> str:
        if not specification:
            return str(self)
        if self.ndim:
            raise TypeError(f"unsupported format string for a tensor of shape {self.shape}")
        return format(self.numpy()[()], specification)


class Former(DTensor):
    """A tensor as it was before its shape was set: the base of its earlier views, and of itself."""

    __slots__ = ("_successor",)

    _successor: "weakref.ref[DTensor]"

    def successor(self) -> DTensor | None:
        """Return the tensor that users know in its place, if that is still alive."""
        return self._successor() if hasattr(self, "_successor") else None


class Scalar(DTensor):
    """A replicated 0-d tensor that stands where NumPy has a scalar.

    Its block never changes, so jit and autograd may keep that. ``s[...] = v`` gives it a new one.
    """

    __slots__ = ()

    def _rebinds(self, other: object) -> Any:
        return NotImplemented

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ifloordiv__ = __imod__ = __ipow__ = _rebinds
    __iand__ = __ior__ = __ixor__ = __ilshift__ = __irshift__ = __imatmul__ = _rebinds

    def __float__(self) -> float:
        block = self._local
        if type(block) is _ndarray and self._buffer.plain and not WATCHERS and not block.ndim:
            return float(block)
        return float(self._number())

    def __setitem__(self, index: Any, value: Any) -> None:
        SPECIALS["set scalar"](self, index, value)

    @property
    def _writeable(self) -> bool:
        return False

    def __repr__(self) -> str:
        return f"DTensor({self._shown}, shape=(), dtype={self.dtype}, placements={list(self.placements)})"

    def __hash__(self) -> int:
        return hash(self.item())

    def __round__(self, ndigits: int | None = None) -> Any:
        return round(self.item()) if ndigits is None else self.round(ndigits)

    def is_integer(self) -> bool:
        """Tell whether the value is a whole number."""
        return float(self.item()).is_integer()

    def __trunc__(self) -> int:
        return int(self)


def install(special: str, function: Callable[..., Any]) -> None:
    """Enter a function in ``SPECIALS``, and make it the special method itself, which saves a call."""
    SPECIALS[special] = function
    setattr(DTensor, f"__{special}__", function)


_new = object.__new__


def wrap(
    block: Array,
    spec: DTensorSpec,
    kind: type[DTensor] = DTensor,
    buffer: Buffer = UNSHARED,
    view: View | None = None,
    base: DTensor | None = None,
) -> DTensor:
    """Make a tensor of a block. By default that must be new and C-ordered."""
    tensor = _new(kind)
    tensor._local = block
    tensor._spec = spec
    tensor._buffer = buffer
    tensor._view = view
    tensor._base = base
    tensor._track = None
    return tensor
