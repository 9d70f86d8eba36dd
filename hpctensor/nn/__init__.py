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
    LogSoftmax,
    ReLU,
    Sigmoid,
    SiLU,
    Softmax,
    Tanh,
)
from hpctensor.nn.attention import MultiheadAttention
from hpctensor.nn.containers import ModuleDict, ModuleList, Sequential
from hpctensor.nn.embeddings import Embedding, EmbeddingBag
from hpctensor.nn.images import AvgPool2d, Conv2d, MaxPool2d, Upsample
from hpctensor.nn.linear import Linear
from hpctensor.nn.losses import CrossEntropyLoss, MSELoss
from hpctensor.nn.module import Module
from hpctensor.nn.norms import BatchNorm1d, BatchNorm2d, LayerNorm, RMSNorm
from hpctensor.nn.parameter import Parameter

__all__ = [
    "GELU",
    "AvgPool2d",
    "BatchNorm1d",
    "BatchNorm2d",
    "Conv2d",
    "CrossEntropyLoss",
    "Dropout",
    "Embedding",
    "EmbeddingBag",
    "Flatten",
    "Identity",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "LogSoftmax",
    "MSELoss",
    "MaxPool2d",
    "Module",
    "ModuleDict",
    "ModuleList",
    "MultiheadAttention",
    "Parameter",
    "RMSNorm",
    "ReLU",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Tanh",
    "Upsample",
    "functional",
    "init",
]  # fmt: skip
