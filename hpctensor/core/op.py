"""Op, the declaration of an operator, and Plan, what it does for one schema."""

import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from inspect import CO_VARARGS
from typing import Any, NamedTuple

import numpy as np

from hpctensor.comm.collectives import AxisGroup
from hpctensor.comm.moves import mover
from hpctensor.comm.steps import LAUNCH, OPAQUE, Steps, steps_of, with_steps
from hpctensor.core.derivative import Derivative
from hpctensor.core.state import user_frame
from hpctensor.core.tensor import DTensor, Scalar
from hpctensor.layout.geometry import Geometry
from hpctensor.layout.spec import DTensorSpec
from hpctensor.sharding import cost
from hpctensor.sharding.planner import Layouts, choose
from hpctensor.sharding.rule import Rule
from hpctensor.sharding.schema import OpSchema, RuntimeSchemaInfo
from hpctensor_kernels import Array, on_gpu
from hpctensor_kernels.dtypes import parse_dtype
from hpctensor_kernels.expr import Expr

#: All that a planner needs.
__all__ = [
    "LAUNCH", "OPAQUE", "GatherWarning", "Op", "Plan", "Pointwise", "Reduction", "gathers",
    "operator", "planned", "ruled", "steps_of", "warn_of_gather", "with_room", "with_steps",
]  # fmt: skip

#: Beside making a block of this size, a collective costs nothing.
VAST_BYTES = 1 << 33


class GatherWarning(UserWarning):
    """An operator has to assemble a large sharded operand on every rank."""


class Pointwise(NamedTuple):
    """For jit: each element of the result is ``build`` of the operands' elements, as ``dtypes``."""

    dtypes: tuple["np.dtype[Any]", ...]
    build: Callable[..., Expr]
    #: If given, the one operand is read this far back along each dim, wrapping around.
    shifts: tuple[int, ...] = ()
    #: Whether the plan's own kernel is compiled from ``build`` too.
    compiled: bool = False
    #: Whether the first operand is a dense table, of which ``build`` gets the first element.
    table: bool = False


class Reduction(NamedTuple):
    """For jit: the operator folds ``dims`` with the ufunc named ``combine``.

    ``finish`` turns this rank's total, in any dtype, into its block of the result.
    """

    dims: tuple[int, ...]
    combine: str
    identity: Any
    dtype: "np.dtype[Any]"
    finish: Callable[[Array], Array]


@dataclass(slots=True, eq=False)
class Plan:
    """The work of an operator for one schema.

    Dispatch moves the tensor operands to the specs in ``operands`` (by default, nowhere), and
    calls ``kernel`` with their blocks, and the other operands as they are. The kernel returns a
    block for each spec in ``result``; a mutation has none. One that communicates must say so:
    ``with_steps(kernel, ...)`` names the movers, reducers, transfers and groups that it calls.
    """

    kernel: Callable[..., Any]
    result: DTensorSpec | tuple[DTensorSpec, ...] | None
    operands: Sequence[DTensorSpec] | None = None
    #: Whether a 0-d result is a scalar, rather than an array that can be written.
    scalar: bool = True
    #: The kernel is known to return new arrays of the right shape and dtype, so they aren't checked.
    trusted: bool = False
    #: The kernel also runs on ranks outside the mesh.
    everywhere: bool = False
    #: The memory order of NumPy's result, given the tensor operands' geometries. By default, C.
    order: Callable[[tuple[Geometry, ...]], Sequence[int]] | None = None
    pointwise: Pointwise | None = None
    reduction: Reduction | None = None
    #: For jit, if the plan may wait for a flush although it doesn't fuse: given the operands, of
    #: which the replicated ones have their blocks, this raises whatever the kernel would.
    check: Callable[[Sequence[Any]], None] | None = None
    #: The kernel only allocates its result.
    allocates: bool = False
    #: The kernel calls the user's code, which may read any block.
    calls_user: bool = False

    #: The kernel with its moves, or None if a Partial operand has to be summed first.
    run: Any = field(init=False)
    #: All that ``run`` does on this rank, in order: the moves of operands, then the kernel's steps.
    steps: Steps = field(init=False, default=())
    kind: type[DTensor] = field(init=False)
    #: What a recorder has worked out about this plan.
    memo: Any = field(init=False, default=None)

    def kind_of(self, spec: DTensorSpec) -> type[DTensor]:
        """Return the class of a result."""
        return Scalar if self.scalar and not spec.ndim else DTensor


class Op:
    """An operator: a name, and a planner that maps a schema to a Plan.

    The planner's positional parameters are the operands. It gets a spec for a tensor, None for
    None, and only the type of anything else. Its keyword-only parameters are the static arguments.
    So it sees nothing that the cache key lacks. It must not communicate.

    Partial operands are summed first, unless ``takes_partial``: then, only if the plan asks for them so.
    """

    def __init__(
        self, name: str, planner: Callable[..., Plan], *, takes_partial: bool = False
    ) -> None:
        self.name, self.planner, self.takes_partial = name, planner, takes_partial
        code, first = planner.__code__, planner.__code__.co_argcount
        static = code.co_varnames[first : first + code.co_kwonlyargcount]
        self.info = RuntimeSchemaInfo(1 << 62, static)
        #: As the planner names them. Those that it takes as ``*args`` are a, b and c.
        self.operand_names = (*code.co_varnames[:first], *"abc" * bool(code.co_flags & CO_VARARGS))
        #: The name of the planner's ``*args``, and the operands that it takes.
        self.rest = (
            {code.co_varnames[first + len(static)]: slice(first, None)}
            if code.co_flags & CO_VARARGS
            else {}
        )
        self.derivatives: list[Derivative] = []
        #: The static arguments whose values choose among the derivatives.
        self.cases: list[str] = []
        #: For forward mode: the groups of operands in which it is linear, each with its case.
        self.linear: list[tuple[tuple[int, ...], Mapping[str, Any]]] = []
        #: For forward mode: whether each element of the result depends only on the same of each
        #: operand. A real Jacobian is then diagonal, so the gradient's rule gives the tangent too.
        self.elementwise = False
        #: For forward mode, where it is much quicker than to transpose the gradient: the results'
        #: tangents from the operands' (None is zero), the result, the operands and static arguments.
        self.tangents: Callable[..., Sequence[Any]] | None = None
        #: For forward mode, if the gradient can't be transposed: a last way to the tangents, which
        #: may give None. It gets the backward function, the results' specs, the operands' tangents
        #: and the static arguments. What it finds has no derivatives.
        self.last_resort: Callable[..., Sequence[Any] | None] | None = None

    def differentiate(
        self, *, case: Mapping[str, Any] | None = None, **functions: Callable[..., Any]
    ) -> None:
        """Declare a gradient for each named operand. See :class:`Derivative` for the functions."""
        self.cases += case or ()
        for name, function in functions.items():
            self.derivatives.append(
                Derivative.of(function, (self.operand_names.index(name),), False, case)
            )

    def differentiate_jointly(
        self, function: Callable[..., Any], *names: str, case: Mapping[str, Any] | None = None
    ) -> None:
        """Declare one function that returns the gradients of the named operands, by default of all."""
        self.cases += case or ()
        self.derivatives.append(
            Derivative.of(function, tuple(map(self.operand_names.index, names)), True, case)
        )

    def linear_in(self, *names: str, case: Mapping[str, Any] | None = None) -> None:
        """Declare that with all others fixed, the result is linear in these operands together.

        Forward mode then applies the operator to their tangents, which is cheaper than its default:
        to transpose the gradient. A product declares each factor by a call of its own.
        """
        self.linear.append((tuple(map(self.operand_names.index, names)), case or {}))

    def plan(self, schema: OpSchema) -> Plan:
        """Make the plan for a schema, ready to run."""
        kinds = schema.args_schema
        places = [i for i, kind in enumerate(kinds) if isinstance(kind, DTensorSpec)]
        specs = [kinds[i] for i in places]
        if meshes := [spec.mesh for spec in specs if spec.mesh is not specs[0].mesh]:
            raise ValueError(
                f"{self.name}: the operands are on different meshes, {specs[0].mesh} and "
                f"{meshes[0]}: move one with .reshard(placements, mesh=...)"
            )
        try:
            plan = self.planner(*kinds, **schema.kwargs_schema)
        except (ValueError, TypeError) as error:
            if type(error) in (ValueError, TypeError) and not str(error).startswith(self.name):
                error.args = (f"{self.name}: {error}",)
            raise
        wanted = specs if plan.operands is None else plan.operands
        moves = [(i, a, b) for i, a, b in zip(places, specs, wanted, strict=True) if a is not b]
        results = (
            plan.result if isinstance(plan.result, tuple) else [plan.result] if plan.result else []
        )
        plan.kind = plan.kind_of(results[0]) if results else DTensor
        if any(gathers(have, want) for _, have, want in moves):
            plan.pointwise = None  # A fused kernel would gather without the warning.
        if any(have.partial != want.partial for _, have, want in moves):
            plan.run = None
        elif (specs or results)[0].mesh.rank is None and not plan.everywhere:
            plan.run = _nothing(plan.result)
        else:
            checked = plan.trusted or not results
            plan.run = _with_moves(
                self.name, plan.kernel if checked else _checked(self.name, plan), moves
            )
            plan.steps = steps_of(*(mover(have, want) for _, have, want in moves), plan.kernel)
        if plan.run is not None:
            plan.run = with_room(plan.run, results)
            plan.run = (specs or results)[0].mesh.backend.on_device(plan.run)
        return plan

    def __repr__(self) -> str:
        return f"Op({self.name})"


def operator(name: str, *, takes_partial: bool = False) -> Callable[[Callable[..., Plan]], Op]:
    """Declare an operator by decorating its planner."""
    return lambda planner: Op(name, planner, takes_partial=takes_partial)


def ruled(
    rule: Rule,
    specs: Sequence[DTensorSpec],
    dtype: Any,
    kernel: Callable[..., Array],
    *,
    extents: Mapping[Hashable, int] | None = None,
) -> Plan:
    """Plan an operator that is a local kernel under a rule, whose reduced factors are summed."""
    return planned(choose(rule, specs, parse_dtype(dtype), extents=extents), kernel)


def planned(layouts: Layouts, kernel: Callable[..., Array]) -> Plan:
    """Plan a local kernel in chosen layouts. The result may be Partial, unless it is a scalar."""
    operands, result = layouts
    if result.ndim or not result.partial:
        return Plan(kernel, result, operands)
    total = AxisGroup(result.mesh, result.partial).all_reducer((), result.dtype, np.add)
    asarray = result.mesh.backend.xp.asarray
    summed = with_steps(lambda *blocks: total(asarray(kernel(*blocks))), kernel, total)
    return Plan(summed, result.replace(partial=()), operands)


def gathers(have: DTensorSpec, want: DTensorSpec) -> bool:
    """Tell whether a move assembles a large sharded tensor on every rank."""
    parts = have.mesh.parts
    return have.nbytes > cost.GATHER_BYTES and parts(have.tiling.axes) > 1 == parts(
        want.tiling.axes
    )


def warn_of_gather(name: str, spec: DTensorSpec) -> None:
    """Emit the GatherWarning for an operand."""
    message = (
        f"{name} assembles an operand of shape {spec.shape} and {spec.nbytes} bytes on every rank. "
        f"It has placements {list(spec.placements)}; reshard it yourself if this is what you want."
    )
    warnings.warn(message, GatherWarning, stacklevel=user_frame()[1])


def _with_moves(
    name: str, kernel: Callable[..., Any], moves: list[tuple[int, DTensorSpec, DTensorSpec]]
) -> Callable[..., Any]:
    if not moves:
        return kernel
    steps = [(place, mover(have, want)) for place, have, want in moves]
    gathered = [have for _, have, want in moves if gathers(have, want)]

    def run(*operands: Any) -> Any:
        for spec in gathered:
            warn_of_gather(name, spec)
        blocks = list(operands)
        for place, move in steps:
            blocks[place] = move(blocks[place])
        return kernel(*blocks)

    return run


def with_room(run: Callable[..., Any], results: Sequence[DTensorSpec]) -> Callable[..., Any]:
    """Have ranks agree that a vast result fits. Those with small or empty blocks would go on alone."""
    vast = [s for s in results if s.tiling.axes and s.largest_block * s.dtype.itemsize > VAST_BYTES]
    if not vast:
        return run

    def checked(*operands: Any) -> Any:
        for spec in vast:
            with AxisGroup(spec.mesh, spec.tiling.axes).agreement():
                spec.mesh.backend.xp.empty(spec.local_shape, spec.dtype)  # No page is touched.
        return run(*operands)

    return checked


def _nothing(result: DTensorSpec | tuple[DTensorSpec, ...] | None) -> Callable[..., Any]:
    def empty(spec: DTensorSpec) -> Array:
        return spec.mesh.backend.empty(spec.local_shape, spec.dtype)

    return lambda *_: (
        tuple(map(empty, result)) if isinstance(result, tuple) else result and empty(result)
    )


def _checked(name: str, plan: Plan) -> Callable[..., Any]:
    """Wrap a kernel so that its blocks surely match their specs, and are C-ordered and its own."""
    kernel, result = plan.kernel, plan.result

    def own(block: Array, spec: DTensorSpec, others: Sequence[Any]) -> Array:
        backend = spec.mesh.backend
        xp = backend.xp
        if type(block) is not xp.ndarray:
            if getattr(block, "ndim", 0) and on_gpu(block) != (backend.name == "cuda"):
                raise RuntimeError(
                    f"{name} made a {type(block).__module__} array, but its mesh is on {backend.name}: "
                    f"blocks there are {xp.__name__} arrays"
                )
            block = backend.bring(block)
        if block.shape != spec.local_shape or block.dtype not in (spec.dtype, spec.block_dtype):
            raise RuntimeError(
                f"{name} made a block of shape {block.shape} and dtype {block.dtype}, where its "
                f"plan has shape {spec.local_shape} and dtype {spec.dtype}"
            )
        shared = any(isinstance(x, xp.ndarray) and xp.may_share_memory(x, block) for x in others)
        flags = block.flags
        writeable = getattr(flags, "writeable", True)  # CuPy has no read-only arrays.
        return block if flags.c_contiguous and writeable and not shared else block.copy()

    def run(*operands: Any) -> Any:
        made = kernel(*operands)
        if isinstance(result, DTensorSpec):
            return own(made, result, operands)
        blocks: list[Array] = []
        for block, spec in zip(made, result or (), strict=True):
            blocks.append(own(block, spec, [*operands, *blocks]))
        return blocks

    return run
