"""Styles: ready ways to split one kind of layer over one mesh axis.

A style places a layer's parameters, and moves its inputs and its result along that axis alone, so
the batch stays split over the others. It changes what a layer costs, and never what it computes.
"""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from functools import lru_cache
from typing import Any

from hpctensor import nn
from hpctensor.core.tensor import DTensor
from hpctensor.layout.placements import Placement, Replicate, Shard
from hpctensor.layout.spec import DTensorSpec
from hpctensor.layout.split import Split
from hpctensor.nn.embeddings import Table

PROJECTIONS = ("q_proj_weight", "k_proj_weight", "v_proj_weight")
_WHOLE, _BY_FEATURE = Replicate(), Shard(-1)


@lru_cache(maxsize=1024)
def placed_along(spec: DTensorSpec, axis: int, placement: Placement, unit: int = 1) -> DTensorSpec:
    """Change a spec along one mesh axis. A dim is cut only at multiples of ``unit``."""
    splits = list(spec.splits)
    for dim, split in enumerate(splits):
        if axis in split.axes:
            rest = [a for a in split.axes if a != axis]
            splits[dim] = Split.balanced(spec.mesh, rest, split.extent)
    if isinstance(placement, Shard):
        if not -spec.ndim <= placement.dim < spec.ndim:
            raise ValueError(f"a tensor of shape {spec.shape} has no dim for {placement}")
        split = splits[placement.dim]
        if split.extent % unit:
            raise ValueError(f"multiple_of={unit} does not divide the extent {split.extent}")
        units = Split.balanced(spec.mesh, [*split.axes, axis], split.extent // unit)
        splits[placement.dim] = units.scaled(unit)
    return spec.replace(splits=splits, partial=[a for a in spec.partial if a != axis])


@dataclass(frozen=True)
class Style:
    """What the styles share: the mesh ``axis``, and where along it a layer's result goes."""

    axis: str | int
    _: KW_ONLY
    output: Shard | Replicate | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.axis, str | int):
            raise TypeError(f"a style takes the name or index of a mesh axis, not {self.axis!r}")
        if not isinstance(self.output, Shard | Replicate | None):
            raise TypeError(f"output must be one Shard or Replicate, or None, not {self.output!r}")

    def dims(self, layer: nn.Module) -> Mapping[str, int | None]:
        """Return the dim to split of each parameter, by name. None, or no entry, replicates it."""
        raise NotImplementedError

    def unit(self, layer: nn.Module) -> int:
        """Return the number of neighbours along a split dim that must stay on one rank."""
        return 1

    def before(self, layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Move a layer's arguments to where it computes. By default, they are replicated."""
        return self._moved_all(args, _WHOLE)

    def after(self, layer: nn.Module, args: tuple[Any, ...], result: Any) -> Any:
        """Move a layer's result, or the first of several, to ``output``."""
        if self.output is None:
            return result
        if isinstance(result, tuple):
            return (self._moved(result[0], self.output), *result[1:])
        return self._moved(result, self.output)

    def _moved(self, x: Any, placement: Placement, unit: int = 1) -> Any:
        if not isinstance(x, DTensor):
            return x
        have = x.spec
        spec = placed_along(have, have.mesh.axis_index(self.axis), placement, unit)
        return x if spec is have else x.reshard(spec)

    def _moved_all(self, args: tuple[Any, ...], to: Placement, unit: int = 1) -> tuple[Any, ...]:
        if len(args) == 1:
            return (self._moved(args[0], to, unit),)
        # Self-attention is given one tensor three times, which must travel once.
        moved = {key: self._moved(x, to, unit) for key, x in {id(x): x for x in args}.items()}
        return tuple(moved[id(x)] for x in args)

    def _misfit(self, layer: nn.Module, fitting: str) -> TypeError:
        return TypeError(f"{type(self).__name__} splits {fitting}, not {type(layer).__name__}")


@dataclass(frozen=True, kw_only=True)
class _WeightStyle(Style):
    multiple_of: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.multiple_of, int) or self.multiple_of < 1:
            raise ValueError(f"multiple_of must be a positive integer, not {self.multiple_of!r}")

    def unit(self, layer: nn.Module) -> int:
        return self.multiple_of


@dataclass(frozen=True, kw_only=True)
class ColwiseParallel(_WeightStyle):
    """Split the output features of a Linear or an embedding, or a MultiheadAttention's heads.

    Forward gathers an input that is split, and backward sums the input's gradient. Attention's
    ``out_proj`` becomes row-parallel, and its ``in_proj_weight`` three new parameters.

    Parameters
    ----------
    axis : str or int
        The mesh axis.
    output : Shard or Replicate, optional
        Where the result goes along that axis. By default its last dim stays split, and attention's
        sum stays pending.
    multiple_of : int, optional
        Each rank gets a multiple of this many features: the size of a head keeps heads whole.
    """

    def dims(self, layer: nn.Module) -> Mapping[str, int | None]:
        """See :meth:`Style.dims`."""
        if isinstance(layer, nn.Linear):
            return {"weight": 0, "bias": 0}
        if isinstance(layer, Table):
            return {"weight": 1}
        if isinstance(layer, nn.MultiheadAttention):
            return {**dict.fromkeys(PROJECTIONS, 0), "out_proj.weight": 1}
        raise self._misfit(layer, "Linear, Embedding, EmbeddingBag and MultiheadAttention")

    def unit(self, layer: nn.Module) -> int:
        """See :meth:`Style.unit`."""
        return layer.head_dim if isinstance(layer, nn.MultiheadAttention) else self.multiple_of


@dataclass(frozen=True, kw_only=True)
class RowwiseParallel(_WeightStyle):
    """Split the input features of a Linear, or the vocabulary of an Embedding or EmbeddingBag.

    Forward takes one all-reduce, or one reduce-scatter if ``output`` is a Shard.

    Parameters
    ----------
    axis : str or int
        The mesh axis.
    output : Shard, Replicate or None, optional
        Where the result goes along that axis. None leaves the sum pending.
    multiple_of : int, optional
        As for the :class:`ColwiseParallel` layers that feed this one.
    """

    output: Shard | Replicate | None = Replicate()  # noqa: RUF009

    def dims(self, layer: nn.Module) -> Mapping[str, int | None]:
        """See :meth:`Style.dims`."""
        if isinstance(layer, nn.Linear):
            return {"weight": 1}
        if isinstance(layer, Table):
            return {"weight": 0}
        raise self._misfit(layer, "Linear, Embedding and EmbeddingBag")

    def before(self, layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Cut a Linear's input as its weight is. Indices are replicated."""
        if isinstance(layer, nn.Linear):
            return self._moved_all(args, _BY_FEATURE, self.multiple_of)
        return super().before(layer, args)


@dataclass(frozen=True, kw_only=True)
class SequenceParallel(Style):
    """Run a LayerNorm, an RMSNorm or a Dropout on each rank's own tokens.

    Its parameters are replicated. It follows a ``RowwiseParallel(axis, output=Shard(dim))``.

    Parameters
    ----------
    axis : str or int
        The mesh axis.
    dim : int, optional
        The dim of the tokens.
    output : Shard or Replicate, optional
        By default the result stays split. ``Replicate()`` gathers it once for all that use it.
    """

    dim: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        Shard(self.dim)  # Checks it.

    def dims(self, layer: nn.Module) -> Mapping[str, int | None]:
        """See :meth:`Style.dims`."""
        if isinstance(layer, nn.LayerNorm | nn.RMSNorm | nn.Dropout):
            return {}
        raise self._misfit(layer, "LayerNorm, RMSNorm and Dropout")

    def before(self, layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Split the input by token."""
        return self._moved_all(args, Shard(self.dim))
