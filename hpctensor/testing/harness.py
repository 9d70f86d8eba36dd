"""Checking that sharding changes neither a function's results nor its gradients."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hpctensor.autograd.functional import grad
from hpctensor.autograd.transforms import enable_grad, no_grad
from hpctensor.comm.mesh import ProcessMesh, default_mesh
from hpctensor.core.distribute import shard_tensor
from hpctensor.core.tensor import DTensor
from hpctensor.core.trees import leaves, map_leaves
from hpctensor.layout.dist_attr import DistAttr
from hpctensor.layout.placements import Placement
from hpctensor.layout.spec import DTensorSpec
from hpctensor.testing.assertions import assert_allclose, assert_equal
from hpctensor_kernels.dtypes import is_inexact, parse_dtype


class Checked(NamedTuple):
    """The sharded run of :func:`check_op`. ``inputs`` and ``grads`` are nested as the shapes were."""

    inputs: list[Any]
    #: What the function returned, in the placements that it had then.
    outputs: Any
    #: None without ``backward``.
    grads: list[Any] | None


def _layout(shape: Sequence[int], entry: Any, dtype: Any, mesh: ProcessMesh) -> DTensorSpec:
    if isinstance(entry, DTensorSpec):
        if entry.shape != tuple(shape) or entry.mesh is not mesh:
            raise ValueError(f"check_op: {entry} is not for the shape {tuple(shape)} on {mesh}")
        return entry.replace(dtype=dtype)
    if entry is None:
        return DTensorSpec.replicated(mesh, shape, dtype)
    placed = isinstance(entry, DistAttr | Placement) or any(isinstance(p, Placement) for p in entry)
    return DTensorSpec(mesh, entry if placed else DistAttr(mesh, entry), shape, dtype)


def _layouts(shapes: Any, specs: Any, dtype: Any, mesh: ProcessMesh) -> list[Any]:
    """Return a spec for each shape, in the same nesting."""
    if not all(isinstance(x, list | tuple) for x in (shapes, specs)) or len(shapes) != len(specs):
        raise ValueError(
            f"check_op: the shapes {shapes} and the specs {specs} must be lists of one length"
        )
    found: list[Any] = []
    for shape, entry in zip(shapes, specs, strict=True):
        if not isinstance(shape, list | tuple):
            raise TypeError(
                f"check_op takes a list with a shape for each argument, such as [(4, 6)], not {shapes}"
            )
        nested = any(isinstance(item, list | tuple) for item in shape)
        found.append((_layouts if nested else _layout)(shape, entry, dtype, mesh))
    return found


def _noise(rng: np.random.Generator, like: DTensor | DTensorSpec) -> Any:
    if not is_inexact(like.dtype):
        return rng.integers(0, 2 if like.dtype.kind == "b" else 10, like.shape).astype(like.dtype)
    real, imaginary = rng.random((2, *like.shape))
    return np.asarray(real + 1j * imaginary if like.dtype.kind == "c" else real, like.dtype)


def check_op(
    fn: Callable[..., Any],
    shapes: Sequence[Any],
    specs: Sequence[Any],
    backward: bool = True,
    *,
    mesh: ProcessMesh | None = None,
    dtype: Any = float,
    seed: int = 0,
    kwargs: Mapping[str, Any] | None = None,
    rtol: float | None = None,
) -> Checked:
    """Run a function on replicated and on sharded tensors, and check that the runs agree. Collective.

    Results are always compared, and so are the arguments afterwards. Every rank holds all the values
    and raises the same AssertionError, so keep the shapes small.

    Parameters
    ----------
    fn : callable
        Takes an argument for each entry of ``shapes``, and returns tensors or containers of them.
    shapes : list
        For each argument a shape, or a list of them for a list of tensors. Floats are drawn from
        ``[0, 1)`` and integers from ``[0, 10)``.
    specs : list
        Nested as ``shapes``. For each tensor: sharding specs such as ``[None, "x"]``, placements, a
        DistAttr, a DTensorSpec, or None to replicate it.
    backward : bool, optional
        Also compare the arguments' gradients, for random gradients of the results.
    mesh : ProcessMesh, optional
    dtype : dtype, optional
    seed : int, optional
    kwargs : dict, optional
        Further arguments of ``fn``.
    rtol : float, optional
        The error allowed, relative to a tensor's largest value. By default ``eps ** (2 / 3)`` of
        ``dtype`` or of that tensor's, whichever is coarser.
    """
    __tracebackhide__ = True
    mesh, rng = mesh or default_mesh(), np.random.default_rng(seed)
    layouts = _layouts(shapes, specs, dtype, mesh)
    arrays = [_noise(rng, spec) for spec in leaves(layouts)]

    def run(sharded: bool) -> tuple[Checked, list[Any]]:
        values = iter(arrays)

        def place(spec: DTensorSpec) -> DTensor:
            whole = DTensorSpec.replicated(spec.mesh, spec.shape, spec.dtype)
            return shard_tensor(
                next(values), placements=spec if sharded else whole, requires_grad=backward
            )

        inputs = map_leaves(place, layouts)
        with mesh, enable_grad():
            # A write to a leaf would give it another history, so the function gets copies.
            given = map_leaves(_same, inputs)
            outputs = fn(*given, **(kwargs or {}))
        grads = _gradients(outputs, inputs, seed) if backward else None
        return Checked(inputs, outputs, grads), given

    (plain, plain_after), (sharded, after) = run(False), run(True)
    runs = {
        "result": (sharded.outputs, plain.outputs),
        "argument": (after, plain_after),
        "gradient": (sharded.grads, plain.grads),
    }
    for role, (actual, desired) in runs.items():
        assert_equal(len(leaves(actual)), len(leaves(desired)), f"the number of {role}s")
        for place, (x, y) in enumerate(zip(leaves(actual), leaves(desired), strict=True)):
            _compare(
                x, y, parse_dtype(dtype), rtol, f"check_op: {role} {place} changes with sharding"
            )
    return sharded


def _same(x: DTensor) -> DTensor:
    """Return a copy in the same spec. Reading a Partial tensor sums it in place."""
    return x.reshard(x.spec)


def _gradients(outputs: Any, inputs: list[Any], seed: int) -> Any:
    rng = np.random.default_rng([seed, 1])
    tracked = [x for x in leaves(outputs) if isinstance(x, DTensor) and x.requires_grad]
    if not tracked:
        raise ValueError("check_op: no result has a gradient: pass backward=False if none should")
    weights = [shard_tensor(_noise(rng, x), placements=x.spec.replace(partial=())) for x in tracked]
    found = iter(grad(tracked, leaves(inputs), weights))
    return map_leaves(lambda _: next(found), inputs)


@no_grad()
def _compare(
    actual: Any, desired: Any, dtype: "np.dtype[Any]", rtol: float | None, note: str
) -> None:
    __tracebackhide__ = True
    actual = _same(actual) if isinstance(actual, DTensor) else actual
    desired = desired.numpy() if isinstance(desired, DTensor) else desired
    if not is_inexact((values := np.asarray(desired)).dtype):
        assert_equal(actual, desired, note, strict=True)
        return
    if rtol is None:
        rtol = max(float(np.finfo(d).eps) for d in (dtype, values.dtype) if is_inexact(d)) ** (
            2 / 3
        )
    scale = float(np.abs(values[np.isfinite(values)]).max(initial=0))
    assert_allclose(actual, values, rtol, rtol * scale, err_msg=note, strict=True)
