"""Multi-head attention, whose heads may be spread over ranks."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from hpctensor.core.operands import as_tensor, as_tensors
from hpctensor.core.tensor import DTensor
from hpctensor.layout.split import Split
from hpctensor.nn import functional as F
from hpctensor.nn import init
from hpctensor.nn.functional.activations import probability
from hpctensor.nn.functional.attention import attend
from hpctensor.nn.linear import Linear
from hpctensor.nn.module import Module
from hpctensor.nn.parameter import blank, state_spec
from hpctensor.ops.shape.joining import concatenate

_SEPARATE = ("q_proj_weight", "k_proj_weight", "v_proj_weight")


class MultiheadAttention(Module):
    """PyTorch's attention layer, with its parameters, shapes and masks.

    ``placements`` with ``Shard(0)`` deals whole heads to the ranks of that mesh axis, which then
    communicate only to sum the output. A rank's rows of q, k and v are three ranges of
    ``in_proj_weight``, so such a layer has PyTorch's other form, with ``q_proj_weight``,
    ``k_proj_weight`` and ``v_proj_weight``. ``load_state_dict`` takes either form for either.
    """

    _shown = ("embed_dim", "num_heads")

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        dtype: Any = None,
        mesh: Any = None,
        placements: Any = None,
    ) -> None:
        if embed_dim <= 0 or num_heads <= 0 or embed_dim % num_heads:
            raise ValueError(
                f"embed_dim, {embed_dim}, must be a positive multiple of num_heads, {num_heads}"
            )
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.kdim, self.vdim = kdim or embed_dim, vdim or embed_dim
        self.dropout, self.batch_first = probability(dropout), batch_first
        square = state_spec((embed_dim, embed_dim), dtype, mesh, placements)
        if square.splits[1].axes:
            raise ValueError("MultiheadAttention is placed by its heads: use Shard(0) or Replicate")
        heads = self._by_heads(square.mesh, square.splits[0].axes)
        packed = not heads.axes and self.kdim == self.vdim == embed_dim
        stacked = state_spec((3 * embed_dim, embed_dim), dtype, square.mesh, None)
        self.in_proj_weight = blank(stacked) if packed else None
        for name, width in zip(_SEPARATE, (embed_dim, self.kdim, self.vdim), strict=True):
            spec = square.replace(splits=(heads, Split.whole(width)))
            self.register_parameter(name, None if packed else blank(spec))
        self.in_proj_bias = blank(stacked.replace(splits=stacked.splits[:1])) if bias else None
        rows = square.replace(splits=(Split.whole(embed_dim), heads))
        self.out_proj = Linear(embed_dim, embed_dim, bias, dtype=dtype, placements=rows)
        self.reset_parameters()

    def _by_heads(self, mesh: Any, axes: Any) -> Split:
        return Split.balanced(mesh, axes, self.num_heads).scaled(self.head_dim)

    def _weights(self) -> list[DTensor]:
        if self.in_proj_weight is None:
            return [getattr(self, name) for name in _SEPARATE]
        return _thirds(self.in_proj_weight)

    def reset_parameters(self) -> None:
        """Draw the input projections as Xavier's uniform does, and zero the biases."""
        stacked = 3 if self.kdim == self.vdim == self.embed_dim else 1
        for weight in self._weights():
            bound = math.sqrt(6 / (stacked * self.embed_dim + weight.shape[1]))
            init.uniform_(weight, -bound, bound)
        for bias in self.in_proj_bias, self.out_proj.bias:
            if bias is not None:
                init.zeros_(bias)

    def _translate(self, state: dict[str, Any], prefix: str) -> None:
        packed, separate = f"{prefix}in_proj_weight", [prefix + name for name in _SEPARATE]
        if self.in_proj_weight is None:
            if (
                packed in state
                and np.ndim(state[packed])
                and not any(key in state for key in separate)
            ):
                state.update(zip(separate, _thirds(state.pop(packed)), strict=True))
        elif packed not in state and all(
            np.shape(state.get(key, 0)) == (self.embed_dim,) * 2 for key in separate
        ):
            state[packed] = concatenate([state.pop(key) for key in separate])

    def _project(self, x: DTensor, weight: DTensor, bias: DTensor | None) -> Any:
        """Return a projection as ``(N, H, L, D)``, computed by the ranks that will use each head."""
        axes = weight.spec.splits[0].axes or self.out_proj.weight.spec.splits[1].axes
        if axes and not set(axes) & {*x.spec.tiling.axes, *weight.spec.splits[1].axes}:
            spec = weight.spec.replace(splits=(self._by_heads(x.mesh, axes), weight.spec.splits[1]))
            weight = weight if spec is weight.spec else weight.reshard(spec)
        heads = F.linear(x, weight, bias).reshape(*x.shape[:2], self.num_heads, self.head_dim)
        return heads.transpose(0, 2, 1, 3)

    def forward(
        self,
        query: Any,
        key: Any,
        value: Any,
        key_padding_mask: Any = None,
        need_weights: bool = True,
        attn_mask: Any = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[DTensor, DTensor | None]:
        """Return the output, and the attention weights or None.

        Inputs are ``(L, N, E)``, or ``(N, L, E)`` if ``batch_first``, or ``(L, E)``. A boolean mask
        is True where attention is *not* allowed. ``is_causal`` needs no mask beside it. The weights
        take memory that is quadratic in the length, and averaging them over sharded heads
        communicates, so pass ``need_weights=False`` unless you use them.
        """
        given = as_tensors(query, key, value, self.out_proj.weight)[:3]
        shapes, single = [x.shape for x in given], given[0].ndim == 2
        fits = {x.ndim for x in given} in ({2}, {3})
        if fits and not (self.batch_first and not single):
            given = [x[None] if single else x.swapaxes(0, 1) for x in given]
        q, k, v = given
        if not fits or k.shape[:2] != v.shape[:2] or len(q) != len(k):
            raise ValueError(
                f"MultiheadAttention: a query, key and value of shapes {shapes} don't go together"
            )
        (batch, length), keys, masks = q.shape[:2], k.shape[1], []
        if attn_mask is not None:
            allowed = {
                (length, keys): (length, keys),
                (batch * self.num_heads, length, keys): (batch, self.num_heads, length, keys),
            }
            masks.append(_mask("attn_mask", as_tensor(attn_mask, q.mesh), allowed))
        if key_padding_mask is not None:
            shape = (keys,) if single else (batch, keys)
            masks.append(
                _mask(
                    "key_padding_mask",
                    as_tensor(key_padding_mask, q.mesh),
                    {shape: (batch, 1, 1, keys)},
                )
            )
        biases = [None] * 3 if self.in_proj_bias is None else _thirds(self.in_proj_bias)
        q, k, v = map(self._project, given, self._weights(), biases)
        p = self.dropout * self.training
        heads, weights = attend(q, k, v, masks, p, is_causal, None, need_weights=need_weights)
        order = (0, 2, 1, 3) if self.batch_first or single else (2, 0, 1, 3)
        joined = heads.transpose(order)
        output = self.out_proj(
            joined.reshape(*((length,) if single else joined.shape[:2]), self.embed_dim)
        )
        if weights is None:
            return output, None
        weights = weights.mean(1) if average_attn_weights else weights
        return output, weights[0] if single else weights


def _thirds(x: Any) -> list[Any]:
    return [x[len(x) * i // 3 : len(x) * (i + 1) // 3] for i in range(3)]


def _mask(name: str, mask: DTensor, shapes: Mapping[Any, tuple[int, ...]]) -> Any:
    """Return a mask in the form that ``attend`` takes. ``shapes`` maps those allowed to the scores' dims."""
    if mask.shape not in shapes:
        raise ValueError(
            f"MultiheadAttention: {name} must have shape {' or '.join(map(str, shapes))}, not {mask.shape}"
        )
    mask = mask.reshape(shapes[mask.shape])
    return ~mask if mask.dtype.kind == "b" else mask
