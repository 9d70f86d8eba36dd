"""The norms: one operator finds the statistics, applies them and keeps them for backward."""

import math
from functools import partial
from typing import Any

import numpy as np

from hpctensor.autograd import tape
from hpctensor.autograd.transforms import no_grad
from hpctensor.core.assign import assign
from hpctensor.core.dispatch import apply
from hpctensor.core.op import Plan, operator, with_steps
from hpctensor.core.operands import as_tensor, mesh_of
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec, as_shape
from hpctensor.nn.functional.lines import Lines
from hpctensor.nn.functional.pointwise import narrowed, widened
from hpctensor.ops.elementwise.autocast import autocasts
from hpctensor.ops.elementwise.operators import sqrt
from hpctensor_kernels import Array, softmax_norms

Dims = tuple[int, ...]


@operator("norm")
def NORM(x: DTensorSpec, weight: Any, bias: Any, eps: type, *, dims: Dims, centred: bool) -> Plan:
    """Return the result, the mean square in float64, and if ``centred`` the mean that it is about."""
    lines = Lines(x, dims)

    def kernel(block: Array, scale: Array, shift: Array, small: float) -> Any:
        if centred:
            return lines.pooled(softmax_norms.LAYER_NORM, block, scale, shift, small)
        return lines.pooled(softmax_norms.RMS_NORM, block, scale, small)

    with_steps(kernel, lines.group)
    results = (x, lines.kept.replace(dtype=float), *[lines.kept] * centred)
    return Plan(kernel, results, lines.aligned(x, weight, bias), trusted=True)


@operator("norm")
def NORMALISE(
    x: DTensorSpec, mean: Any, variance: DTensorSpec, weight: Any, bias: Any, eps: type
) -> Plan:
    """Apply statistics that are given, and count as constants."""
    lines = Lines(x, ())
    wanted = lines.aligned(x, mean, variance, weight, bias)
    return Plan(partial(lines.local, softmax_norms.NORMALISE), x, wanted, trusted=True)


@operator("norm backward")
def _TO_INPUT(
    g: DTensorSpec, x: DTensorSpec, variance: Any, mean: Any, weight: Any, eps: type, *, dims: Dims
) -> Plan:
    lines = Lines(x, dims)
    wanted = lines.aligned(g, x, variance, mean, weight)
    return Plan(lines.kernel(softmax_norms.NORM_BACK), x, wanted, trusted=True)


@operator("norm backward")
def _TO_AFFINE(
    g: DTensorSpec, x: DTensorSpec, variance: Any, mean: Any, eps: type, *, like: DTensorSpec
) -> Plan:
    """Return the gradients of the bias and the weight, as sums that the ranks have yet to take."""
    padded = (None,) * (x.ndim - like.ndim) + like.shape
    lines = Lines(x, [dim for dim, n in enumerate(padded) if n != x.shape[dim]])
    result = lines.aligned(like.replace(partial=()))[0].replace(partial=lines.axes)

    def kernel(*operands: Any) -> Any:
        totals = lines.local(softmax_norms.AFFINE_BACK, *operands)
        return [total.reshape(result.local_shape) for total in totals]

    return Plan(kernel, (result, result), lines.aligned(g, x, variance, mean), trusted=True)


def _moments(extras: tuple[DTensor, ...]) -> tuple[DTensor, DTensor | None]:
    return extras[0], extras[1] if len(extras) > 1 else None


NORM.differentiate(
    x=lambda g, x, extras, weight, eps, dims: apply(
        _TO_INPUT, g[0], x, *_moments(extras), weight, eps, dims=dims
    )
)
NORMALISE.differentiate(
    x=lambda g, variance, weight, eps: apply(NORMALISE, g, None, variance, weight, None, eps)
)


def _norm_to_affine(
    g: Any, x: DTensor, extras: Any, eps: float, dims: Dims, weight_spec: Any, bias_spec: Any
) -> Any:
    if tape.wanted(g[0], x):  # The fused kernel has no derivatives.
        return g[0], g[0] * apply(NORM, x, None, None, eps, dims=dims, centred=len(extras) > 1)[0]
    return apply(_TO_AFFINE, g[0], x, *_moments(extras), eps, like=weight_spec or bias_spec)


def _normalise_to_affine(
    g: DTensor, x: DTensor, variance: Any, mean: Any, eps: float, weight_spec: Any, bias_spec: Any
) -> Any:
    if tape.wanted(g, x, variance, mean):
        return g, g * apply(NORMALISE, x, mean, variance, None, None, eps)
    return apply(_TO_AFFINE, g, x, variance, mean, eps, like=weight_spec or bias_spec)


NORM.differentiate_jointly(_norm_to_affine, "bias", "weight")
NORMALISE.differentiate_jointly(_normalise_to_affine, "bias", "weight")


def _from_input_gradient(
    outer: DTensor,
    g: DTensor,
    x: DTensor,
    variance: DTensor,
    mean: Any,
    weight: Any,
    eps: float,
    dims: Dims,
    needs: tuple[bool, ...],
) -> list[Any]:
    """Differentiate ``J @ (g * weight)``, where ``J``, the Jacobian of standardising, is symmetric.

    The statistics only save work: the derivative for ``x`` includes how they change.
    """

    def through(values: DTensor) -> Any:
        return apply(_TO_INPUT, values, x, variance, mean, None, eps, dims=dims)

    def average(values: Any) -> Any:
        return values.mean(dims, keepdims=True)

    back, to_x = through(outer), None
    if needs[1]:
        centred, scaled = x if mean is None else x - average(x), g if weight is None else g * weight
        scale = 1 / sqrt(average(centred * centred) + eps)
        y, result = centred * scale, through(scaled)
        to_x = -scale * (
            y * average(outer * result) + back * average(scaled * y) + result * average(outer * y)
        )
    to_g = back if weight is None else back * weight
    return [to_g, to_x, None, None, back * g if needs[4] else None]


_TO_INPUT.differentiate_jointly(_from_input_gradient, "g", "x", "variance", "mean", "weight")
_TO_INPUT.linear_in("g")


def _tangents(
    given: Any, made: Any, x: DTensor, weight: Any, bias: Any, eps: float, dims: Dims, centred: bool
) -> list[Any]:
    (of_x, of_weight, of_bias, _), terms = given, []
    if of_x is not None:
        standard = apply(_TO_INPUT, of_x, x, *_moments(made[1:]), None, eps, dims=dims)
        terms.append(standard if weight is None else standard * weight)
    if of_weight is not None:
        terms.append(apply(NORM, x, of_weight, of_bias, eps, dims=dims, centred=centred)[0])
    elif of_bias is not None:
        terms.append(of_bias)
    return [sum(terms[1:], terms[0]), *[None] * len(made[1:])]


NORM.tangents = _tangents


def _operands(name: str, input: Any, shape: Any, **named: Any) -> tuple[list[Any], "np.dtype[Any]"]:
    """Return the input and some optional tensors, which must have a shape, in one dtype."""
    x = input if isinstance(input, DTensor) else as_tensor(input, mesh_of(input, *named.values()))
    for key, value in named.items():
        if value is not None:
            named[key] = value = as_tensor(value, x._spec.mesh)
            if value._spec.shape != shape:
                raise ValueError(f"{name}: {key} must have shape {shape}, not {value.shape}")
    return widened(name, x, *named.values())


def _trailing(name: str, input: Any, shape: Any, weight: Any, bias: Any, eps: Any) -> DTensor:
    shape, centred = as_shape(shape), name == "layer_norm"
    (x, weight, bias), dtype = _operands(name, input, shape, weight=weight, bias=bias)
    if not shape or x.shape[-len(shape) :] != shape:
        raise ValueError(
            f"{name}: the input's shape, {x.shape}, must end with normalized_shape, {shape}"
        )
    dims = tuple(range(x.ndim - len(shape), x.ndim))
    eps = float(np.finfo(x.dtype).eps) if eps is None else eps
    return narrowed(apply(NORM, x, weight, bias, eps, dims=dims, centred=centred)[0], dtype)


@autocasts("input", cuda="float32")
def layer_norm(
    input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> DTensor:
    """Give the last dims mean 0 and variance 1. If they are sharded, two small all-reduces."""
    return _trailing("layer_norm", input, normalized_shape, weight, bias, eps)


@autocasts("input", cuda="float32")
def rms_norm(
    input: Any, normalized_shape: Any, weight: Any = None, eps: float | None = None
) -> DTensor:
    """Give the last dims a mean square of 1. If they are sharded, one small all-reduce."""
    return _trailing("rms_norm", input, normalized_shape, weight, None, eps)


@autocasts("input", cuda="float32")
def group_norm(
    input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> DTensor:
    """Normalise each group of a sample's channels. If a group is sharded, two small all-reduces."""
    shape = np.shape(input)
    if len(shape) < 2 or num_groups < 1 or shape[1] % num_groups:
        raise ValueError(
            f"group_norm: the input must have shape (N, C, ...), where num_groups, {num_groups}, "
            f"divides C, not {shape}"
        )
    (x, *affine), dtype = _operands("group_norm", input, shape[1:2], weight=weight, bias=bias)
    channels, ones = (num_groups, shape[1] // num_groups), [1] * (x.ndim - 2)
    x = x.reshape(shape[0], *channels, *shape[2:])
    weight, bias = (t if t is None else t.reshape(*channels, *ones) for t in affine)
    made = apply(NORM, x, weight, bias, eps, dims=tuple(range(2, x.ndim)), centred=True)[0]
    return narrowed(made.reshape(shape), dtype)


def _channel_norm(
    name: str,
    input: Any,
    running: tuple[Any, Any],
    weight: Any,
    bias: Any,
    fresh: bool,
    momentum: Any,
    eps: float,
) -> DTensor:
    """Do batch or instance norm. Unless the statistics are ``fresh``, they are the running ones."""
    shape = np.shape(input)
    if len(shape) < 2:
        raise ValueError(f"{name}: the input must have shape (N, C, ...), not {shape}")
    named = {"weight": weight, "bias": bias, "running_mean": running[0], "running_var": running[1]}
    (x, *others), dtype = _operands(name, input, shape[1:2], **named)
    columns = (..., *[None] * (x.ndim - 2))
    weight, bias, mean, variance = (t if t is None or x.ndim == 2 else t[columns] for t in others)
    if (mean is None) != (variance is None) or (mean is None and not fresh):
        raise ValueError(
            f"{name} needs running_mean and running_var together, or in training neither"
        )
    if not fresh:
        return narrowed(apply(NORMALISE, x, mean, variance, weight, bias, eps), dtype)
    dims = (*[0] * (name == "batch_norm"), *range(2, x.ndim))
    count = math.prod(shape[dim] for dim in dims)
    if count == 1:
        raise ValueError(
            f"{name}: training needs more than one value per channel, not shape {shape}"
        )
    if not all(isinstance(t, DTensor | None) for t in running):
        raise TypeError(
            f"{name}: the running statistics are updated in place, so they must be tensors"
        )
    made, variance, mean = apply(NORM, x, weight, bias, eps, dims=dims, centred=True)
    if running[0] is not None and x.size:
        with no_grad():
            for old, new in zip(running, (mean, variance * (count / (count - 1))), strict=True):
                pooled = new if 0 in dims else new.mean(0)
                assign(old, old * (1 - momentum) + pooled.reshape(-1) * momentum)
    return narrowed(made, dtype)


@autocasts("input")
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
    running = running_mean, running_var
    return _channel_norm("batch_norm", input, running, weight, bias, training, momentum, eps)


@autocasts("input")
def instance_norm(
    input: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: Any = 0.1,
    eps: float = 1e-5,
) -> DTensor:
    """Normalise each channel of each sample. If space is sharded, two small all-reduces.

    With ``use_input_stats``, running statistics that are given move towards the samples' average,
    in place. Otherwise they are used.
    """
    running = running_mean, running_var
    return _channel_norm(
        "instance_norm", input, running, weight, bias, use_input_stats, momentum, eps
    )
