"""``ht.shard_layer``: placing a model on a mesh, by a plan of styles or by a function."""

from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, TypeVar

from hpctensor.comm.mesh import ProcessMesh
from hpctensor.core.tensor import DTensor
from hpctensor.layout.placements import Placement, Replicate, Shard
from hpctensor.layout.spec import DTensorSpec
from hpctensor.nn import Module, MultiheadAttention, Parameter
from hpctensor.nn.parameter import converted
from hpctensor.parallel.styles import PROJECTIONS, Style, placed_along

M = TypeVar("M", bound=Module)
ShardFn = Callable[[str, Any, ProcessMesh], object]


class _Use(NamedTuple):
    """A style on a sublayer, along the mesh axis with this index."""

    name: str
    layer: Module
    axis: int
    style: Style


def shard_layer(
    layer: M,
    mesh: ProcessMesh,
    shard_fn: Mapping[str, Style] | ShardFn | None = None,
    input_fn: Callable[[Any, ProcessMesh], Any] | None = None,
    output_fn: Callable[[Any, ProcessMesh], Any] | None = None,
) -> M:
    """Place a module's parameters on a mesh, in place, and return the module. Collective.

    Parameters and buffers that are not yet on the mesh are replicated on it, and those that are
    stay as they are unless ``shard_fn`` moves them. Tied parameters stay tied.

    Parameters
    ----------
    layer : nn.Module
    mesh : ProcessMesh
    shard_fn : dict or callable, optional
        A plan maps dotted sublayer names to the styles of ``ht.parallel``. Within one part of a
        name ``*``, ``?`` and ``[...]`` are wildcards, and "" is the module itself. A plan is
        checked before anything changes. A function is called as ``shard_fn(name, sublayer, mesh)``
        on the module and each descendant, and places parameters with their ``place_``.
    input_fn : callable, optional
        ``input_fn(args, mesh)`` runs before ``forward``, and returns the arguments for it.
    output_fn : callable, optional
        ``output_fn(result, mesh)`` runs after it, and returns the result.
    """
    if not isinstance(layer, Module):
        raise TypeError(f"shard_layer takes an ht.nn.Module, not a {type(layer).__name__}")
    if not isinstance(mesh, ProcessMesh):
        raise TypeError(f"shard_layer: mesh must be a ProcessMesh, not {mesh!r}")
    if not (isinstance(shard_fn, Mapping | None) or callable(shard_fn)):
        raise TypeError(
            "shard_layer: shard_fn must be a function, or a dict from sublayer names to styles "
            f'("" names the layer itself), not {shard_fn!r}'
        )
    for role, function in (("input_fn", input_fn), ("output_fn", output_fn)):
        if function is not None and not callable(function):
            raise TypeError(f"shard_layer: {role} must be a function, not {function!r}")

    uses = _uses(layer, mesh, shard_fn) if isinstance(shard_fn, Mapping) else []
    _planned_specs(uses, mesh)  # Raises before anything has changed.
    _unpack_attention(layer, uses)
    specs = _planned_specs(uses, mesh)
    _drop_styles(layer, mesh, uses)
    for parameter in layer.parameters():
        parameter.place_(specs.get(id(parameter)) or _spec_on(mesh, parameter))
    _move_buffers(layer, mesh)
    for use in uses:
        use.layer.register_forward_pre_hook(use.style.before)
        use.layer.register_forward_hook(use.style.after, prepend=True)
    if callable(shard_fn):
        _call_on_all(shard_fn, layer, mesh)
    if input_fn is not None:
        layer.register_forward_pre_hook(lambda _, args: input_fn(args, mesh), prepend=True)
    if output_fn is not None:
        layer.register_forward_hook(lambda _, args, result: output_fn(result, mesh))
    return layer


def _uses(root: Module, mesh: ProcessMesh, plan: Mapping[str, Style]) -> list[_Use]:
    """Match a plan's names with the sublayers."""
    named = list(root.named_modules(remove_duplicate=False))
    uses: dict[tuple[int, int], _Use] = {}
    for pattern, style in plan.items():
        if not isinstance(pattern, str) or not isinstance(style, Style):
            raise TypeError(
                "shard_layer: a plan maps names to styles, such as "
                f'{{"up": ht.parallel.ColwiseParallel("tensor")}}, not {pattern!r} to {style!r}'
            )
        axis = mesh.axis_index(style.axis)
        found = [_Use(name, sub, axis, style) for name, sub in named if _matches(name, pattern)]
        if not found:
            names = ", ".join(repr(name) for name, _ in named[:30]) + ", ..." * (len(named) > 30)
            raise ValueError(f"shard_layer: {pattern!r} names no sublayer. There are {names}")
        for use in found:
            if (first := uses.setdefault((id(use.layer), axis), use)).style != style:
                raise ValueError(
                    f"shard_layer: the plan gives {use.name!r} two styles on one axis, "
                    f"{first.style} and {style}"
                )
    return list(uses.values())


def _matches(name: str, pattern: str) -> bool:
    parts, wanted = (text.split(".") if text else [] for text in (name, pattern))
    return len(parts) == len(wanted) and all(map(fnmatchcase, parts, wanted))


def _planned_specs(uses: list[_Use], mesh: ProcessMesh) -> dict[int, DTensorSpec]:
    """Return the new spec for each parameter under a style, by its ``id``."""
    specs: dict[int, DTensorSpec] = {}
    claims: dict[tuple[int, int], tuple[str, tuple[Placement, int]]] = {}
    for name, layer, axis, style in uses:
        try:
            dims = style.dims(layer)
            for key, parameter in layer.named_parameters():
                dim = dims.get(key)
                cut = (Replicate(), 1) if dim is None else (Shard(dim), style.unit(layer))
                other, claimed = claims.setdefault((id(parameter), axis), (name, cut))
                if claimed != cut:
                    raise ValueError(
                        f"its {key} is tied to a parameter of {other!r}, which is split otherwise"
                    )
                spec = specs.get(id(parameter)) or _spec_on(mesh, parameter)
                specs[id(parameter)] = placed_along(spec, axis, *cut)
        except (TypeError, ValueError) as error:
            raise type(error)(f"shard_layer: sublayer {name!r}: {error}") from None
    return specs


class _Replaced(Parameter):
    """A parameter that has left its layer. An optimizer that still held it would train nothing."""

    __slots__ = ()

    @property
    def grad(self) -> Any:
        raise RuntimeError(
            "shard_layer replaced this in_proj_weight with q_proj_weight, k_proj_weight and "
            "v_proj_weight: make the optimizer after shard_layer"
        )

    @grad.setter
    def grad(self, gradient: Any) -> None:
        pass


def _unpack_attention(root: Module, uses: list[_Use]) -> None:
    """Cut packed projections in three, since a rank's heads are three separate ranges of them."""
    styled = [use.layer for use in uses if isinstance(use.layer, MultiheadAttention)]
    for layer in styled:
        if (packed := layer.in_proj_weight) is None:
            continue
        values, rows = packed.data, layer.embed_dim
        parts = [
            Parameter(values[i * rows : (i + 1) * rows], packed.requires_grad, mesh=packed.mesh)
            for i in range(3)
        ]
        for holder in root.modules():
            if isinstance(holder, MultiheadAttention) and holder.in_proj_weight is packed:
                vars(holder).update(zip(PROJECTIONS, parts, strict=True), in_proj_weight=None)
        packed.__class__ = _Replaced


def _spec_on(mesh: ProcessMesh, x: DTensor) -> DTensorSpec:
    return x.spec if x.mesh is mesh else DTensorSpec.replicated(mesh, x.shape, x.dtype)


def _drop_styles(root: Module, mesh: ProcessMesh, uses: list[_Use]) -> None:
    """Remove the hooks of earlier styles that new ones replace, or that were for another mesh."""
    taken = {(id(use.layer), use.axis) for use in uses}
    for layer in root.modules():
        for handle in (*layer._pre_hooks, *layer._hooks):
            style = getattr(handle.hook, "__self__", None)
            if isinstance(style, Style) and (
                any(parameter.mesh is not mesh for parameter in root.parameters())
                or (id(layer), mesh.axis_index(style.axis)) in taken
            ):
                handle.remove()


def _move_buffers(root: Module, mesh: ProcessMesh) -> None:
    moved = {
        id(x): (x, converted(x, _spec_on(mesh, x))) for x in root.buffers() if x.mesh is not mesh
    }
    for layer in root.modules():
        for name, x in list(layer.named_buffers(recurse=False, remove_duplicate=False)):
            if id(x) in moved:
                setattr(layer, name, moved[id(x)][1])


def _call_on_all(shard_fn: ShardFn, root: Module, mesh: ProcessMesh) -> None:
    """Call a function on each module. A parameter that it replaces is replaced for all who share it."""
    holders: dict[int, list[tuple[Module, str]]] = {}
    for layer in root.modules():
        for key, parameter in layer.named_parameters(recurse=False, remove_duplicate=False):
            holders.setdefault(id(parameter), []).append((layer, key))
    ties = [tie for tie in holders.values() if len(tie) > 1]
    for name, layer in list(root.named_modules()):
        before = [getattr(*tie[0]) for tie in ties]
        shard_fn(name, layer, mesh)
        for tie, old in zip(ties, before, strict=True):
            held = (getattr(*holder, None) for holder in tie)
            if new := [x for x in held if isinstance(x, Parameter) and x is not old]:
                for holder in tie:
                    setattr(*holder, new[0])
