"""Optimizers with PyTorch's names, defaults and arithmetic. An elementwise update is one kernel."""

from hpctensor.optim import lr_scheduler
from hpctensor.optim.algorithms import (
    SGD,
    Adadelta,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    RMSprop,
    Rprop,
    SparseAdam,
)
from hpctensor.optim.clipping import clip_grad_norm_, clip_grad_value_
from hpctensor.optim.grad_scaler import GradScaler
from hpctensor.optim.lbfgs import LBFGS
from hpctensor.optim.optimizer import Optimizer

__all__ = [
    "LBFGS",
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "GradScaler",
    "Optimizer",
    "RMSprop",
    "Rprop",
    "SparseAdam",
    "clip_grad_norm_",
    "clip_grad_value_",
    "lr_scheduler",
]  # fmt: skip
