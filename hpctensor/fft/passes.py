"""A pass, the transform along one dim, and how it runs where ranks hold that dim whole."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from hpctensor.layout.spec import DTensorSpec
from hpctensor.layout.split import Split
from hpctensor_kernels import Array, Backend
from hpctensor_kernels.cosines import CosineTransform
from hpctensor_kernels.cpu.solvers import cosine_transform, transform
from hpctensor_kernels.portable import portable

#: Complex to complex, real to half a spectrum, or half a spectrum to real.
Kind = Literal["c2c", "r2c", "c2r"]
Step = Callable[[Array], Array]

_NAMES = {"c2c": ("ifft", "fft"), "r2c": ("ihfft", "rfft"), "c2r": ("irfft", "hfft")}


class Pass(NamedTuple):
    """A transform of ``n`` points along ``dim``. ``forward`` means a negative exponent."""

    dim: int
    n: int
    kind: Kind
    forward: bool
    norm: str

    @property
    def length(self) -> int:
        """The extent of the result."""
        return self.n // 2 + 1 if self.kind == "r2c" else self.n

    @property
    def adjoint(self) -> "Pass":
        """The pass in the other direction, with the same scale."""
        kinds: dict[Kind, Kind] = {"c2c": "c2c", "r2c": "c2r", "c2r": "r2c"}
        norm = {"backward": "forward", "forward": "backward"}.get(self.norm, self.norm)
        return Pass(self.dim, self.n, kinds[self.kind], not self.forward, norm)

    def weights(self, k: Any) -> Any:
        """Return how much the inputs with these indices count, or None if all count once.

        Each term of half a spectrum stands for its conjugate too, unless it is its own.
        """
        return 1 + ((k > 0) & (2 * k < self.n)) if self.kind == "c2r" else None

    def dtype(self, given: "np.dtype[Any]") -> "np.dtype[Any]":
        """Return the dtype that the pass computes its result in."""
        found = np.result_type(given, 1j)
        return np.finfo(found).dtype if self.kind == "c2r" else found

    def result(self, x: DTensorSpec) -> DTensorSpec:
        """Return the spec of the result, on the same mesh axes."""
        return recut(x, self.dim, x.splits[self.dim].axes, self.length).replace(
            dtype=self.dtype(x.dtype)
        )

    def local(self, backend: Backend, overwrite: bool) -> Step:
        """Return the pass as a function of a block that holds the dim whole."""
        function, name = portable(transform, backend), _NAMES[self.kind][self.forward]
        n, dim, norm = self.n, self.dim, self.norm
        return lambda block: function(name, block, n, dim, norm, overwrite)


class CosinePass(NamedTuple):
    """A discrete cosine or sine transform along ``dim``, of floats or complex numbers.

    It has the attributes and methods of :class:`Pass` that pencils need.
    """

    dim: int
    transform: CosineTransform

    @property
    def kind(self) -> str:
        """Real to real."""
        return "r2r"

    @property
    def n(self) -> int:
        """The number of points, and the extent of the result."""
        return self.transform.n

    @property
    def adjoint(self) -> "CosinePass":
        """The pass with the transposed matrix, but for the weights of both."""
        return CosinePass(self.dim, self.transform.transposed)

    def weights(self, k: Any) -> Any:
        """Return how much the inputs with these indices count, or None if all count once."""
        ends = () if self.transform.orthogonalize else self.transform.halved
        return 1 - 0.5 * ((k == ends[0]) | (k == ends[-1])) if ends else None

    def result(self, x: DTensorSpec) -> DTensorSpec:
        """Return the spec of the result, on the same mesh axes."""
        return recut(x, self.dim, x.splits[self.dim].axes, self.n)

    def local(self, backend: Backend, overwrite: bool) -> Step:
        """Return the pass as a function of a block that holds the dim whole."""
        function = portable(cosine_transform, backend)
        return lambda block: function(self.transform, block, self.dim, overwrite)


AnyPass = Pass | CosinePass


def recut(x: DTensorSpec, dim: int, axes: tuple[int, ...], extent: int) -> DTensorSpec:
    """Return a spec in which one dim has this extent, and is balanced over these mesh axes."""
    return x.replace(splits=x.tiling.replace(dim, Split.balanced(x.mesh, axes, extent)).splits)
