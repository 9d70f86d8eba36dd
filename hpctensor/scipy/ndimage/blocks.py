"""Running one of SciPy's filters on each block and its halo."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import scipy.ndimage

from hpctensor.comm.halo import Halo
from hpctensor.comm.steps import Planned
from hpctensor.core.op import LAUNCH, with_steps
from hpctensor.layout.spec import DTensorSpec
from hpctensor.layout.split import Shape
from hpctensor_kernels import Array, Backend, cpu, cuda, on_gpu


def run(
    name: str, block: Array, dtype: "np.dtype[Any]", shape: Shape | None = None, **arguments: Any
) -> Array:
    """Call a function of ndimage on a block's device. By default the result has the block's shape.

    CuPy's are for floating-point data and a real ``cval``. Otherwise their rounding is not SciPy's,
    so the block goes through the host.
    """
    if not on_gpu(block):
        output = cpu.empty(block.shape if shape is None else shape, dtype)
        getattr(scipy.ndimage, name)(block, output=output, **arguments)
        return output
    floating = block.dtype == dtype and dtype.char in "fdFD"
    if floating and not isinstance(arguments.get("cval"), complex):
        import cupyx.scipy.ndimage

        # CuPy refuses some arguments that SciPy has accepted, such as a NaN for a rank filter's cval.
        with suppress(NotImplementedError, ValueError):
            function = getattr(cupyx.scipy.ndimage, name)
            return function(block, output=dtype, **_brought(arguments, cuda))
    return cuda.bring(run(name, cpu.bring(block), dtype, shape, **_brought(arguments, cpu)))


def _brought(arguments: dict[str, Any], backend: Backend) -> dict[str, Any]:
    return {
        key: backend.bring(value) if isinstance(value, np.ndarray) or on_gpu(value) else value
        for key, value in arguments.items()
    }


def on_halos(
    x: DTensorSpec,
    dtype: "np.dtype[Any]",
    reach: Sequence[int],
    periodic: Collection[int],
    function: Callable[..., Array],
    *others: DTensorSpec,
) -> Planned:
    """Plan the kernel of a filter that reads up to ``reach`` elements away along each dim.

    ``function`` takes an array and the ``others``, and applies the boundary condition itself. It is
    tried here on one element, so that SciPy's errors also reach the ranks whose blocks are empty.
    """
    function(np.ones((1,) * x.ndim, x.dtype), *(np.ones(s.shape, s.dtype) for s in others))
    halo, empty = Halo.around(x, reach, periodic), x.mesh.backend.empty
    needed = any(by and len(split.ascending) > 1 for by, split in zip(reach, x.splits, strict=True))
    own = tuple(slice(a - at, b - at) for (a, b), (at, _) in zip(x.box, halo.box, strict=True))

    def kernel(block: Array, *operands: Array) -> Array:
        window = halo(block) if needed else block
        if not block.size:
            return empty(block.shape, dtype)
        made = function(window, *operands)
        return made[own] if needed else made

    return with_steps(kernel, *[halo] * needed, LAUNCH)
