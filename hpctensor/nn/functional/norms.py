"""Layer, RMS and batch norm: one operator finds the statistics, and another applies them."""

import math
from typing import Any

import numpy as np

from hpctensor.core.assign import assign
from hpctensor.core.autograd import no_grad
from hpctensor.core.dispatch import apply
from hpctensor.core.op import Plan, operator
from hpctensor.core.operands import as_tensor, mesh_of
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec, as_shape
from hpctensor.nn.functional.lines import Lines
from hpctensor.nn.functional.pointwise import narrowed, widened
from hpctensor_kernels import Array, statistics

Dims = tuple[int, ...]


def _count(x: DTensorSpec, dims: Dims) -> int:
    return max(math.prod(x.shape[dim] for dim in dims), 1)


@operator("norm")
def MOMENTS(x: DTensorSpec, *, dims: Dims, centred: bool) -> Plan:
    """Return the mean, or else zeros, and in float64 the mean square about it."""
    lines, count = Lines(x, dims), _count(x, dims)

    def kernel(block: Array) -> tuple[Array, Array]:
        if centred:
            mean = (lines.pooled(statistics.TOTAL, block) / count).astype(x.dtype)
        else:
            mean = np.zeros(lines.kept.local_shape, x.dtype)
        return mean, lines.pooled(statistics.SQUARES, block, mean) / count

    return Plan(kernel, (lines.kept, lines.kept.replace(dtype=float)), trusted=True)


def _scale(variance: Array, eps: float, x: DTensorSpec) -> Array:
    with np.errstate(all="ignore"):
        return (1 / np.sqrt(variance + eps)).astype(x.dtype)


@operator("norm")
def NORMALISE(
    x: DTensorSpec,
    mean: DTensorSpec,
    variance: DTensorSpec,
    eps: type,
    weight: Any,
    bias: Any,
    *,
    dims: Dims,
    centred: bool,
) -> Plan:
    """Apply statistics. The gradient takes them to be those of ``x`` over ``dims``, if there are any."""
    lines = Lines(x, ())

    def kernel(block: Array, centre: Array, spread: Array, small: float, *affine: Any) -> Array:
        return lines.local(statistics.NORMALISE, block, centre, _scale(spread, small, x), *affine)

    return Plan(kernel, x, lines.aligned(x, mean, variance, weight, bias), trusted=True)


@operator("norm backward")
def _TO_INPUT(
    x: DTensorSpec,
    mean: DTensorSpec,
    variance: DTensorSpec,
    eps: type,
    weight: Any,
    g: DTensorSpec,
    *,
    dims: Dims,
    centred: bool,
) -> Plan:
    lines, count = Lines(x, dims), _count(x, dims)

    def kernel(block: Array, centre: Array, spread: Array, small: float, *rest: Any) -> Array:
        given = (block, centre, _scale(spread, small, x), *rest)
        shift = tilt = 0.0
        if dims:
            shift, tilt = (lines.pooled(statistics.NORM_TOTALS, *given) / count).astype(x.dtype)
        return lines.local(statistics.NORM_BACK, *given, shift if centred else 0.0, tilt)

    return Plan(kernel, x, lines.aligned(x, mean, variance, weight, g), trusted=True)


@operator("norm backward")
def _TO_AFFINE(
    x: DTensorSpec,
    mean: DTensorSpec,
    variance: DTensorSpec,
    eps: type,
    g: DTensorSpec,
    *,
    like: DTensorSpec,
) -> Plan:
    """Return the gradients of the bias and the weight, as sums that the ranks have yet to take."""
    padded = (1,) * (x.ndim - like.ndim) + like.shape
    lines = Lines(x, [dim for dim, n in enumerate(padded) if n != x.shape[dim]])
    result = lines.aligned(like.replace(partial=()))[0].replace(partial=lines.axes)

    def kernel(block: Array, centre: Array, spread: Array, small: float, gradient: Array) -> Any:
        scale = _scale(spread, small, x)
        totals = lines.local(statistics.NORM_TOTALS, block, centre, scale, 1.0, gradient)
        return [total.reshape(result.local_shape).astype(x.dtype) for total in totals]

    return Plan(kernel, (result, result), lines.aligned(x, mean, variance, g), trusted=True)


def _to_affine(
    g: DTensor,
    x: DTensor,
    mean: DTensor,
    variance: DTensor,
    eps: float,
    weight_spec: Any,
    bias_spec: Any,
) -> Any:
    return apply(_TO_AFFINE, x, mean, variance, eps, g, like=weight_spec or bias_spec)


NORMALISE.differentiate(
    x=lambda g, x, mean, variance, eps, weight, dims, centred: apply(
        _TO_INPUT, x, mean, variance, eps, weight, g, dims=dims, centred=centred
    )
)
NORMALISE.differentiate_jointly(_to_affine, "bias", "weight")


def _operands(name: str, input: Any, shape: Any, **named: Any) -> tuple[list[Any], "np.dtype[Any]"]:
    """Return the input and some optional tensors, which must have a shape, in one dtype."""
    mesh = mesh_of(input, *named.values())
    given = {key: None if value is None else as_tensor(value, mesh) for key, value in named.items()}
    for key, value in given.items():
        if value is not None and value.shape != shape:
            raise ValueError(f"{name}: {key} must have shape {shape}, not {value.shape}")
    return widened(name, as_tensor(input, mesh), *given.values())


def _affine(weight: Any, bias: Any) -> tuple[Any, Any]:
    return 1.0 if weight is None else weight, 0.0 if bias is None else bias


def _trailing(name: str, input: Any, shape: Any, weight: Any, bias: Any, eps: Any) -> DTensor:
    shape, centred = as_shape(shape), name == "layer_norm"
    (x, weight, bias), dtype = _operands(name, input, shape, weight=weight, bias=bias)
    if not shape or x.shape[-len(shape) :] != shape:
        raise ValueError(
            f"{name}: the input's shape, {x.shape}, must end with normalized_shape, {shape}"
        )
    static = {"dims": tuple(range(x.ndim - len(shape), x.ndim)), "centred": centred}
    with no_grad():
        moments = apply(MOMENTS, x, **static)
    eps = float(np.finfo(x.dtype).eps) if eps is None else eps
    return narrowed(apply(NORMALISE, x, *moments, eps, *_affine(weight, bias), **static), dtype)


def layer_norm(
    input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> DTensor:
    """Give the last dims mean 0 and variance 1. If they are sharded, two small all-reduces."""
    return _trailing("layer_norm", input, normalized_shape, weight, bias, eps)


def rms_norm(
    input: Any, normalized_shape: Any, weight: Any = None, eps: float | None = None
) -> DTensor:
    """Give the last dims a mean square of 1. If they are sharded, one small all-reduce."""
    return _trailing("rms_norm", input, normalized_shape, weight, None, eps)


def batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: float = 1e-5,
) -> DTensor:
    """Normalise each channel, along dim 1. Training takes two small all-reduces.

    In training the statistics are those of the whole batch on all ranks, and the running ones, if
    given, are updated in place. Otherwise the running ones are used.
    """
    shape = np.shape(input)
    if len(shape) < 2:
        raise ValueError(f"batch_norm: the input must have shape (N, C, ...), not {shape}")
    named = {
        "weight": weight,
        "bias": bias,
        "running_mean": running_mean,
        "running_var": running_var,
    }
    (x, *others), dtype = _operands("batch_norm", input, shape[1:2], **named)
    columns = (..., *[None] * (x.ndim - 2))
    weight, bias, mean, variance = (t if t is None or x.ndim == 2 else t[columns] for t in others)
    if (mean is None) != (variance is None) or (mean is None and not training):
        raise ValueError(
            "batch_norm needs running_mean and running_var together, or in training neither"
        )
    dims = (0, *range(2, x.ndim)) if training else ()
    if training:
        count = math.prod(shape[dim] for dim in dims)
        if count == 1:
            raise ValueError(
                f"batch_norm: training needs more than one value per channel, not shape {shape}"
            )
        if not all(isinstance(t, DTensor | None) for t in (running_mean, running_var)):
            raise TypeError(
                "batch_norm: the running statistics are updated in place, so they must be tensors"
            )
        with no_grad():
            mean, variance = apply(MOMENTS, x, dims=dims, centred=True)
            if running_mean is not None and count:
                unbiased = variance * (count / (count - 1))
                for running, new in (running_mean, mean), (running_var, unbiased):
                    assign(running, running * (1 - momentum) + new.reshape(-1) * momentum)
    made = apply(NORMALISE, x, mean, variance, eps, *_affine(weight, bias), dims=dims, centred=True)
    return narrowed(made, dtype)
