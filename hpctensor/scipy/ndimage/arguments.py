"""The arguments that ndimage's functions share: ``axes``, ``mode``, ``output``, and one value per axis."""

import operator
import warnings
from typing import Any, NamedTuple

import numpy as np

from hpctensor.core.assign import assign
from hpctensor.core.state import user_frame
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import as_dtype
from hpctensor.scipy.parameters import host_value

#: For each of a filter's boundary modes, the mode of ``numpy.pad`` that extends an array likewise.
PAD_MODES = {
    "constant": "constant",
    "mirror": "reflect",
    "nearest": "edge",
    "reflect": "symmetric",
    "wrap": "wrap",
}
#: Only interpolation tells the first two from their shorter names.
_GRID_MODES = {"grid-constant": "constant", "grid-wrap": "wrap", "grid-mirror": "reflect"}


def filter_mode(function: str, mode: Any) -> str:
    """Check one boundary mode, and return its name in ``PAD_MODES``."""
    if not isinstance(mode, str) or mode not in (*PAD_MODES, *_GRID_MODES):
        raise RuntimeError(
            f"{function}: boundary mode not supported: {mode!r} is not one of "
            f"{[*PAD_MODES, *_GRID_MODES]}"
        )
    return _GRID_MODES.get(mode, str(mode))


def read_axes(function: str, axes: Any, ndim: int) -> tuple[int, ...]:
    """Return the dims to filter, in the order given. None stands for all."""
    if axes is None:
        return tuple(range(ndim))
    given = [operator.index(axis) for axis in (axes if np.iterable(axes) else [axes])]
    if any(not -ndim <= axis < ndim for axis in given):
        raise ValueError(f"{function}: axes {given} are out of range for {ndim} dims")
    dims = tuple(axis % ndim for axis in given)
    if len(set(dims)) < len(dims):
        raise ValueError(f"{function}: axes must be unique, not {given}")
    return dims


def per_axis(function: str, name: str, value: Any, count: int) -> list[Any]:
    """Return a value for each of ``count`` axes, given one for all or a sequence."""
    value = host_value(function, name, value)
    if isinstance(value, str) or not np.iterable(value):
        return [value[()] if isinstance(value, np.ndarray) else value] * count
    if len(values := list(value)) != count:
        raise RuntimeError(
            f"{function}: {name} must be one value, or one for each of {count} axes, not {values}"
        )
    return values


def read_cval(function: str, cval: Any) -> complex:
    """Return the value beyond the boundary as a Python float, or complex number."""
    cval = host_value(function, "cval", cval)
    return complex(cval) if np.iscomplexobj(cval) else float(cval)


class Output(NamedTuple):
    """The dtype of a function's result, and the array that is to hold it, if one was given."""

    function: str
    dtype: "np.dtype[Any]"
    target: Any = None

    @staticmethod
    def read(
        function: str, output: Any, x: DTensor, shape: Any = None, is_complex: bool = False
    ) -> "Output":
        """Read ``output``. By default the result has the input's shape and dtype."""
        is_complex, shape = is_complex or x.dtype.kind == "c", x.shape if shape is None else shape
        target = None
        if output is None or isinstance(output, type | np.dtype):
            dtype = x.dtype if output is None else np.dtype(output)
            if is_complex and dtype.kind != "c":
                dtype = np.promote_types(dtype, np.complex64)
                if output is not None:
                    message = "promoting specified output dtype to complex"
                    warnings.warn(message, stacklevel=user_frame()[1])
        elif isinstance(output, str):
            dtype = np.dtype(output)
        elif getattr(output, "shape", None) == shape:
            dtype, target = output.dtype, output
        else:
            raise RuntimeError(
                f"{function}: output shape not correct: it must be a dtype, or a tensor of shape {shape}"
            )
        if is_complex and dtype.kind != "c":
            raise RuntimeError(f"{function}: output must have complex dtype, not {dtype}")
        return Output(function, as_dtype(dtype), target)

    def give(self, result: DTensor, x: DTensor | None = None) -> Any:
        """Return a result as it was asked for. It is copied if it is still the input ``x``."""
        if self.target is None:
            return result.astype(self.dtype, order="C") if result is x else result
        if isinstance(self.target, DTensor):
            assign(self.target, result)
        else:
            self.target[...] = host_value(self.function, "an output that is no tensor", result)
        return self.target
