"""L-BFGS as an optimizer, with PyTorch's options and iterates."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from hpctensor.autograd.accumulation import synchronize
from hpctensor.autograd.transforms import enable_grad, leaf_of
from hpctensor.core.dispatch import settle
from hpctensor.core.state import need_values
from hpctensor.core.tensor import DTensor
from hpctensor.optim.optimizer import Group, Optimizer, Params
from hpctensor.optim.sparse_updates import refusal
from hpctensor.quasinewton.history import History
from hpctensor.quasinewton.line_search import Trial, measure, strong_wolfe
from hpctensor.quasinewton.space import Space, Vector
from hpctensor_kernels.dtypes import is_inexact

#: PyTorch's thresholds: the least s.y of a pair that is kept, and the least move in a line search.
_LEAST_CURVATURE, _LEAST_MOVE = 1e-10, 1e-9
_NUMBERS = "lr", "max_iter", "max_eval", "tolerance_grad", "tolerance_change", "history_size"
#: The entries of a state dict that stand for a ``_Memory``.
_SAVED = "vectors", "gram", "oldest"


@dataclass
class _Memory:
    """The vectors that last from one iteration to the next."""

    history: History
    direction: Vector
    #: The gradient that the direction was found from.
    gradient: Vector

    def saved(self) -> list[dict[str, Any]]:
        """Return a copy, as entries for each parameter. Its tensors fit any mesh and layout."""
        history = self.history

        def vectors() -> Any:
            yield from (self.direction, self.gradient)
            yield from history.rows()

        stacks = history.space.stack(vectors(), 2 + len(history.gram))
        entries: list[dict[str, Any]] = [{"vectors": stack} for stack in stacks]
        entries[0].update(gram=history.gram.copy(), oldest=history.oldest)
        return entries

    @staticmethod
    def loaded(space: Space, entries: Sequence[Mapping[str, Any]]) -> "_Memory":
        """Undo ``saved``. Collective if the layouts differ."""
        gram = entries[0]["gram"]
        gram = np.array(gram.numpy() if isinstance(gram, DTensor) else gram, float)
        stacks, count = [entry.get("vectors") for entry in entries], 2 + len(gram)
        for stack, spec in zip(stacks, space.specs, strict=True):
            if (shape := getattr(stack, "shape", None)) != (count, *spec.shape):
                raise ValueError(
                    f"LBFGS.load_state_dict: a parameter of shape {spec.shape} needs vectors of "
                    f"shape {(count, *spec.shape)}, not {shape}"
                )
        vectors = space.unstack(stacks, count)
        memory = _Memory(History(space, len(gram) // 2), next(vectors), next(vectors))
        memory.history.restore(vectors, gram, int(entries[0]["oldest"]))
        return memory


class LBFGS(Optimizer):
    """Limited-memory BFGS. An iteration takes two all-reduces, and one for each evaluation.

    The parameters are one group, in any mix of layouts and real or complex dtypes. Each rank keeps
    up to ``2 * history_size`` copies of its own blocks.

    Parameters
    ----------
    params : iterable of tensors
    lr : float, optional
        The length of a step, or with a line search of its first trial.
    max_iter, max_eval : int, optional
        The iterations, and the calls of the closure, after which a ``step`` ends. By default
        ``max_eval`` is 1.25 times ``max_iter``.
    tolerance_grad : float, optional
        A ``step`` ends once no element of the gradient is larger.
    tolerance_change : float, optional
        A ``step`` ends once the loss, or every element of the parameters, changes by less.
    history_size : int, optional
    line_search_fn : {None, "strong_wolfe"}, optional
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
    ) -> None:
        lr = lr.item() if isinstance(lr, DTensor) else lr
        if max_eval is None and isinstance(max_iter, Real):
            max_eval = max_iter * 5 // 4
        numbers = lr, max_iter, max_eval, tolerance_grad, tolerance_change, history_size
        defaults = dict(zip(_NUMBERS, numbers, strict=True))
        super().__init__(params, {**defaults, "line_search_fn": line_search_fn})

    def add_param_group(self, param_group: Group) -> None:
        """Add the only group."""
        if self.param_groups:
            raise ValueError("LBFGS takes all its parameters as one group, with one set of options")
        super().add_param_group(param_group)

    def _check(self, group: Group) -> None:
        for option in _NUMBERS:
            if not isinstance(group[option], Real):
                raise TypeError(f"LBFGS: {option} must be a number, not {group[option]!r}")
        for option, least in ("lr", 0), ("history_size", 1):
            if not group[option] >= least:
                raise ValueError(f"LBFGS: {option} must be at least {least}, not {group[option]}")
        if (search := group["line_search_fn"]) not in (None, "strong_wolfe"):
            raise ValueError(f"LBFGS: line_search_fn is None or 'strong_wolfe', not {search!r}")
        if not group["params"]:
            raise ValueError("LBFGS got an empty parameter list")
        if other := [p.dtype for p in group["params"] if not is_inexact(p.dtype)]:
            raise TypeError(f"LBFGS optimizes floating-point and complex tensors, not {other[0]}")

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Run up to ``max_iter`` iterations, and return the closure's first result. Collective.

        ``closure`` clears the gradients, computes the loss, calls its ``backward`` and returns it.
        """
        if not callable(closure):
            raise TypeError(
                "LBFGS.step needs a closure that computes the loss and its gradients, since it "
                "evaluates them several times"
            )
        need_values("LBFGS.step")
        group = self.param_groups[0]
        self._check(group)
        with enable_grad():
            loss = closure()
        for p in group["params"]:
            settle(p)
        state, space = self.state[group["params"][0]], self._space()
        if "memory" in state and state["memory"].history.space.specs != space.specs:
            state["memory"] = _Memory.loaded(space, state["memory"].saved())
        state.setdefault("n_iter", 0)
        state["func_evals"] = state.get("func_evals", 0) + 1
        self._iterate(space, closure, measure(space, *self._found(space, loss)))
        return loss

    def _space(self) -> Space:
        return Space("LBFGS", [self._state_spec(p) for p in self._parameters()])

    def _found(self, space: Space, loss: Any) -> tuple[float, Vector]:
        """Return the value and the gradient, after a call of the closure."""
        if loss is None or getattr(loss, "size", 1) != 1:
            what = "None" if loss is None else f"shape {loss.shape}"
            raise TypeError(f"LBFGS: the closure must return the loss, one number, not {what}")
        value = float(loss.item() if hasattr(loss, "item") else loss)
        synchronize(map(leaf_of, self._parameters()))
        gradients = [p.grad for p in self._parameters()]
        if any(g is not None and g.is_sparse for g in gradients):
            raise refusal("LBFGS")
        return value, space.pack(gradients)

    def _iterate(self, space: Space, closure: Callable[[], Any], here: Trial) -> None:
        group = self.param_groups[0]
        params, tolerance = list(group["params"]), group["tolerance_change"]
        state = self.state[params[0]]
        last_evaluation = state["func_evals"] - 1 + group["max_eval"]

        def evaluate() -> tuple[float, Vector]:
            state["func_evals"] += 1
            with enable_grad():
                loss = closure()
            return self._found(space, loss)

        def attempt(origin: Vector, direction: Vector, step: float) -> Trial:
            space.write(params, step * direction, add=True)
            try:
                return measure(space, *evaluate(), step, direction)
            finally:
                space.write(params, origin)

        iteration = 0
        while iteration < group["max_iter"] and not here.optimality <= group["tolerance_grad"]:
            iteration += 1
            state["n_iter"] += 1
            is_first = "memory" not in state
            direction = self._direction(space, state, here.gradient)
            sums = space.dot(here.gradient, direction), is_first and space.sum(abs(direction))
            slope, length, reach = space.reduce(sums, [space.largest(abs(direction))]).tolist()
            step = float(group["lr"]) / (max(length, 1.0) if is_first else 1.0)
            state["t"], state["prev_loss"] = step, here.value
            if slope > -tolerance:
                break
            if group["line_search_fn"] is not None:
                here = strong_wolfe(
                    partial(attempt, space.pack(params), direction),
                    here._replace(step=0.0, slope=slope),
                    step,
                    trials=last_evaluation - state["func_evals"] + 1,
                    resolution=_LEAST_MOVE / reach if reach else np.inf,
                    growth=0.01,
                )
                step = state["t"] = here.step
            if step:
                space.write(params, step * direction, add=True)
            if group["line_search_fn"] is None and iteration < group["max_iter"]:
                here = measure(space, *evaluate())
            stalled = step * reach <= tolerance or abs(here.value - state["prev_loss"]) < tolerance
            if stalled or state["func_evals"] >= last_evaluation:
                break

    def _direction(self, space: Space, state: dict[str, Any], gradient: Vector) -> Vector:
        """Add the last step to the history, and return the next direction."""
        limit = int(self.param_groups[0]["history_size"])
        if (memory := state.get("memory")) is None:
            memory = state["memory"] = _Memory(History(space, limit), -gradient, gradient)
        else:
            memory.history.limit = limit
            s, y = state["t"] * memory.direction, gradient - memory.gradient
            products = memory.history.update(s, y, gradient, _LEAST_CURVATURE)
            memory.direction = memory.history.direction(gradient, products)
            memory.gradient = gradient
        return memory.direction

    def state_dict(self) -> dict[str, Any]:
        """See :meth:`Optimizer.state_dict`. Each parameter's ``"vectors"`` are a copy of its history."""
        saved = super().state_dict()
        if (memory := saved["state"].get(0, {}).pop("memory", None)) is not None:
            for at, entries in enumerate(memory.saved()):
                saved["state"].setdefault(at, {}).update(entries)
        return saved

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """See :meth:`Optimizer.load_state_dict`. Another algorithm's state is refused."""
        groups = state_dict["param_groups"]
        state = {str(at): entries for at, entries in state_dict["state"].items()}
        entries = [state.get(str(at), {}) for group in groups for at in group["params"]]
        started = bool(entries and entries[0].get("n_iter"))
        if any("history_size" not in g for g in groups) or (started and "gram" not in entries[0]):
            raise ValueError("LBFGS.load_state_dict: this is not the state of an ht.optim.LBFGS")
        fits = len(entries) == len(self._parameters())  # If not, the base class says so.
        memory = _Memory.loaded(self._space(), entries) if started and fits else None
        rest = {at: {k: v for k, v in e.items() if k not in _SAVED} for at, e in state.items()}
        super().load_state_dict({"state": rest, "param_groups": groups})
        if memory is not None:
            self.state[self._parameters()[0]]["memory"] = memory
