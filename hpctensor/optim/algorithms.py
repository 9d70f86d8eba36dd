"""The optimizers, with PyTorch's options, defaults and names for state."""

import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

from hpctensor.autograd.row_sparse import RowSparse
from hpctensor.autograd.transforms import enable_grad, no_grad
from hpctensor.core.dispatch import settle
from hpctensor.core.distribute import shard_tensor
from hpctensor.core.tensor import DTensor
from hpctensor.ops.create.creation import full_like
from hpctensor.optim import updates
from hpctensor.optim.batch import Batch
from hpctensor.optim.optimizer import Group, Optimizer, Params
from hpctensor.optim.sparse_updates import nonzero_rows, refusal, update_rows
from hpctensor_kernels.dtypes import accumulator, is_half
from hpctensor_kernels.optimizer_update import Update

_Entries = dict[str, Any]
#: A function of ``updates``, with the state and the options that it takes.
_Call = tuple[Update, tuple[DTensor | RowSparse | None, ...], tuple[Any, ...]]
_NOT_NEGATIVE = "a number that is not negative", 1, lambda x: x >= 0

#: For each numeric option: what it must be, how many numbers that is, and the test.
_DEMANDS: dict[str, tuple[str, int, Callable[..., bool]]] = {
    **dict.fromkeys(("lr", "lr_decay", "eps", "weight_decay", "momentum", "alpha"), _NOT_NEGATIVE),
    "initial_accumulator_value": _NOT_NEGATIVE,
    "dampening": ("a finite number", 1, math.isfinite),
    "rho": ("a number from 0 to 1", 1, lambda x: 0 <= x <= 1),
    "betas": ("two numbers in [0, 1)", 2, lambda a, b: 0 <= a < 1 and 0 <= b < 1),
    "etas": ("two numbers with 0 < first < 1 < second", 2, lambda a, b: 0 < a < 1 < b),
    "step_sizes": ("two numbers with 0 <= first <= second", 2, lambda a, b: 0 <= a <= b),
}


class _Fused(Optimizer):
    """An optimizer whose update of a parameter is one call of a function in ``updates``."""

    def _check(self, group: Group) -> None:
        for option, (demand, count, test) in _DEMANDS.items():
            if option in self.defaults:
                value = group[option]
                numbers = value if count > 1 and isinstance(value, tuple | list) else [value]
                typed = len(numbers) == count and all(isinstance(x, Real) for x in numbers)
                if not (typed and test(*numbers)):
                    raise (ValueError if typed else TypeError)(
                        f"{type(self).__name__}: {option} must be {demand}, not {value!r}"
                    )

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """See :meth:`Optimizer.load_state_dict`. Another algorithm's state is refused."""
        for saved, mine in zip(state_dict["param_groups"], self.param_groups, strict=False):
            if foreign := [key for key in _DEMANDS if key in saved and key not in mine]:
                raise ValueError(
                    f"{type(self).__name__}.load_state_dict: this is the state of another kind of "
                    f"optimizer, with the options {', '.join(foreign)}"
                )
        super().load_state_dict(state_dict)

    def _loaded(self, parameter: DTensor, entries: Mapping[str, Any]) -> _Entries:
        tensors = {key: value for key, value in entries.items() if key != "step"}
        for key, value in tensors.items():
            if getattr(value, "shape", parameter.shape) != parameter.shape:
                raise ValueError(
                    f"{type(self).__name__}.load_state_dict: {key} has shape {value.shape}, but "
                    f"its parameter {parameter.shape}"
                )
        return {"step": int(entries.get("step", 0)), **super()._loaded(parameter, tensors)}

    def _state_dtype(self, saved: Any, parameter: Any) -> Any:
        return accumulator(parameter)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters that have a gradient. Only the first step communicates.

        ``closure`` is called first, with gradients recorded, and its result is returned.
        """
        loss = None
        if closure is not None:
            with enable_grad():
                loss = closure()
        batch = Batch()
        stepped = [
            (p, g, group)
            for group in self.param_groups
            for p in group["params"]
            if (g := p.grad) is not None
        ]
        for _, g, group in stepped:  # Before anything has changed.
            self._check_gradient(g.is_sparse, group)
        with no_grad():
            try:
                for p, g, group in stepped:
                    settle(p)
                    state = self.state[p]
                    state["step"] = state.get("step", 0) + 1
                    update, kept, options = self._update(p, state, group)
                    kept += _master(state, p)
                    if g.is_sparse:
                        batch.run()
                        update_rows(update, p, g, kept, options)
                    else:
                        batch.add(update, p, g, kept, options)
            finally:
                batch.run()
        return loss

    def _update(self, p: DTensor, state: _Entries, group: Group) -> _Call:
        raise NotImplementedError

    def _check_gradient(self, sparse: bool, group: Group) -> None:
        """Raise unless a group can be stepped with a gradient of this kind."""
        if sparse:
            raise refusal(type(self).__name__)


class _EitherKind(_Fused):
    """An optimizer that takes dense and sparse gradients."""

    def _check_gradient(self, sparse: bool, group: Group) -> None:
        if sparse and group["weight_decay"]:
            raise RuntimeError(
                f"{type(self).__name__}: weight_decay is not compatible with sparse gradients, as it "
                "moves every row: put the tables in a group with weight_decay=0"
            )


def _kept(state: _Entries, name: str, p: DTensor, start: float = 0) -> DTensor:
    """Return a tensor of a parameter's state, which is made when first needed, and follows its spec."""
    found: DTensor | None = state.get(name)
    spec = p._spec.replace(dtype=accumulator(p.dtype))
    if found is None:
        value = complex(start, start) if p.dtype.kind == "c" else start
        found = state[name] = full_like(p, value, spec.dtype)
    elif getattr(found, "_spec", None) is not spec or not found._writeable:
        found = state[name] = shard_tensor(found, p.mesh, p.spec).astype(spec.dtype)
    return found


def _master(state: _Entries, p: DTensor) -> tuple[DTensor, ...]:
    """Return a half parameter's copy in float32, in which updates add up that would round to nothing."""
    if not is_half(p.dtype):
        state.pop("master", None)
        return ()
    return (
        _kept(state, "master", p),
    )  # An update takes the parameter's value where they disagree.


def _descent(group: Group) -> tuple[bool, float | None]:
    return bool(group["maximize"]), float(group["weight_decay"]) or None


class SGD(_EitherKind):
    """Stochastic gradient descent, optionally with classical or Nesterov momentum."""

    def __init__(
        self, params: Params, lr: float = 1e-3, momentum: float = 0, dampening: float = 0,
        weight_decay: float = 0, nesterov: bool = False, *, maximize: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(params, {
            "lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay,
            "nesterov": nesterov, "maximize": maximize,
        })  # fmt: skip

    def _check(self, group: Group) -> None:
        super()._check(group)
        if group["nesterov"] and (group["momentum"] <= 0 or group["dampening"] != 0):
            raise ValueError("SGD: nesterov needs a momentum above 0, and no dampening")

    def _update(self, p: DTensor, state: _Entries, group: Group) -> _Call:
        momentum = float(group["momentum"])
        # The first gradient enters the velocity undamped.
        share = 1.0 if state.get("momentum_buffer") is None else 1 - float(group["dampening"])
        velocity = self._velocity(p, state) if momentum else None
        options = float(group["lr"]), momentum, share, bool(group["nesterov"])
        return updates.sgd, (velocity,), (*_descent(group), *options)

    @staticmethod
    def _velocity(p: DTensor, state: _Entries) -> DTensor | RowSparse:
        """While gradients are sparse, so is the velocity: it has the rows ever touched."""
        found, spec = state.get("momentum_buffer"), p.spec.replace(dtype=accumulator(p.dtype))
        if isinstance(found, RowSparse) and not (p.grad.is_sparse and found.mesh is p.mesh):
            found = state["momentum_buffer"] = found.to_dense()
        if not p.grad.is_sparse:
            return _kept(state, "momentum_buffer", p)
        if found is None:
            found = RowSparse(spec)
        elif not isinstance(found, RowSparse):  # A state dict has it dense.
            found = nonzero_rows(_kept(state, "momentum_buffer", p))
        placed = state["momentum_buffer"] = found._placed(spec).coalesce()
        return placed

    def state_dict(self) -> dict[str, Any]:
        """See :meth:`Optimizer.state_dict`. A sparse velocity is given as a dense copy."""
        saved = super().state_dict()
        for entries in saved["state"].values():
            if isinstance(velocity := entries.get("momentum_buffer"), RowSparse):
                entries["momentum_buffer"] = velocity.to_dense()
        return saved


class Adam(_Fused):
    """Adam. ``amsgrad`` divides by the largest second moment so far."""

    def __init__(
        self, params: Params, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8, weight_decay: float = 0, amsgrad: bool = False, *,
        maximize: bool = False, decoupled_weight_decay: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(params, {
            "lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "amsgrad": amsgrad,
            "maximize": maximize, "decoupled_weight_decay": decoupled_weight_decay,
        })  # fmt: skip

    def _update(self, p: DTensor, state: _Entries, group: Group) -> _Call:
        lr, (beta1, beta2), step = float(group["lr"]), map(float, group["betas"]), state["step"]
        maximize, decay = _descent(group)
        shrink = None
        if decay and group["decoupled_weight_decay"]:
            shrink, decay = 1 - lr * decay, None
        kept = _kept(state, "exp_avg", p), _kept(state, "exp_avg_sq", p)
        peak = _kept(state, "max_exp_avg_sq", p) if group["amsgrad"] else None
        return updates.adam, (*kept, peak), (
            maximize, decay, shrink, lr / (1 - beta1**step), 1 - beta1, beta2, 1 - beta2,
            (1 - beta2**step) ** -0.5, float(group["eps"]),
        )  # fmt: skip


class AdamW(Adam):
    """Adam whose weight decay shrinks the parameter, and stays out of the moments."""

    def __init__(
        self, params: Params, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8, weight_decay: float = 1e-2, amsgrad: bool = False, *,
        maximize: bool = False,
    ) -> None:  # fmt: skip
        options = lr, betas, eps, weight_decay, amsgrad
        super().__init__(params, *options, maximize=maximize, decoupled_weight_decay=True)

    def _check(self, group: Group) -> None:
        super()._check(group)
        group["decoupled_weight_decay"] = True  # As in PyTorch, also after loading Adam's state.


class SparseAdam(_Fused):
    """Adam for sparse gradients. Only the rows that one lists move, and only their moments decay."""

    def __init__(
        self, params: Params, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8, maximize: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "maximize": maximize})

    def _check_gradient(self, sparse: bool, group: Group) -> None:
        if not sparse:
            raise RuntimeError(
                "SparseAdam does not support dense gradients: use Adam for all parameters but the "
                "tables with sparse=True, and for a table that is also used densely, as a tied one is"
            )

    def _update(self, p: DTensor, state: _Entries, group: Group) -> _Call:
        lr, (beta1, beta2), step = float(group["lr"]), map(float, group["betas"]), state["step"]
        # Unlike Adam, it adds eps to the second moment's root before correcting that one's bias.
        size = lr * math.sqrt(1 - beta2**step) / (1 - beta1**step)
        kept = _kept(state, "exp_avg", p), _kept(state, "exp_avg_sq", p), None
        options = size, 1 - beta1, beta2, 1 - beta2, 1.0, float(group["eps"])
        return updates.adam, kept, (bool(group["maximize"]), None, None, *options)


class Adagrad(_EitherKind):
    """Steps that are divided by the root of the sum of all squared gradients so far."""

    def __init__(
        self, params: Params, lr: float = 1e-2, lr_decay: float = 0, weight_decay: float = 0,
        initial_accumulator_value: float = 0, eps: float = 1e-10, *, maximize: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(params, {
            "lr": lr, "lr_decay": lr_decay, "weight_decay": weight_decay, "eps": eps,
            "initial_accumulator_value": initial_accumulator_value, "maximize": maximize,
        })  # fmt: skip

    def _update(self, p: DTensor, state: _Entries, group: Group) -> _Call:
        total = _kept(state, "sum", p, group["initial_accumulator_value"])
        lr = float(group["lr"] / (1 + (state["step"] - 1) * group["lr_decay"]))
        return updates.adagrad, (total,), (*_descent(group), lr, float(group["eps"]))


class Adadelta(_Fused):
    """Steps that are scaled by the ratio of recent steps to recent gradients."""

    def __init__(
        self, params: Params, lr: float = 1.0, rho: float = 0.9, eps: float = 1e-6,
        weight_decay: float = 0, *, maximize: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(params, {
            "lr": lr, "rho": rho, "eps": eps, "weight_decay": weight_decay, "maximize": maximize,
        })  # fmt: skip

    def _update(self, p: DTensor, state: _Entries, group: Group) -> _Call:
        kept = _kept(state, "square_avg", p), _kept(state, "acc_delta", p)
        lr, rho, eps = (float(group[name]) for name in ("lr", "rho", "eps"))
        return updates.adadelta, kept, (*_descent(group), lr, rho, 1 - rho, eps)


class RMSprop(_Fused):
    """Steps that are divided by the recent gradients' root mean square, or, ``centered``, their spread."""

    def __init__(
        self, params: Params, lr: float = 1e-2, alpha: float = 0.99, eps: float = 1e-8,
        weight_decay: float = 0, momentum: float = 0, centered: bool = False, *,
        maximize: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(params, {
            "lr": lr, "alpha": alpha, "eps": eps, "weight_decay": weight_decay,
            "momentum": momentum, "centered": centered, "maximize": maximize,
        })  # fmt: skip

    def _update(self, p: DTensor, state: _Entries, group: Group) -> _Call:
        square = _kept(state, "square_avg", p)
        mean = _kept(state, "grad_avg", p) if group["centered"] else None
        velocity = _kept(state, "momentum_buffer", p) if group["momentum"] else None
        lr, alpha, *rest = (float(group[name]) for name in ("lr", "alpha", "momentum", "eps"))
        options = *_descent(group), lr, alpha, 1 - alpha, *rest
        return updates.rmsprop, (square, mean, velocity), options


class Adamax(_Fused):
    """Adam with a decaying maximum of the gradients' sizes in place of the second moment."""

    def __init__(
        self, params: Params, lr: float = 2e-3, betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8, weight_decay: float = 0, *, maximize: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(params, {
            "lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay,
            "maximize": maximize,
        })  # fmt: skip

    def _update(self, p: DTensor, state: _Entries, group: Group) -> _Call:
        beta1, beta2 = map(float, group["betas"])
        kept = _kept(state, "exp_avg", p), _kept(state, "exp_inf", p)
        options = float(group["lr"]) / (1 - beta1 ** state["step"]), 1 - beta1, beta2
        return updates.adamax, kept, (*_descent(group), *options, float(group["eps"]))


class Rprop(_Fused):
    """Steps by the gradient's sign, whose sizes start at ``lr`` and grow while that sign holds."""

    def __init__(
        self, params: Params, lr: float = 1e-2, etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50), *, maximize: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(
            params, {"lr": lr, "etas": etas, "step_sizes": step_sizes, "maximize": maximize}
        )

    def _update(self, p: DTensor, state: _Entries, group: Group) -> _Call:
        kept = _kept(state, "prev", p), _kept(state, "step_size", p, group["lr"])
        options = map(float, (*group["etas"], *group["step_sizes"]))
        return updates.rprop, kept, (bool(group["maximize"]), *options)
