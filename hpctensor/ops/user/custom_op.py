"""The user's own operator: a function of blocks under an einsum-like rule."""

import copy
import functools
import inspect
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from hpctensor.comm.collectives import AxisGroup
from hpctensor.core.dispatch import apply
from hpctensor.core.op import Op, Plan, with_steps
from hpctensor.core.operands import as_operands, first_tensor
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec, as_shape
from hpctensor.layout.split import Shape, Split
from hpctensor.ops.user import user_function as user
from hpctensor.ops.user.probing import probed
from hpctensor.ops.user.user_gradient import checked_gradient, gradients
from hpctensor.sharding.planner import choose
from hpctensor.sharding.rule import Labels, Rule, broadcast_labels, broadcast_shape

__all__ = ["custom_op"]

_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")


def _letters(term: str) -> str:
    return term.replace("...", "")


def _labels(term: str, batch: Sequence[Hashable]) -> Labels:
    before, dots, after = term.partition("...")
    return (*before, *(batch if dots else ()), *after)


def _batch(term: str, shape: Shape) -> Shape:
    """Return the extents that a term's ellipsis stands for."""
    spare = len(shape) - len(_letters(term))
    if spare < 0 or (spare and "..." not in term):
        raise ValueError(f"an operand of shape {shape} does not fit {term!r} in the rule")
    return shape[term.find("...") :][:spare]


class CustomOp:
    """An operator that :func:`custom_op` declared. ``op`` is what dispatch and the cache know it by."""

    def __init__(self, rule: str, function: Any, whole: str, dtype: Any, gradient: Any) -> None:
        self.name = user.name_of(function, "custom_op")
        left, arrow, right = rule.replace(" ", "").partition("->")
        self._inputs, self._outputs = left.split(","), right.split(",")
        terms = self._inputs + self._outputs
        if not arrow or not all(map(_TERM.fullmatch, terms)):
            raise ValueError(f"custom_op: a rule looks like '...mk,kn->...mn', not {rule!r}")
        if unknown := sorted(set(whole) - set(_letters("".join(terms)))):
            raise ValueError(f"custom_op: whole names {unknown}, which the rule {rule!r} lacks")
        functools.update_wrapper(self, function, updated=())
        self.rule, self.function, self.dtype = rule, function, dtype
        self._new = sorted(set(_letters("".join(self._outputs))) - set(left))
        # One mesh axis can't split two dims of a tensor, so a diagonal's factor stays whole.
        repeated = [f for term in map(_letters, terms) for f in term if term.count(f) > 1]
        self._whole = frozenset([*whole, *repeated, *self._new])
        self.op = Op(self.name, lambda *kinds, options: self._plan(kinds, options))
        self.gradient = checked_gradient(gradient, "custom_op")
        self.op.differentiate_jointly(
            lambda g, out, operands, options: gradients(
                self.name, self.gradient, g, out, operands, options
            )
        )
        self.op.last_resort = lambda backward, specs, given, _: probed(backward, specs, given)

    def __call__(self, *args: Any, **options: Any) -> Any:
        """Apply the operator. Keyword arguments are static: each new value makes a new plan."""
        if len(args) != len(self._inputs):
            raise TypeError(
                f"{self.name}: the rule {self.rule!r} has {len(self._inputs)} operands, but "
                f"{len(args)} were given. Pass other arguments by keyword."
            )
        if first_tensor(list(options.values())) is not None:
            raise TypeError(
                f"{self.name}: keyword arguments are static, so they can't be tensors. "
                "Make those operands, with an empty term in the rule for a scalar."
            )
        operands = as_operands(*args)
        if not any(isinstance(x, DTensor) for x in operands):
            raise TypeError(f"{self.name} needs a tensor among its operands")
        return apply(self.op, *operands, options=options)

    def __repr__(self) -> str:
        return f"<hpctensor custom_op {self.name} {self.rule!r}>"

    def _extent(self, factor: str, options: dict[str, Any]) -> int:
        """Return the extent of a factor that only results have."""
        if factor in options:
            return as_shape([options[factor]])[0]
        parameter = inspect.signature(self.function).parameters.get(factor)
        if parameter is None or parameter.default is parameter.empty:
            raise TypeError(
                f"no operand has the factor {factor!r}, so pass its extent as {factor}="
            )
        return as_shape([parameter.default])[0]

    def _layouts(
        self, kinds: Sequence[Any], options: dict[str, Any]
    ) -> tuple[Sequence[DTensorSpec], list[DTensorSpec], bool]:
        """Return the specs of operands and results, and whether this rank has no work."""
        specs = [kind for kind in kinds if isinstance(kind, DTensorSpec)]
        shapes = [kind.shape if isinstance(kind, DTensorSpec) else () for kind in kinds]
        batches = list(map(_batch, self._inputs, shapes))
        batch = broadcast_shape(batches)
        inputs = tuple(
            _labels(term, broadcast_labels(own, batch))
            for term, own, kind in zip(self._inputs, batches, kinds, strict=True)
            if isinstance(kind, DTensorSpec)
        )
        outputs = [_labels(term, range(len(batch))) for term in self._outputs]
        declared = user.declared_dtypes(self.dtype, kinds)
        dtypes = declared if isinstance(declared, tuple) else (declared,) * len(outputs)
        if len(dtypes) != len(outputs):
            raise ValueError(f"dtype has {len(dtypes)} entries for {len(outputs)} results")

        kept = tuple(dict.fromkeys(label for labels in outputs for label in labels))
        extents: dict[Hashable, int] = {f: self._extent(f, options) for f in self._new}
        operands = choose(
            Rule(inputs, kept, self._whole), specs, dtypes[0], extents=extents
        ).operands
        cuts = {factor: Split.whole(extent) for factor, extent in extents.items()}
        for labels, spec in zip(inputs, operands, strict=True):
            cuts.update(zip(labels, spec.splits, strict=True))
        mesh = specs[0].mesh
        results = [
            DTensorSpec.of(
                mesh,
                [cuts[label] for label in labels],
                dtype,
                [a for label, split in cuts.items() if label not in labels for a in split.axes],
            )
            for labels, dtype in zip(outputs, dtypes, strict=True)
        ]
        idle = any(split.mine(mesh) == (0, 0) for f, split in cuts.items() if f not in self._whole)
        return operands, results, idle

    def _plan(self, kinds: Sequence[Any], options: dict[str, Any]) -> Plan:
        # The key holds the contents that these have now, so the plan must not see later changes.
        options = {
            key: copy.deepcopy(value)
            if isinstance(value, list | dict | tuple | np.ndarray)
            else value
            for key, value in options.items()
        }
        operands, local, idle = self._layouts(kinds, options)
        mesh, name, several = local[0].mesh, self.name, len(local) > 1
        group, cast = AxisGroup(mesh), self.dtype is not None
        # A scalar is never left Partial.
        totals = {
            i: AxisGroup(mesh, spec.partial).all_reducer((), spec.dtype, np.add)
            for i, spec in enumerate(local)
            if spec.partial and not spec.ndim
        }
        results = tuple(spec if spec.ndim else spec.replace(partial=()) for spec in local)

        def kernel(*blocks: Any) -> Any:
            with user.agreed(group, name):
                if idle:
                    made = user.zero_blocks(local)
                else:
                    value = self.function(*map(user.protected, blocks), **options)
                    made = user.result_blocks(name, value, local, cast=cast)
            for i, total in totals.items():
                made[i] = total(made[i])
            return made if several else made[0]

        with_steps(kernel, group, *totals.values())
        return Plan(
            kernel, results if several else results[0], operands, trusted=True, calls_user=True
        )


def custom_op(
    rule: str,
    function: Callable[..., Any] | None = None,
    /,
    *,
    whole: str = "",
    dtype: Any = None,
    gradient: Callable[..., Any] | None = None,
) -> Any:
    """Declare an operator from a function of blocks and an einsum-like rule. A call moves operands
    to the cheapest layout that the rule allows, and makes one exchange of status.

    Without ``function`` it returns a decorator. If the function fails on any rank, all raise that
    error.

    Parameters
    ----------
    rule : str
        Such as ``"...mk,kn->...mn"``: a letter for each dim, ``...`` for dims that broadcast, an
        empty term for a scalar, and commas between several results. Where a result lacks a factor,
        the results from the factor's parts are **summed**. A factor that no operand has takes its
        extent from the keyword argument of the same name.
    function : callable
        Takes read-only blocks, and the call's keyword arguments, which are static. It must not
        communicate, and is not called on a rank whose part of a factor is empty.
    whole : str, optional
        The factors that the function needs in full, as a sort or a maximum does.
    dtype : dtype, tuple of dtypes, or function of the operands' dtypes, optional
        The results'. By default the function must return the dtype that the operands promote to.
    gradient : callable, optional
        ``gradient(g, out, *operands, **keywords)`` takes whole tensors, where ``g`` is the gradient of
        the result ``out``, and returns a gradient or None for each operand. Without it, backward raises.
    """
    if not isinstance(rule, str):
        raise TypeError(f"custom_op takes the rule first, such as 'mk,kn->mn', not {rule!r}")
    if function is None:
        return lambda later: CustomOp(rule, later, whole, dtype, gradient)
    return CustomOp(rule, function, whole, dtype, gradient)
