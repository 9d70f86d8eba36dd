"""Discrete cosine and sine transforms of all types, and how a Fourier transform computes them.

Each is ``y[k] = 2 * sum(w[j] * x[j] * cos(pi * (j + a) * (k + b) / m))``, or the same with sines.
The offsets ``a`` and ``b`` depend on the type, and the weight ``w`` is one, or a half at an end.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

#: Twice ``a`` and twice ``b``, by name and type.
_OFFSETS = {
    "dct": {1: (0, 0), 2: (1, 0), 3: (0, 1), 4: (1, 1)},
    "dst": {1: (2, 2), 2: (1, 2), 3: (2, 1), 4: (1, 1)},
}


def roots_of_unity(powers: Any, order: int, forward: bool, dtype: "np.dtype[Any]") -> Any:
    """Return powers of a root of unity, worked out in double precision at least."""
    real = np.promote_types(np.finfo(dtype).dtype, float).type
    turn = np.arctan(real(1)) * (-8 if forward else 8)
    return np.exp(1j * (powers * (turn / order))).astype(dtype, copy=False)


class CosineTransform(NamedTuple):
    """A call of SciPy's ``dct`` or ``dst``, as ``name`` says, with these arguments."""

    name: str
    type: int
    n: int
    norm: str
    orthogonalize: bool

    @property
    def period(self) -> int:
        """The length of the signal's symmetric extension, ``2 * m``."""
        return 2 * (self.n + (self.type == 1) * (1 if self.name == "dst" else -1))

    @property
    def halved(self) -> tuple[int, ...]:
        """The inputs that lie on an axis of that symmetry, and so have the weight of a half."""
        last = self.n - 1
        ends = {("dct", 1): (0, last), ("dct", 3): (0,), ("dst", 3): (last,)}
        return ends.get((self.name, self.type), ())

    @property
    def transposed(self) -> "CosineTransform":
        """The transform in which ``a`` and ``b`` change places."""
        return self._replace(type={2: 3, 3: 2}.get(self.type, self.type))

    def through_fft(
        self, block: Any, dim: int, fft: Callable[[Any], Any], inputs: Any, outputs: Any
    ) -> Any:
        """Transform a block, whose entries along ``dim`` have the indices ``inputs``.

        ``fft`` pads a complex block with zeros to ``period`` entries, transforms it without
        scaling, and returns the entries ``outputs``.
        """
        if block.dtype.kind == "c":
            real, imag = (
                self.through_fft(part, dim, fft, inputs, outputs)
                for part in (block.real, block.imag)
            )
            made = real.astype(block.dtype)
            made.imag[...] = imag
            return made
        (a, b), period = _OFFSETS[self.name][self.type], self.period
        dtype, number = np.result_type(block.dtype, 1j), block.dtype.type
        root = np.sqrt(number(0.5))
        before = roots_of_unity(inputs * b, 2 * period, True, dtype)
        after = roots_of_unity(a * (2 * outputs + b), 4 * period, True, dtype)
        after *= 2 / {"backward": 1, "ortho": np.sqrt(number(period))}.get(
            self.norm, number(period)
        )
        for end in self.halved:
            before = np.where(inputs == end, before * (root if self.orthogonalize else 0.5), before)
        for end in self.transposed.halved * self.orthogonalize:
            after = np.where(outputs == end, after * root, after)
        column = (..., *[None] * (block.ndim - 1 - dim))
        sums = fft(block * before[column])
        sums *= after[column]
        return -sums.imag if self.name == "dst" else sums.real.copy()
