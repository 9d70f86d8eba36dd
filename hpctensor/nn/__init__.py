"""Neural-network layers, with PyTorch's names, defaults and initialisation.

Parameters are float32 and replicated on the default mesh, unless a layer is given ``dtype=``,
``mesh=`` or ``placements=``. Placements change what a model costs, and never what it computes.
"""

from hpctensor.nn import functional, init
from hpctensor.nn.activations import (
    GELU,
    Dropout,
    Flatten,
    Identity,
    LeakyReLU,
    ReLU,
    Sigmoid,
    SiLU,
    Tanh,
)
from hpctensor.nn.containers import ModuleDict, ModuleList, Sequential
from hpctensor.nn.linear import Embedding, Linear
from hpctensor.nn.module import Module
from hpctensor.nn.parameter import Parameter

__all__ = [
    "GELU",
    "Dropout",
    "Embedding",
    "Flatten",
    "Identity",
    "LeakyReLU",
    "Linear",
    "Module",
    "ModuleDict",
    "ModuleList",
    "Parameter",
    "ReLU",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Tanh",
    "functional",
    "init",
]  # fmt: skip
