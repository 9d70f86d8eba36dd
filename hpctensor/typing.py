"""Annotations, as in ``numpy.typing``. To a type checker, ``NDArray[float64]`` is any DTensor."""

from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np
import numpy.typing as npt
from numpy.typing import DTypeLike

from hpctensor.core.tensor import DTensor

__all__ = ["ArrayLike", "DTypeLike", "NDArray"]

_Element = TypeVar("_Element", bound=np.generic)

ArrayLike: TypeAlias = DTensor | npt.ArrayLike

if TYPE_CHECKING:
    from typing_extensions import TypeAliasType

    NDArray = TypeAliasType("NDArray", DTensor, type_params=(_Element,))
else:
    NDArray = DTensor[tuple[Any, ...], np.dtype[_Element]]
