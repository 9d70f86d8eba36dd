"""Optimizers with PyTorch's names, defaults and arithmetic. Each update is one fused kernel."""

from hpctensor.optim.algorithms import SGD, Adadelta, Adagrad, Adam, Adamax, AdamW, RMSprop, Rprop
from hpctensor.optim.optimizer import Optimizer

__all__ = [
    "SGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "Optimizer", "RMSprop", "Rprop",
]  # fmt: skip
