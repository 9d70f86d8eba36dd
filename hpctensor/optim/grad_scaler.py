"""Loss scaling, which keeps small float16 gradients from becoming zero."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from hpctensor.autograd.transforms import no_grad
from hpctensor.core.trees import map_leaves
from hpctensor.optim.clipping import _gradients, _norm
from hpctensor.optim.optimizer import Optimizer


class GradScaler:
    """Multiplies the loss before backward, and divides the gradients before a step.

    A step whose gradients have overflowed on any rank is skipped on all, and the scale shrinks.
    After ``growth_interval`` good steps in a row it grows. bfloat16 needs none of this.

    Parameters
    ----------
    device : {"cpu", "cuda"}, optional
        The scale is a Python number, so a scaler serves both.
    init_scale, growth_factor, backoff_factor : float, optional
    growth_interval : int, optional
    enabled : bool, optional
        If False, ``step`` only calls the optimizer's, and the other methods do nothing.
    """

    def __init__(
        self, device: str = "cuda", init_scale: float = 65536.0, growth_factor: float = 2.0,
        backoff_factor: float = 0.5, growth_interval: int = 2000, enabled: bool = True,
    ) -> None:  # fmt: skip
        if not isinstance(device, str) or device.partition(":")[0] not in ("cpu", "cuda"):
            raise ValueError(f"GradScaler: device must be 'cpu' or 'cuda', not {device!r}")
        self._enabled = bool(enabled)
        self._configure(init_scale, growth_factor, backoff_factor, growth_interval, 0)
        #: Since the last update, by each optimizer's id: whether its gradients were all finite.
        self._finite: dict[int, bool] = {}
        self._stepped: set[int] = set()

    def _configure(
        self, scale: float, growth: float, backoff: float, interval: int, good_steps: int
    ) -> None:
        if not (0 < scale < math.inf and 0 < backoff < 1 < growth and interval >= 1):
            raise ValueError(
                "GradScaler needs a positive scale and growth_interval, and 0 < backoff_factor < 1 "
                f"< growth_factor, not {scale}, {interval}, {backoff} and {growth}"
            )
        self._scale, self._growth, self._backoff = float(scale), float(growth), float(backoff)
        self._interval, self._good_steps = int(interval), int(good_steps)

    def scale(self, outputs: Any) -> Any:
        """Return a loss, or each of several, times the scale. Nothing communicates."""
        if not self._enabled:
            return outputs
        # As a Python number, the scale would be rounded to a float16 loss's dtype, and overflow.
        return map_leaves(lambda loss: loss * np.float32(self._scale), outputs)

    def unscale_(self, optimizer: Optimizer) -> None:
        """Divide an optimizer's gradients by the scale, as before clipping. One all-reduce."""
        if not self._enabled:
            return
        if id(optimizer) in self._finite:
            raise RuntimeError(
                "GradScaler: this optimizer's gradients have been unscaled since the last update()"
            )
        gradients = _gradients(optimizer._parameters())
        if any(gradient.dtype == np.float16 for gradient in gradients):
            raise ValueError(
                "GradScaler: float16 gradients would underflow when unscaled. Keep the parameters "
                "in float32, and use ht.autocast"
            )
        with no_grad(), np.errstate(over="ignore", invalid="ignore"):
            for gradient in gradients:
                gradient *= np.float32(1 / self._scale)
            norm = _norm(gradients, 2.0) if gradients else None
        self._finite[id(optimizer)] = norm is None or norm.mesh.rank is None or math.isfinite(norm)

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Unscale the gradients, unless that has been done, and step if all are finite."""
        if not self._enabled:
            return optimizer.step(*args, **kwargs)
        if "closure" in kwargs or any(map(callable, args)):
            raise RuntimeError("GradScaler.step takes no closure: its gradients would stay scaled")
        if id(optimizer) in self._stepped:
            raise RuntimeError("GradScaler: this optimizer has stepped since the last update()")
        if id(optimizer) not in self._finite:
            self.unscale_(optimizer)
        self._stepped.add(id(optimizer))
        return optimizer.step(*args, **kwargs) if self._finite[id(optimizer)] else None

    def update(self, new_scale: float | None = None) -> None:
        """End an iteration: adapt the scale to what its steps found, or set it."""
        if not self._enabled:
            return
        if new_scale is not None:
            self.load_state_dict(self._state() | {"scale": float(new_scale)})
        elif not self._finite:
            raise RuntimeError("GradScaler.update follows step(optimizer) or unscale_(optimizer)")
        elif not all(self._finite.values()):
            smallest = float(np.finfo(np.float32).tiny)
            self._scale, self._good_steps = max(self._scale * self._backoff, smallest), 0
        else:
            self._good_steps += 1
            if self._good_steps >= self._interval:
                self._good_steps = 0
                if self._scale * self._growth <= float(np.finfo(np.float32).max):
                    self._scale *= self._growth
        self._finite.clear()
        self._stepped.clear()

    def is_enabled(self) -> bool:
        """Tell whether it scales at all."""
        return self._enabled

    def get_scale(self) -> float:
        """Return the scale, which is 1 if scaling is off."""
        return self._scale if self._enabled else 1.0

    def state_dict(self) -> dict[str, Any]:
        """Return the scale, the options and the count of good steps, under PyTorch's names."""
        return self._state() if self._enabled else {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take over a ``state_dict``."""
        if not self._enabled:
            return
        if not state_dict:
            raise ValueError("GradScaler.load_state_dict: this is the state of one that was off")
        self._configure(*(state_dict[key] for key in self._state()))

    def _state(self) -> dict[str, Any]:
        return {
            "scale": self._scale, "growth_factor": self._growth, "backoff_factor": self._backoff,
            "growth_interval": self._interval, "_growth_tracker": self._good_steps,
        }  # fmt: skip
