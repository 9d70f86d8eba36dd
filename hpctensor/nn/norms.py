"""Normalisation layers. Their statistics are global, so a layout never changes a result."""

from typing import Any

import numpy as np

from hpctensor.core.operands import as_tensor
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec, as_shape
from hpctensor.nn import functional as F
from hpctensor.nn import init
from hpctensor.nn.functional.windows import batched
from hpctensor.nn.module import Module
from hpctensor.nn.parameter import blank, state_spec
from hpctensor.ops.create.creation import full


class _Norm(Module):
    """A layer that may scale and shift its result."""

    def __init__(self, spec: DTensorSpec, weight: bool, bias: bool) -> None:
        self.weight = blank(spec) if weight else None
        self.bias = blank(spec) if weight and bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Set the weight to one and the bias to zero."""
        for parameter, value in (self.weight, 1), (self.bias, 0):
            if parameter is not None:
                init.constant_(parameter, value)


class LayerNorm(_Norm):
    """Gives the last dims mean 0 and variance 1. ``mesh`` and ``placements`` place weight and bias."""

    _shown = ("normalized_shape", "eps", "elementwise_affine")

    def __init__(
        self,
        normalized_shape: Any,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        *,
        dtype: Any = None,
        mesh: Any = None,
        placements: Any = None,
    ) -> None:
        self.normalized_shape, self.eps = as_shape(normalized_shape), eps
        self.elementwise_affine = elementwise_affine
        super().__init__(
            state_spec(normalized_shape, dtype, mesh, placements), elementwise_affine, bias
        )

    def forward(self, input: Any) -> DTensor:
        """See :func:`functional.layer_norm`."""
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(_Norm):
    """Gives the last dims a mean square of 1. ``mesh`` and ``placements`` place the weight."""

    _shown = LayerNorm._shown

    def __init__(
        self,
        normalized_shape: Any,
        eps: float | None = None,
        elementwise_affine: bool = True,
        *,
        dtype: Any = None,
        mesh: Any = None,
        placements: Any = None,
    ) -> None:
        self.normalized_shape, self.eps = as_shape(normalized_shape), eps
        self.elementwise_affine = elementwise_affine
        super().__init__(
            state_spec(normalized_shape, dtype, mesh, placements), elementwise_affine, False
        )

    def forward(self, input: Any) -> DTensor:
        """See :func:`functional.rms_norm`."""
        return F.rms_norm(input, self.normalized_shape, self.weight, self.eps)


class GroupNorm(_Norm):
    """Normalises groups of channels in each sample. ``mesh`` and ``placements`` place weight and bias."""

    _shown = ("num_groups", "num_channels", "eps", "affine")

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        bias: bool = True,
        dtype: Any = None,
        mesh: Any = None,
        placements: Any = None,
    ) -> None:
        if num_groups < 1 or num_channels % num_groups:
            raise ValueError(
                f"GroupNorm: num_groups, {num_groups}, must divide num_channels, {num_channels}"
            )
        self.num_groups, self.num_channels = num_groups, num_channels
        self.eps, self.affine = eps, affine
        super().__init__(state_spec(num_channels, dtype, mesh, placements), affine, bias)

    def forward(self, input: Any) -> DTensor:
        """See :func:`functional.group_norm`."""
        return F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


class _ChannelNorm(_Norm):
    """A norm of each channel, which may keep running statistics."""

    _shown = ("num_features", "eps", "momentum", "affine", "track_running_stats")

    running_mean: Any
    running_var: Any
    num_batches_tracked: Any

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        bias: bool = True,
        dtype: Any = None,
        mesh: Any = None,
        placements: Any = None,
    ) -> None:
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        spec = state_spec(num_features, dtype, mesh, placements)
        counter = DTensorSpec.replicated(spec.mesh, (), np.int64)
        for name, like in (
            ("running_mean", spec),
            ("running_var", spec),
            ("num_batches_tracked", counter),
        ):
            buffer = full(like.shape, 0, like.dtype, placements=like)
            self.register_buffer(name, buffer if track_running_stats else None)
        super().__init__(spec, affine, bias)

    def reset_running_stats(self) -> None:
        """Forget the batches seen so far."""
        if self.running_mean is not None:
            init.zeros_(self.running_mean)
            init.ones_(self.running_var)
            init.zeros_(self.num_batches_tracked)

    def reset_parameters(self) -> None:
        """Set the weight to one and the bias to zero, and forget the batches seen so far."""
        super().reset_parameters()
        self.reset_running_stats()


class _BatchNorm(_ChannelNorm):
    _ndims: tuple[int, ...]

    def forward(self, input: Any) -> DTensor:
        """See :func:`functional.batch_norm`."""
        shape = np.shape(input)
        if len(shape) not in self._ndims or shape[1] != self.num_features:
            raise ValueError(
                f"{type(self).__name__} takes {' or '.join(map(str, self._ndims))} dims, with "
                f"{self.num_features} channels in dim 1, not shape {shape}"
            )
        tracking = self.training and self.track_running_stats
        used = tracking or not self.training
        mean, variance = (self.running_mean, self.running_var) if used else (None, None)
        # Without a momentum, the running statistics are the plain average over all batches.
        momentum = (
            1 / (self.num_batches_tracked + 1)
            if tracking and self.momentum is None
            else self.momentum
        )
        fresh = self.training or self.running_mean is None
        result = F.batch_norm(
            input, mean, variance, self.weight, self.bias, fresh, momentum, self.eps
        )
        if tracking:
            self.num_batches_tracked += 1
        return result


class BatchNorm1d(_BatchNorm):
    """Normalises the channels of ``(N, C)`` or ``(N, C, L)`` over the whole batch, on all ranks."""

    _ndims = (2, 3)


class BatchNorm2d(_BatchNorm):
    """Normalises the channels of ``(N, C, H, W)`` over the whole batch, on all ranks."""

    _ndims = (4,)


class BatchNorm3d(_BatchNorm):
    """Normalises the channels of ``(N, C, D, H, W)`` over the whole batch, on all ranks."""

    _ndims = (5,)


class _InstanceNorm(_ChannelNorm):
    _dims: int

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        *,
        bias: bool = True,
        dtype: Any = None,
        mesh: Any = None,
        placements: Any = None,
    ) -> None:
        settings = num_features, eps, momentum, affine, track_running_stats
        super().__init__(*settings, bias=bias, dtype=dtype, mesh=mesh, placements=placements)

    def forward(self, input: Any) -> DTensor:
        """See :func:`functional.instance_norm`. As in PyTorch, no batches are counted."""
        x = batched(type(self).__name__, as_tensor(input), self._dims)
        state = self.running_mean, self.running_var, self.weight, self.bias
        fresh = self.training or not self.track_running_stats
        made = F.instance_norm(x, *state, fresh, self.momentum or 0.0, self.eps)
        return made if np.ndim(input) == x.ndim else made[0]


class InstanceNorm1d(_InstanceNorm):
    """Normalises each channel of each sample of ``(N, C, L)`` or ``(C, L)``."""

    _dims = 1


class InstanceNorm2d(_InstanceNorm):
    """Normalises each channel of each sample of ``(N, C, H, W)`` or ``(C, H, W)``."""

    _dims = 2


class InstanceNorm3d(_InstanceNorm):
    """Normalises each channel of each sample of ``(N, C, D, H, W)`` or ``(C, D, H, W)``."""

    _dims = 3
