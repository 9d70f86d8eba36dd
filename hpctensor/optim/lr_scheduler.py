"""Learning-rate schedules, with PyTorch's names and values. Call ``step`` after the optimizer's.

Most scale the rate that they find, so that several can act on one optimizer.
"""

import copy
import functools
import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import pairwise
from types import FunctionType
from typing import Any

from hpctensor.core.state import need_values
from hpctensor.optim.optimizer import Optimizer

__all__ = [
    "ConstantLR", "CosineAnnealingLR", "ExponentialLR", "LRScheduler", "LambdaLR", "LinearLR",
    "MultiStepLR", "ReduceLROnPlateau", "SequentialLR", "StepLR",
]  # fmt: skip


class LRScheduler:
    """The base class of schedules. A subclass defines ``get_lr``, from ``last_epoch`` and ``base_lrs``.

    A ``last_epoch`` other than -1 resumes, with an optimizer whose groups have ``"initial_lr"``.
    """

    #: Attributes that state dicts leave out.
    _unsaved: tuple[str, ...] = ("optimizer",)
    #: Whether this is the step that the constructor takes.
    _starting = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if load := vars(cls).get("load_state_dict"):  # It may never call ours.

            @functools.wraps(load)
            def resumed(self: LRScheduler, *args: Any, **kwargs: Any) -> Any:
                result = load(self, *args, **kwargs)
                self._restore_loaded_rates()
                return result

            cls.load_state_dict = resumed  # type: ignore[method-assign]

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        self._attach(optimizer, last_epoch)
        for group in optimizer.param_groups:
            self._demand(
                last_epoch == -1 or "initial_lr" in group,
                "to resume from last_epoch, each parameter group needs an 'initial_lr'",
            )
            group.setdefault("initial_lr", group["lr"])
        self.base_lrs: list[float] = [group["initial_lr"] for group in optimizer.param_groups]
        self._start()

    def _attach(self, optimizer: Optimizer, last_epoch: int) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"{type(self).__name__} needs an Optimizer, not a {type(optimizer).__name__}"
            )
        self.optimizer, self.last_epoch = optimizer, last_epoch
        self._last_lr = self._rates()
        if optimizer._loaded_rates == []:  # Making a schedule sets the rates of its first epoch.
            optimizer._loaded_rates = self._rates()

    def _demand(self, holds: bool, message: str) -> None:
        if not holds:
            raise ValueError(f"{type(self).__name__}: {message}")

    def _for_each_group(self, name: str, value: Any, optimizer: Optimizer) -> list[Any]:
        count = len(optimizer.param_groups)
        values = list(value) if isinstance(value, list | tuple) else [value] * count
        self._demand(len(values) == count, f"{name} has {len(values)} items for {count} groups")
        return values

    def _rates(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def _set(self, rates: Sequence[float]) -> None:
        need_values("a schedule's step")
        groups = self.optimizer.param_groups
        self._demand(
            len(rates) == len(groups),
            f"it has {len(rates)} rates for {len(groups)} groups: make it after add_param_group",
        )
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate
        self._last_lr = list(rates)

    def _start(self) -> None:
        self._starting = True
        self.step()
        del self._starting

    def _restart(self) -> None:
        self._set([group["initial_lr"] for group in self.optimizer.param_groups])
        self.last_epoch = -1
        self._start()

    def get_lr(self) -> list[float]:
        """Compute each group's rate for ``last_epoch``."""
        return [rate * self._factor(self.last_epoch) for rate in self._rates()]

    def _factor(self, epoch: int) -> float:
        """Return the ratio of an epoch's rate to the one before."""
        raise NotImplementedError(f"{type(self).__name__} must define get_lr")

    def get_last_lr(self) -> list[float]:
        """Return the rates that this schedule last set."""
        return list(self._last_lr)

    def step(self) -> None:
        """Go on to the next epoch, and set its rates."""
        self.last_epoch += 1
        self._set(self.get_lr())

    def state_dict(self) -> dict[str, Any]:
        """Return the schedule's state as plain values. The current rates are the optimizer's state."""
        return copy.deepcopy({k: v for k, v in vars(self).items() if k not in self._unsaved})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take on a ``state_dict``. Load the optimizer's too, before or after making the schedule."""
        vars(self).update(
            copy.deepcopy({k: v for k, v in state_dict.items() if k not in self._unsaved})
        )
        self._restore_loaded_rates()

    def _restore_loaded_rates(self) -> None:
        """Undo what making this schedule did to the rates of an optimizer that was just loaded."""
        optimizer: Any = getattr(self, "optimizer", None)  # One that wraps others may have none.
        for at, rate in enumerate(getattr(optimizer, "_loaded_rates", None) or ()):
            optimizer.param_groups[at]["lr"] = rate


class LambdaLR(LRScheduler):
    """The initial rate times ``lr_lambda(epoch)``. There may be one function for each group."""

    _unsaved = ("optimizer", "lr_lambdas")

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer, last_epoch)
        self.lr_lambdas = self._for_each_group("lr_lambda", lr_lambda, optimizer)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        pairs = zip(self.base_lrs, self.lr_lambdas, strict=True)
        return [base * function(self.last_epoch) for base, function in pairs]

    def state_dict(self) -> dict[str, Any]:
        """Return the state, with the attributes of those callables that are no plain functions."""
        attributes = [
            None if isinstance(f, FunctionType) else copy.copy(getattr(f, "__dict__", None))
            for f in self.lr_lambdas
        ]
        return {**super().state_dict(), "lr_lambdas": attributes}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for function, attributes in zip(self.lr_lambdas, state_dict["lr_lambdas"], strict=True):
            if attributes:
                vars(function).update(attributes)


class StepLR(LRScheduler):
    """Multiply the rate by ``gamma`` every ``step_size`` epochs."""

    def __init__(
        self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self._demand(step_size >= 1, f"step_size must be at least 1, not {step_size}")
        self._demand(gamma >= 0, f"gamma must not be negative, but is {gamma}")
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        return self.gamma if epoch and epoch % self.step_size == 0 else 1


class MultiStepLR(LRScheduler):
    """Multiply the rate by ``gamma`` at each of the ``milestones``."""

    def __init__(
        self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1,
        last_epoch: int = -1,
    ) -> None:  # fmt: skip
        self._demand(gamma >= 0, f"gamma must not be negative, but is {gamma}")
        self.milestones, self.gamma = [int(epoch) for epoch in milestones], gamma
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        return self.gamma ** self.milestones.count(epoch)


class ExponentialLR(LRScheduler):
    """Multiply the rate by ``gamma`` every epoch."""

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self._demand(gamma >= 0, f"gamma must not be negative, but is {gamma}")
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        return 1 if self._starting else self.gamma


class LinearLR(LRScheduler):
    """Scale the rate by a factor that goes from ``start_factor`` to ``end_factor`` in ``total_iters``."""

    def __init__(
        self, optimizer: Optimizer, start_factor: float = 1 / 3, end_factor: float = 1.0,
        total_iters: int = 5, last_epoch: int = -1,
    ) -> None:  # fmt: skip
        self._demand(0 < start_factor <= 1, f"start_factor must be in (0, 1], not {start_factor}")
        self._demand(0 <= end_factor <= 1, f"end_factor must be in [0, 1], not {end_factor}")
        self._demand(total_iters >= 1, f"total_iters must be at least 1, not {total_iters}")
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _level(self, epoch: int) -> float:
        done = epoch / self.total_iters
        return self.start_factor * (1 - done) + self.end_factor * done

    def _factor(self, epoch: int) -> float:
        if epoch == 0:
            return self.start_factor
        if self._starting or epoch > self.total_iters:
            return 1
        return self._level(epoch) / self._level(epoch - 1)


class ConstantLR(LRScheduler):
    """Scale the rate by ``factor`` for the first ``total_iters`` epochs."""

    def __init__(
        self, optimizer: Optimizer, factor: float = 1 / 3, total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:  # fmt: skip
        self._demand(0 <= factor <= 1, f"factor must be in [0, 1], not {factor}")
        self._demand(total_iters >= 1, f"total_iters must be at least 1, not {total_iters}")
        self.factor, self.total_iters = factor, total_iters
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        if self.last_epoch == self.total_iters and not self.factor:  # No ratio leads back from 0.
            return self.base_lrs
        return super().get_lr()

    def _factor(self, epoch: int) -> float:
        return self.factor if epoch == 0 else 1 / self.factor if epoch == self.total_iters else 1


class CosineAnnealingLR(LRScheduler):
    """Follow a cosine from the initial rate down to ``eta_min`` at epoch ``T_max``, and up again."""

    def __init__(
        self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        self._demand(T_max >= 1, f"T_max must be at least 1, not {T_max}")
        self._demand(eta_min >= 0, f"eta_min must not be negative, but is {eta_min}")
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        epoch, floor, rates = self.last_epoch, self.eta_min, self._rates()
        if self._starting:
            return rates
        before, now = ((1 + math.cos(math.pi * e / self.T_max)) / 2 for e in (epoch - 1, epoch))
        if (epoch - 1) % (2 * self.T_max) == self.T_max:  # No ratio leads up from the bottom.
            return [r + (base - floor) * now for r, base in zip(rates, self.base_lrs, strict=True)]
        return [floor + (rate - floor) * now / before for rate in rates]


class SequentialLR(LRScheduler):
    """Run schedules in turn. At each of the ``milestones``, the next starts from the initial rate."""

    _unsaved = ("optimizer", "_schedulers")

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int],
        last_epoch: int = -1,
    ) -> None:  # fmt: skip
        self._attach(optimizer, last_epoch)
        self._schedulers, self._milestones = list(schedulers), list(milestones)
        self._demand(
            len(milestones) == len(schedulers) - 1
            and all(a <= b for a, b in pairwise([0, *milestones])),
            f"{len(schedulers)} schedules need one milestone fewer, ascending, not {milestones}",
        )
        self._demand(
            all(s.optimizer is optimizer for s in schedulers), "a schedule has another optimizer"
        )
        self._demand(
            not any(isinstance(s, ReduceLROnPlateau) for s in schedulers),
            "it can't hold ReduceLROnPlateau, whose step needs a metric",
        )
        self._restart()
        for _ in range(last_epoch + 1):
            self.step()

    def step(self) -> None:
        self.last_epoch += 1
        current = self._schedulers[bisect_right(self._milestones, self.last_epoch)]
        if self.last_epoch in (0, *self._milestones):
            current._restart()
        else:
            current.step()
        self._last_lr = current.get_last_lr()

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "_schedulers": [s.state_dict() for s in self._schedulers]}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for scheduler, state in zip(self._schedulers, state_dict["_schedulers"], strict=True):
            scheduler.load_state_dict(state)


class ReduceLROnPlateau(LRScheduler):
    """Multiply the rate by ``factor`` when a metric has not improved for over ``patience`` epochs.

    Parameters
    ----------
    optimizer : Optimizer
    mode : {"min", "max"}, optional
        Which way is better.
    factor, patience : optional
    threshold, threshold_mode : optional
        The least change that is an improvement: a fraction of the best if "rel", or else "abs".
    cooldown : int, optional
        The epochs after a reduction that don't count.
    min_lr : float, or one for each group, optional
    eps : float, optional
        Reductions smaller than this are not made.
    """

    def __init__(
        self, optimizer: Optimizer, mode: str = "min", factor: float = 0.1, patience: int = 10,
        threshold: float = 1e-4, threshold_mode: str = "rel", cooldown: int = 0,
        min_lr: float | Sequence[float] = 0, eps: float = 1e-8,
    ) -> None:  # fmt: skip
        self._attach(optimizer, 0)
        self._demand(mode in ("min", "max"), f"mode must be 'min' or 'max', not {mode!r}")
        self._demand(
            threshold_mode in ("rel", "abs"),
            f"threshold_mode must be 'rel' or 'abs', not {threshold_mode!r}",
        )
        self._demand(0 <= factor < 1, f"factor must be in [0, 1), not {factor}")
        self._for_each_group("min_lr", min_lr, optimizer)
        self.mode, self.factor, self.patience, self.cooldown = mode, factor, patience, cooldown
        self.threshold, self.threshold_mode = threshold, threshold_mode
        self.min_lr, self.eps = min_lr, eps
        self.best = math.inf if mode == "min" else -math.inf
        self.num_bad_epochs = self.cooldown_counter = 0

    def _improves(self, value: float) -> bool:
        change = self.threshold if self.mode == "max" else -self.threshold
        bar = self.best * (1 + change) if self.threshold_mode == "rel" else self.best + change
        return value > bar if self.mode == "max" else value < bar

    def step(self, metrics: Any) -> None:  # type: ignore[override]
        """Note an epoch's metric, which must be the same on all ranks, as a scalar tensor is."""
        value, rates = float(metrics), self._rates()
        self.last_epoch += 1
        self.num_bad_epochs += 1
        if self._improves(value):
            self.best, self.num_bad_epochs = value, 0
        if self.cooldown_counter > 0:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        if self.num_bad_epochs > self.patience:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
            for at, floor in enumerate(self._for_each_group("min_lr", self.min_lr, self.optimizer)):
                if rates[at] - (lower := max(rates[at] * self.factor, floor)) > self.eps:
                    rates[at] = lower
        self._set(rates)
