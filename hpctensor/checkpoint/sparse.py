"""Sparse matrices in a state. Each is stored as the arrays of its format."""

from dataclasses import dataclass
from typing import Any

from hpctensor.core.tensor import DTensor

_COMPRESSED = "data", "indices", "indptr"
_ARRAYS = {"csr": _COMPRESSED, "csc": _COMPRESSED, "coo": ("data", "row", "col")}


def is_matrix(value: Any) -> bool:
    """Tell whether a value is a sparse matrix of ours, without loading that package for other states."""
    return any(kind.__module__ == "hpctensor.scipy.sparse.formats" for kind in type(value).__mro__)


def parts_of(matrix: Any) -> dict[str, Any]:
    """Return the name of a matrix's class, its shape, and its arrays. Nothing communicates."""
    if matrix.format not in _ARRAYS:
        raise TypeError(f"a checkpoint can't hold a {type(matrix).__name__}: use its .tocsr()")
    return {"class": type(matrix).__name__, "shape": matrix.shape, **matrix._arrays()}


@dataclass
class SavedMatrix:
    """The parts of a matrix, as they were read."""

    parts: dict[str, Any]

    def __post_init__(self) -> None:
        self.format, _, kind = self.parts["class"].partition("_")
        if kind not in ("array", "matrix") or {*self.parts} != {
            "class",
            "shape",
            *_ARRAYS[self.format],
        }:
            raise ValueError(f"a sparse matrix of the class {self.parts['class']!r} is malformed")

    def require_fits(self, target: Any, name: str) -> None:
        """Raise unless ``restore`` can fill a matrix."""
        if target.format not in _ARRAYS or target.shape != self.parts["shape"]:
            raise ValueError(
                f"{name} is {target!r}, but a matrix of shape {self.parts['shape']} was saved"
            )

    def restore(self, target: Any = None) -> Any:
        """Return the matrix, or give its entries to ``target``, which keeps its layout. Collective."""
        from hpctensor.scipy import sparse

        data: DTensor
        data, *index = (self.parts[name] for name in _ARRAYS[self.format])
        arrays = (data, index) if self.format == "coo" else (data, *index)
        made = getattr(sparse, self.parts["class"])(arrays, shape=self.parts["shape"])
        if target is None:
            return made
        target._adopt(made)
        return target
