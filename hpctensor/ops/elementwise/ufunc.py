"""Elementwise operators: one row gives sharding, ``out=``, in-place forms and fusion."""

import functools
import math
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from hpctensor.autograd import tape
from hpctensor.autograd.row_sparse import RowSparse
from hpctensor.comm.collectives import AxisGroup
from hpctensor.core.assign import assign
from hpctensor.core.dispatch import apply, kind_of, mutate, plan_for
from hpctensor.core.entries import binary_entry, in_place_entry, unary_entry
from hpctensor.core.op import Op, Plan, Pointwise, with_steps
from hpctensor.core.operands import as_operands, as_tensor, is_operand
from hpctensor.core.state import eager
from hpctensor.core.table import FUNCTIONS, SPECIALS
from hpctensor.core.tensor import DTensor, Scalar, install
from hpctensor.layout.geometry import result_order
from hpctensor.layout.spec import DTensorSpec
from hpctensor.ops.elementwise.half_precision import (
    compiled,
    compiled_update,
    gains_by_compiling,
    gains_by_widening,
    in_float32,
)
from hpctensor.ops.elementwise.streaming import Streamed, UfuncOp
from hpctensor.sharding.planner import choose
from hpctensor.sharding.rule import Rule, broadcast_labels, broadcast_rule, broadcast_shape
from hpctensor_kernels import Array
from hpctensor_kernels.cpu.pool import POOLED_BYTES
from hpctensor_kernels.dtypes import (
    dtype_kind,
    is_bfloat16,
    is_half,
    parse_dtype,
)
from hpctensor_kernels.expr import Expr
from hpctensor_kernels.portable import portable

DType = np.dtype[Any]
#: Operands that need no conversion.
_READY = frozenset((DTensor, Scalar, float, int, np.float32, np.float64))
_COMPLEX = (complex, np.complexfloating)


def sample(kind: Any) -> Any:
    """Return a stand-in for an operand, from which NumPy gives the result's dtype or its error."""
    if isinstance(kind, DTensorSpec):
        return np.empty(0, kind.dtype)
    return None if kind is None else kind(1)


def compiles(dtype: DType) -> bool:
    """Tell whether generated kernels can hold a dtype. They lack extended precision."""
    return dtype.char not in "gG"


def output(out: Any, name: str) -> DTensor:
    """Check an ``out=`` argument."""
    if isinstance(out, tuple) and len(out) == 1:
        out = out[0]
    if not isinstance(out, DTensor) or isinstance(out, Scalar):
        raise TypeError(
            f"{name}: out must be a DTensor, not {type(out).__name__}. To update a NumPy array "
            "from a tensor, use t.numpy()."
        )
    return out


def deliver(result: DTensor, out: Any, name: str, casting: Any = "same_kind") -> DTensor:
    """Return a result, or copy it into ``out`` and return that."""
    if out is None:
        return result
    target = output(out, name)
    if target.shape != result.shape:
        raise ValueError(
            f"{name}: out has shape {target.shape}, but the result has shape {result.shape}"
        )
    if not np.can_cast(result.dtype, target.dtype, casting):
        raise TypeError(
            f"{name}: cannot cast the result from {result.dtype} to {target.dtype} by the rule {casting!r}"
        )
    assign(target, result)
    return target


def _alike(a: DTensorSpec, b: DTensorSpec) -> bool:
    return bool(a.ndim) and a.shape == b.shape and a.dtype is b.dtype and a.dtype.char in "fd"


def _conjugating(derivative: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(derivative)
    def wrapped(g: DTensor, **values: Any) -> Any:
        for name, x in values.items():
            if x._spec.dtype.kind == "c" if isinstance(x, DTensor) else isinstance(x, _COMPLEX):
                values[name] = x.conjugate()
        return derivative(g, **values)

    return wrapped if derivative.__code__.co_argcount > 1 else derivative


class Ufunc:
    """An elementwise operator, called as NumPy's ufunc of the same name is.

    Operands are aligned first, which communicates only if their layouts differ.
    """

    def __init__(
        self,
        function: Any,
        scalar: Callable[..., Expr] | None = None,
        kinds: str = "biuf",
        *,
        name: str | None = None,
        nin: int | None = None,
        grad: Sequence[Callable[..., Any] | None] = (),
        linear: bool = False,
        loop: Callable[..., tuple[DType, ...]] | None = None,
        may_fail: Callable[..., bool] | None = None,
    ) -> None:
        """Declare the operator that applies ``function`` to blocks.

        ``scalar`` is the same arithmetic as an expression, for jit, valid for the dtype ``kinds``.
        ``grad`` has a Derivative's function, None for zero, or NotImplemented, for each of the operands
        ``a``, ``b`` and ``c``. They get complex values conjugated, so the real formula serves for both.
        If ``function`` is no NumPy ufunc, ``nin`` counts its operands, and ``loop`` gives the dtypes
        that it computes in. ``may_fail`` tells whether values can raise an error, on which ranks must
        then agree. Both take the result's dtype and the operands' specs or types.
        """
        self.__name__ = name or function.__name__
        self.function, self.nin, self.nout = function, nin or function.nin, 1
        self.identity = getattr(function, "identity", None)
        self._scalar, self._kinds, self._linear = scalar, kinds, linear
        self._loop, self._may_fail = loop, may_fail
        self._native = isinstance(function, np.ufunc)

        def plan(*operands: Any, dtype: Any = None, casting: str = "same_kind") -> Plan:
            return self._plan(operands, self._options(dtype, casting))

        def plan_into(
            out: DTensorSpec,
            mask: Any,
            *operands: Any,
            dtype: Any = None,
            casting: str = "same_kind",
        ) -> Plan:
            return self._plan_into(out, mask, operands, self._options(dtype, casting))

        self.op = UfuncOp(self.__name__, plan, takes_partial=linear)
        self.op.elementwise = True
        if linear:
            self.op.linear_in(*"abc"[: self.nin])
        for operand, derivative in zip("abc", grad, strict=False):
            if derivative is not NotImplemented:
                self.op.differentiate(
                    case=None, **{operand: _conjugating(derivative or (lambda g: None))}
                )
        self._into = Op(self.__name__, plan_into)
        self._entry: Any = self._call
        if self.nin == 1:
            self._entry = unary_entry(self.op, self._call)
        elif self.nin == 2:
            self._entry = binary_entry(self.op, self._call)

    def __call__(self, *args: Any, **options: Any) -> Any:
        """Apply the operator. It takes NumPy's keywords, except ``signature``."""
        if not options and len(args) == self.nin:
            return self._entry(*args)
        if len(args) == self.nin + 1 and "out" not in options:
            args, options["out"] = args[:-1], args[-1]
        if len(args) != self.nin:
            raise TypeError(
                f"{self.__name__} takes {self.nin} operands and out, not {len(args)} arguments"
            )
        options.pop("subok", None)  # Tensors have no subclasses to keep.
        if (order := options.pop("order", "K")) not in ("K", None) and options.get("out") is None:
            made = self._call(*args, **options)
            return made.astype(made.dtype, order, copy=False)
        return self._call(*args, **options)

    def at(self, a: Any, indices: Any, b: Any = None, /) -> None:
        """Apply the operator in place at some indices, once for each time that one occurs."""
        SPECIALS["ufunc.at"](self, a, indices, b)

    def accumulate(self, array: Any, axis: int = 0, dtype: Any = None, out: Any = None) -> Any:
        """Return the running results along a dim."""
        return SPECIALS["ufunc.accumulate"](self, array, axis, dtype, out)

    def reduce(self, array: Any, *args: Any, **options: Any) -> Any:
        """Fold dims with the operator, by default the first. It takes NumPy's arguments."""
        return SPECIALS["ufunc.reduce"](self, array, *args, **options)

    def reduceat(self, array: Any, indices: Any, *args: Any, **options: Any) -> Any:
        """Fold the segments between indices. It takes NumPy's arguments."""
        return SPECIALS["ufunc.reduceat"](self, array, indices, *args, **options)

    def outer(self, a: Any, b: Any, /, **options: Any) -> Any:
        """Apply the operator to every pair of an element of ``a`` and one of ``b``."""
        return SPECIALS["ufunc.outer"](self, a, b, **options)

    # The loops are those of NumPy's ufunc, which runs on the blocks.
    nargs, signature = property(attrgetter("function.nargs")), None
    types, ntypes = property(attrgetter("function.types")), property(attrgetter("function.ntypes"))
    resolve_dtypes = property(attrgetter("function.resolve_dtypes"))

    def __repr__(self) -> str:
        return f"<hpctensor ufunc {self.__name__!r}>"

    def _call(
        self,
        *args: Any,
        out: Any = None,
        where: Any = True,
        dtype: Any = None,
        casting: str = "same_kind",
    ) -> Any:
        static = self._options(None if dtype is None else parse_dtype(dtype), casting)
        if out is None and where is True:
            operands = as_operands(*args)
            for x in operands:
                if isinstance(x, DTensor):
                    return apply(self.op, *operands, **static)
            return self.function(*operands, **static)
        if out is None:
            *operands, mask = as_operands(*args, where)
            mask = as_tensor(mask, next((x.mesh for x in operands if isinstance(x, DTensor)), None))
            like = FUNCTIONS["broadcast_arrays"](
                *(x for x in (*operands, mask) if isinstance(x, DTensor))
            )[0]
            out = FUNCTIONS["zeros_like"](like, self._dtype([kind_of(x) for x in operands], static))
        target = output(out, self.__name__)
        _, *operands = as_operands(target, *args)
        mask = None if where is True else as_tensor(where, target.mesh)
        if (
            (eager() or self._scalar is None or not target.ndim)
            and self._native
            and not tape.wanted(target, *operands)
        ):
            mutate(self._into, target, mask, *operands, **static)
            return target
        # The recorder and the tape see the plain operator and an assignment. The plan is for its checks.
        kinds = [
            k.replace(partial=()) if isinstance(k, DTensorSpec) else k
            for k in map(kind_of, (target, mask, *operands))
        ]
        plan_for(self._into, kinds, static)
        if mask is not None:  # The gradients of masked elements, as of x / 0, may be NaN.
            operands = [
                FUNCTIONS["where"](mask, x, x.detach()) if tape.wanted(x) else x for x in operands
            ]
        value = self._call(*operands, **static)
        assign(
            target,
            value
            if mask is None
            else FUNCTIONS["where"](
                mask, as_tensor(value, target.mesh).astype(target.dtype), target
            ),
        )
        return target

    def _options(self, dtype: Any, casting: str) -> dict[str, Any]:
        options = {} if dtype is None else {"dtype": dtype}
        return options if casting == "same_kind" else {**options, "casting": casting}

    def _dtype(self, kinds: Sequence[Any], options: dict[str, Any]) -> DType:
        with np.errstate(all="ignore"):
            function = self._for_blocks(self.function, kinds)
            dtype: DType = function(*map(sample, kinds), **(options if self._native else {})).dtype
        return dtype

    def _for_blocks(self, function: Callable[..., Any], kinds: Sequence[Any]) -> Callable[..., Any]:
        """NumPy's functions that are no ufuncs don't know bfloat16 for a float."""
        held = (is_bfloat16(kind.dtype) for kind in kinds if isinstance(kind, DTensorSpec))
        if self._native or self.function is np.where or not any(held):
            return function
        dtype = np.result_type(*(sample(kind) for kind in kinds if kind is not None))
        return in_float32(function, dtype) if is_bfloat16(dtype) else function

    def _plan(self, kinds: Sequence[Any], options: dict[str, Any]) -> Plan:
        specs = [kind for kind in kinds if isinstance(kind, DTensorSpec)]
        dtype = self._dtype(kinds, options)
        linear = self._linear and len(specs) == len(kinds) and any(spec.ndim for spec in specs)
        operands, result = choose(
            broadcast_rule([spec.shape for spec in specs], linear=linear), specs, dtype
        )
        kernel = self._for_blocks(portable(self.function, result.mesh.backend), kinds)
        if options and self._native:
            kernel = functools.partial(kernel, **options)
        pointwise = None if options or result.partial else self._pointwise(kinds, dtype)
        if result.block_dtype != dtype:
            kernel = in_float32(kernel, result.block_dtype)
        elif pointwise and self._native and gains_by_compiling(pointwise, specs, result):
            kernel = compiled(kernel, pointwise)
        elif pointwise and self._native and gains_by_widening(pointwise, result):
            kernel = in_float32(kernel, dtype)
        elif self._native and math.prod(result.local_shape) * dtype.itemsize >= POOLED_BYTES:
            kernel = Streamed(kernel, result)
        kernel = self._agreeing(kernel, result, kinds)
        scalar = self.function is not np.where  # Alone among these, it returns 0-d arrays.
        return Plan(
            kernel,
            result,
            operands,
            scalar,
            trusted=self._native,
            order=result_order,
            pointwise=pointwise,
        )

    def _plan_into(
        self, out: DTensorSpec, mask: Any, kinds: Sequence[Any], options: dict[str, Any]
    ) -> Plan:
        specs = [kind for kind in (out, mask, *kinds) if isinstance(kind, DTensorSpec)]
        shape = broadcast_shape([spec.shape for spec in specs])
        if shape != out.shape:
            raise ValueError(
                f"an output of shape {out.shape} doesn't match the broadcast shape {shape}"
            )
        function, dtype = portable(self.function, out.mesh.backend), self._dtype(kinds, options)
        if self._native:
            self.function(
                *map(sample, kinds), out=sample(out), where=sample(mask or bool), **options
            )
        elif not np.can_cast(dtype, out.dtype, options.get("casting", "same_kind")):
            raise TypeError(f"cannot cast the result from {dtype} to {out.dtype}")
        rule = Rule(
            tuple(broadcast_labels(spec.shape, shape) for spec in specs), tuple(range(len(shape)))
        )

        def kernel(block: Array, chosen: Array, *blocks: Array) -> None:
            function(*blocks, out=block, where=True if chosen is None else chosen, **options)

        def plain(block: Array, chosen: None, x: Any, y: Any) -> None:
            function(x, y, out=block)

        run: Callable[..., None] = kernel
        if mask is None and len(kinds) == 2 and not options:
            pointwise = self._pointwise(kinds, dtype) if self._native and is_half(dtype) else None
            quick = pointwise and gains_by_compiling(pointwise, specs, out)
            run = compiled_update(function, pointwise) if pointwise and quick else plain
        operands = choose(rule, specs, out.dtype, target=out).operands
        return Plan(self._agreeing(run, out.replace(dtype=dtype), kinds), None, operands)

    def _agreeing(
        self, kernel: Callable[..., Any], result: DTensorSpec, kinds: Sequence[Any]
    ) -> Callable[..., Any]:
        if self._may_fail is None or not self._may_fail(result.dtype, *kinds):
            return kernel
        group = AxisGroup(result.mesh, result.tiling.axes)
        return with_steps(group.agreeing(kernel), group)

    def _pointwise(self, kinds: Sequence[Any], result: DType) -> Pointwise | None:
        if self._scalar is None:
            return None
        if self._native:
            given = [
                k.dtype
                if isinstance(k, DTensorSpec)
                else k
                if k in (int, float, complex)
                else np.dtype(k)
                for k in kinds
            ]
            dtypes = self.function.resolve_dtypes((*given, None))[:-1]
        else:
            dtypes = self._loop(result, *kinds) if self._loop else (result,) * self.nin
        mixed = {dtype.kind for dtype in dtypes} == {"i", "u"}  # A comparison of int64 and uint64.
        known = all(dtype_kind(dtype) in self._kinds for dtype in dtypes)
        # Kernels compute half types in float32, which has other neighbours.
        known = known and not (is_half(result) and self.function in (np.nextafter, np.spacing))
        held = [kind.dtype for kind in kinds if isinstance(kind, DTensorSpec)]
        if mixed or not known or not all(map(compiles, (*dtypes, *held))):
            return None
        scalar = self._scalar
        return Pointwise(
            tuple(dtypes), lambda *values: scalar(*map(Expr.widened, values)).cast(result)
        )

    def behind(self, special: str) -> None:
        """Make this the Python operator whose special method has this name, in place too."""

        def general(a: Any, b: Any) -> Any:
            if type(a) in _READY and type(b) in _READY:
                return apply(self.op, a, b)
            if special == "mul" and np.matrix in (type(a), type(b)) and np.ndim(a) and np.ndim(b):
                raise TypeError(
                    "beside a numpy.matrix, * is the matrix product, and a tensor's is elementwise: "
                    "write @ or ht.multiply"
                )
            return self._call(a, b) if is_operand(a) and is_operand(b) else NotImplemented

        def update(a: Any, b: Any) -> Any:
            if type(b) is DTensor and self._linear and not eager() and _alike(a._spec, b._spec):
                assign(a, apply(self.op, a, b))  # No check can fail.
                return a
            if type(b) is RowSparse:  # Python would bind the name to ``a - b``, and leave ``a``.
                return b._update(a, self.function)
            return self._call(a, b, out=a) if is_operand(b) else NotImplemented

        binary = binary_entry(self.op, general)
        forms = {
            special: binary,
            f"r{special}": binary_entry(self.op, general, reflected=True),
            f"i{special}": in_place_entry(self._into, self._scalar and binary, update),
        }
        for name, entry in forms.items():
            if hasattr(DTensor, f"__{name}__"):  # Comparisons have only the first.
                install(name, entry)
